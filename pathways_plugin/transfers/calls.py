"""The calls that carry the contents of arrays."""

import functools
import itertools
import os
import threading
from collections.abc import Iterator
from typing import Any

from pathways_plugin.common import config
from pathways_plugin.common.errors import Code, StatusError, as_status, invalid
from pathways_plugin.protocol import messages
from pathways_plugin.protocol.host_data import Bytes
from pathways_plugin.rpc import framing
from pathways_plugin.rpc.connection import Call, Handler
from pathways_plugin.runtime.interface import Staged
from pathways_plugin.server.activity import Meter
from pathways_plugin.server.session import Host
from pathways_plugin.server.session_call import UPLOAD_WINDOW_BYTES, SessionCall
from pathways_plugin.transfers import wire_format
from pathways_plugin.transfers.streams import Lane

_DOWNLOAD_CHUNK_BYTES = 2**18


class Store(Handler):
    def __init__(self, host: Host, call: Call) -> None:
        header = messages.StoreMetadata.FromString(
            call.header(messages.STORE_HEADER, required=False)
        )
        self._call, self._handle, self._size = call, header.handle, header.buffer_size
        self._session = host.session(header.session_id)
        call.connection.admit()
        buffers = self._session.host_buffers
        self._upload = buffers.begin(self._handle, self._size)
        self._reader = framing.ChunkReader(functools.partial(buffers.write, self._upload))
        call.connection.widen(call, min(self._size, UPLOAD_WINDOW_BYTES))

    def on_data(self, data: bytes) -> None:
        self._reader.feed(data)
        if self._upload.received > self._size:
            raise self._wrong_size()

    def on_end(self) -> None:
        self._reader.check_complete()
        if self._upload.received != self._size:
            raise self._wrong_size()
        self._end(None)
        # The client keeps only so many uploads going, so a late answer slows it down.
        self._session.dispatcher.queue.when_there_is_room(functools.partial(self._call.reply, b""))

    def on_close(self) -> None:
        if not self._upload.ended:
            self._end(StatusError(Code.ABORTED, f"The upload {self._handle} was cut short."))

    def _wrong_size(self) -> StatusError:
        got = self._upload.received
        error = invalid(f"The upload {self._handle} announced {self._size} bytes, but has {got}.")
        self._end(error)
        return error

    def _end(self, error: StatusError | None) -> None:
        self._session.host_buffers.end(self._handle, self._upload, error)
        self._call.connection.after_batch(self._session.run)


class LaneCall(SessionCall):
    def __init__(self, host: Host, call: Call) -> None:
        super().__init__(host, call)
        session = self._session
        (number,) = session.new_handles(1)
        beacon = call.header(wire_format.BEACON_HEADER).decode(errors="replace")
        self._lane = Lane(
            number, self._send, session.host_buffers, session.dispatcher.queue, beacon
        )
        largest = (
            wire_format.PIECE_BYTES if session.dispatcher.staging else wire_format.MAX_INLINE_BYTES
        )
        self._reader = framing.MessageReader(self._take, 1 + largest)
        call.connection.widen(call, largest * wire_format.MAX_UNANSWERED_PIECES)
        session.lanes[number] = self._lane
        self._join()
        self._lane.greet()

    def _take(self, message: bytes) -> None:
        self._call.connection.after_batch(self._lane.receive(message))

    def _send(self, header: bytes, data: Bytes | Staged = b"") -> None:
        if isinstance(data, Bytes) and len(data) <= _DOWNLOAD_CHUNK_BYTES:
            whole = b"".join([framing.chunk_prefix(len(header) + len(data)), header, data])
            self._call.send_framed([(whole, b"")])
        else:
            first = framing.chunk_prefix(len(header)), header
            chunks = _chunks(data, self._session.downloading)
            _send_or_fail(self._call, itertools.chain([first], chunks))

    def on_close(self) -> None:
        super().on_close()
        self._lane.close()
        self._call.connection.after_batch(self._session.run)


def _chunks(data: Bytes | Staged, meter: Meter) -> Iterator[tuple[bytes, memoryview]]:
    with meter.running(len(data)):
        for piece in [memoryview(data)] if isinstance(data, Bytes) else data.pieces():
            for start in range(0, len(piece), _DOWNLOAD_CHUNK_BYTES):
                chunk = piece[start : start + _DOWNLOAD_CHUNK_BYTES]
                yield framing.chunk_prefix(len(chunk)), chunk
                meter.done += len(chunk)


def _send_or_fail(call: Call, chunks: Iterator[tuple[bytes, Bytes]]) -> None:
    """A worker can be lost when half of its shard has been sent."""
    try:
        call.send_framed(chunks)
    except StatusError as error:
        call.finish(error)


def lookup(host: Host, call: Call, request: Any) -> None:
    session = host.session(request.session_id)
    call.connection.admit()
    data = session.host_buffers.downloads.get(request.handle)
    if data is None:
        raise invalid(f"This session has no download with the handle {request.handle}.")

    def pass_on() -> None:
        _send_or_fail(call, _chunks(data, session.downloading))
        call.finish()

    if not isinstance(data, Bytes):
        threading.Thread(target=pass_on, name="download", daemon=True).start()
    elif len(data) > _DOWNLOAD_CHUNK_BYTES:
        call.reply_in_parts(_chunks(data, session.downloading))
    else:
        call.reply(messages.HostBufferChunk(data=bytes(data)).SerializeToString())


def delete(host: Host, call: Call, request: Any) -> None:
    host.session(request.session_id).host_buffers.discard(request.handle)
    call.reply(b"")


def read_from_disk(host: Host, call: Call, request: Any) -> None:
    """An error in the reply would end the client's session, so only the array fails."""
    session, handle = host.session(request.metadata.session_id), request.metadata.handle
    upload = session.host_buffers.begin(handle, request.metadata.buffer_size)

    def read() -> None:
        error = None
        try:
            _read_file(host, handle, upload.data)
        except Exception as failure:
            error = as_status(failure)
        session.host_buffers.end(handle, upload, error)
        call.reply(b"")
        session.run()

    call.connection.after_batch(read)


def _read_file(host: Host, handle: int, into: memoryview) -> None:
    folder = config.upload_folder()
    # The file's name has no session in it, so clients that share the folder overwrite each other.
    if folder is None or len(host.sessions) > 1:
        raise StatusError(
            Code.FAILED_PRECONDITION,
            f"An upload through a folder needs {config.UPLOAD_FOLDER} set on the server too, and "
            "no other client. Unset the IFRT_PROXY_GRPC_LARGE_TRANSFER_OPTIMIZATION variables.",
        )
    path = os.path.join(folder, f"lt_{handle}")
    with open(path, "rb") as file:
        os.unlink(path)
        if file.readinto(into) != len(into) or file.read(1):
            raise invalid(f"The file {path!r} does not have the {len(into)} bytes announced.")
