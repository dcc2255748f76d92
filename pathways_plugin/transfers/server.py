"""The server's end of a transfer stream. programs.py has the plugin programs that use it.

An upload's program and its bytes come on different connections, in either order, and are paired in
the order of their coming. HTTP/2's flow control bounds the bytes that wait here.
"""

import collections
import contextlib
import functools
import itertools
import threading
from collections.abc import Callable

from pathways_plugin.common.errors import Code, StatusError, invalid
from pathways_plugin.protocol import host_data
from pathways_plugin.protocol.host_data import Bytes
from pathways_plugin.protocol.plugin_text import Fields
from pathways_plugin.rpc import framing
from pathways_plugin.rpc.connection import Call
from pathways_plugin.rpc.handlers import Streaming
from pathways_plugin.runtime.interface import Staged
from pathways_plugin.runtime.operations import Operation
from pathways_plugin.server.session import Session
from pathways_plugin.transfers import host_buffers, shared_memory, wire_format

_ADDRESS_BYTES = wire_format.ADDRESS.size


class _Streams(dict[int, "TransferCall"]):
    """A session's streams, by number."""


class LocalShard:
    """A shard's bytes in this process. It takes an upload as `Staged` does."""

    def __init__(self, size: int) -> None:
        self.data = host_data.new_buffer(size)

    def write(self, offset: int, data: memoryview, then: Callable[[], None]) -> None:
        self.data[offset : offset + len(data)] = data
        then()

    def copy_from(self, pid: int, address: int) -> bool:
        return shared_memory.try_to_read(pid, address, self.data)


class StreamedUpload:
    """The distinct shards of one array. `operation` ends once all their bytes have come."""

    def __init__(self, count: int, shard_bytes: int) -> None:
        self.count, self.size, self._shard_bytes = count, count * shard_bytes, shard_bytes
        # Empty if it was refused: its bytes are discarded.
        self.shards: list[LocalShard | Staged] = []
        self.operation, self.received = Operation(), 0

    def write(self, chunk: memoryview, begin_write: Callable[[], Callable[[], None]]) -> None:
        """`begin_write` gives the function to call when that write has ended."""
        while chunk:
            index, offset = divmod(self.received, self._shard_bytes)
            part = chunk[: self._shard_bytes - offset]
            self.received, chunk = self.received + len(part), chunk[len(part) :]
            if self.shards:
                self.shards[index].write(offset, part, begin_write())


class TransferCall(Streaming):
    def __init__(self, session: Session, call: Call) -> None:
        super().__init__(call, framing.MessageReader(self._receive, 1 + wire_format.CHUNK_BYTES))
        self._session, self._queue = session, session.dispatcher.queue
        self._meter = session.host_buffers.uploading
        challenge = call.header(wire_format.CHALLENGE_HEADER).decode(errors="replace")
        if call.connection.link:  # The socket's other end is in this very process.
            challenge = ""
        self._client = shared_memory.readable_peer(call.connection.socket, challenge)
        (number,) = session.new_handles(1)
        self.marker_numbers = itertools.count(1)
        self._shared: list[Bytes | Staged] = []  # Kept alive while the client copies them.
        self._lock = threading.Lock()  # Guards the next three.
        self._uploads = collections.deque[StreamedUpload]()
        self._messages = collections.deque[bytes]()
        self._is_closed = False
        # Counts the writes that have not reached their device process. A list needs no lock.
        self._writes: list[None] = []
        self._wanting_credit: list[Callable[[], None]] = []
        self.cleanup.callback(self._close)
        call.connection.widen(call, wire_format.WINDOW_BYTES)
        # A stream stays there after it has closed, as a program on its way may yet claim an upload.
        session.state(_Streams)[number] = self
        # Only jaxlib's uploads go through the upload cache.
        wants_chunks = session.server.allotments.is_cluster and not session.upload_cache_limit
        greeting = wire_format.GREETING.pack(number, self._client is not None, wants_chunks)
        self.answer(greeting + (shared_memory.challenge().encode() if challenge else b""))

    def answer(self, data: Bytes | Staged = b"", code: int = Code.OK) -> None:
        header = wire_format.HEADER.pack(code, len(data))
        host_buffers.send(self._call, header, data)

    def answer_error(self, error: StatusError | None) -> None:
        if error:
            self.answer(error.message.encode(errors="replace"), error.code)

    def answer_download(self, data: Bytes | Staged, may_share: bool) -> None:
        found = None
        if may_share and len(data) >= wire_format.MIN_SHARED_BYTES:
            found = shared_memory.locate(data) if isinstance(data, Bytes) else data.locate()
        if found:
            self._shared.append(data)
            self.answer(wire_format.SPAN.pack(*found, len(data)), wire_format.SHARED)
        else:
            self.answer(data)

    def expect(self, upload: StreamedUpload) -> None:
        self._meter.begin(upload.size)
        self._uploads.append(upload)
        self._pair()

    def when_ready_for_more(self, callback: Callable[[], None]) -> None:
        self._wanting_credit.append(callback)
        self._give_credit()

    def _receive(self, message: bytes) -> None:
        if message == wire_format.RELEASE:
            self._shared.clear()
            self.answer()
        elif message[:1] == wire_format.CHUNK or (
            message[:1] == wire_format.ADDRESSES and self._client
        ):
            self._messages.append(message)
            self._pair()
            self._call.connection.after_batch(self._session.run)
        else:
            raise invalid(f"A transfer stream takes no message that starts with {message[:8]!r}.")

    def _pair(self) -> None:
        with self._lock:
            while self._uploads and self._messages:
                self._take(self._uploads[0], self._messages.popleft())
            while self._uploads and self._is_closed:
                self._end(self._uploads.popleft(), host_buffers.CUT_SHORT)
        self._give_credit()

    def _take(self, upload: StreamedUpload, message: bytes) -> None:
        kind, contents = message[:1], memoryview(message)[1:]
        if kind == wire_format.CHUNK and len(contents) <= upload.size - upload.received:
            self._meter.done += len(contents)
            upload.write(contents, self._begin_write)
            if upload.received == upload.size:
                self._end(self._uploads.popleft(), None)
        elif kind == wire_format.ADDRESSES and len(contents) == upload.count * _ADDRESS_BYTES:
            copying = Operation()  # A copy waits, which a handler must not.
            copying.action = functools.partial(self._copy, self._uploads.popleft(), contents)
            self._queue.submit(copying, ())
        else:
            self._messages.clear()
            self._is_closed = True
            self._call.abort(invalid(f"{len(contents)} bytes do not fit the stream's next upload."))

    def _copy(self, upload: StreamedUpload, addresses: memoryview) -> None:
        assert self._client
        places = zip(upload.shards, wire_format.ADDRESS.iter_unpack(addresses), strict=False)
        if all(shard.copy_from(self._client, address) for shard, (address,) in places):
            self._end(upload, None)
        else:
            self._uploads.appendleft(upload)
            self._pair()
            self.answer()

    def _end(self, upload: StreamedUpload, error: StatusError | None) -> None:
        self._meter.end()
        self._queue.finish(upload.operation, error)
        if upload.size > wire_format.MAX_SMALL_BYTES:  # Flow control: the client waits for this.
            self._queue.when_there_is_room(functools.partial(self.answer, wire_format.DONE))

    def _begin_write(self) -> Callable[[], None]:
        def end() -> None:
            self._writes.pop()
            self._give_credit()

        self._writes.append(None)
        return end

    def _give_credit(self) -> None:
        """It takes no lock, as a write may end on any thread."""
        if self._wanting_credit and not (self._messages or self._writes):
            with contextlib.suppress(IndexError):  # Another thread came first.
                self._wanting_credit.pop()()

    def _close(self) -> None:
        self._shared.clear()
        self._is_closed = True
        self._pair()
        self._call.connection.after_batch(self._session.run)


def find_stream(session: Session, fields: Fields) -> TransferCall:
    number, streams = fields.get("stream", int), session.state(_Streams)
    if number not in streams:
        raise invalid(f"{fields.path}.stream is {number}, and this session has no such stream.")
    return streams[number]
