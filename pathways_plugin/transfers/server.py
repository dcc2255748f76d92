"""The server's end of transfer streams, and the plugin program that makes an upload an array."""

import functools
import itertools
import threading
from collections.abc import Callable, Sequence

from pathways_plugin.common import threads
from pathways_plugin.common.errors import Code, StatusError, invalid
from pathways_plugin.common.specs import ArraySpec, HostArray
from pathways_plugin.protocol import host_data
from pathways_plugin.protocol.host_data import Bytes
from pathways_plugin.protocol.plugin_text import Fields
from pathways_plugin.rpc import framing
from pathways_plugin.rpc.connection import Call
from pathways_plugin.rpc.handlers import Streaming
from pathways_plugin.runtime.interface import Staged
from pathways_plugin.runtime.operations import Operation
from pathways_plugin.server.plugins import Outcome, PluginProgram
from pathways_plugin.server.session import Session
from pathways_plugin.transfers import host_buffers, shared_memory, wire_format


class _Streams(dict[int, "TransferStream"]):
    """A session's, by number."""


class TransferStream(Streaming):
    def __init__(self, session: Session, call: Call) -> None:
        can_stream = session.dispatcher.driver.staging is not None
        largest = wire_format.CHUNK_BYTES if can_stream else wire_format.MAX_INLINE_BYTES
        super().__init__(call, framing.MessageReader(self._receive, 1 + largest))
        self._session, self._buffers = session, session.host_buffers
        challenge = call.header(wire_format.CHALLENGE_HEADER).decode(errors="replace")
        if call.connection.link:  # The socket's other end is in this very process.
            challenge = ""
        self._client = shared_memory.readable_peer(call.connection.socket, challenge)
        (number,) = session.new_handles(1)
        # Uploads and their programs arrive on different connections, and are paired by count. The
        # shift keeps these handles apart from jaxlib's, and from other streams'.
        self._arrived, self._claimed = (itertools.count(number << 64) for _ in range(2))
        self.marker_numbers = itertools.count(1)
        self._shared: list[Bytes | Staged] = []  # Kept alive while the client copies them.
        self._streamed: _StreamedUpload | None = None
        self._lock = threading.Lock()  # Guards _streamed.
        self.cleanup.callback(self._close)
        call.connection.widen(call, largest * wire_format.MAX_UNANSWERED_CHUNKS)
        # It stays there after it has closed, as a program on its way may yet claim an upload.
        session.state(_Streams)[number] = self
        is_near = self._client is not None
        wants_streamed = can_stream and (is_near or session.server.allotments.has_workers)
        greeting = wire_format.GREETING.pack(number, is_near, wants_streamed)
        self.answer(greeting + (shared_memory.challenge().encode() if challenge else b""))

    def answer(self, data: Bytes | Staged = b"", code: int = Code.OK) -> None:
        header = wire_format.HEADER.pack(code, len(data))
        host_buffers.send(self._call, header, data, self._session.downloading)

    def answer_error(self, error: StatusError | None) -> None:
        if error:
            self.answer(error.message.encode(errors="replace"), error.code)

    def answer_download(self, data: Bytes | Staged, may_share: bool) -> None:
        may_share &= len(data) >= wire_format.MIN_SHARED_BYTES
        if may_share and isinstance(data, Bytes):
            self._shared.append(data)
            span = wire_format.SPAN.pack(shared_memory.address_of(data), len(data))
            self.answer(span, wire_format.SHARED_DOWNLOAD)
        elif may_share and not isinstance(data, Bytes) and (found := data.find_in_memory()):
            self._shared.append(data)
            self.answer(
                wire_format.WORKER_SPAN.pack(*found, len(data)), wire_format.WORKER_DOWNLOAD
            )
        else:
            self.answer(data)

    def claim_upload(self) -> host_buffers.Upload:
        return self._buffers.claim(next(self._claimed))

    def begin_streamed(self, upload: "_StreamedUpload") -> None:
        with self._lock:
            if self._streamed:
                self._streamed.abort()
            self._streamed = upload
            if self._call.finished:
                upload.abort()
        self.answer()

    def _receive(self, message: bytes) -> None:
        kind, contents = message[:1], memoryview(message)[1:]
        work: Callable[[], None] = self._session.run
        if kind == wire_format.INLINE and len(contents) <= wire_format.MAX_INLINE_BYTES:
            upload = self._buffers.begin(handle := next(self._arrived), len(contents))
            self._buffers.write(upload, contents)
            self._buffers.end(handle, upload, None)
        elif kind == wire_format.SHARED_UPLOAD and self._client:
            spans = _read_spans(contents)
            work = functools.partial(self._copy_upload, self._client, next(self._arrived), spans)
        elif kind == wire_format.SHARED_SHARDS and self._client and self._streamed:
            self._streamed.copy_from(self._client, _read_spans(contents), self.answer, self._lock)
        elif kind == wire_format.CHUNK:
            with self._lock:
                if not self._streamed or self._streamed.is_over:
                    raise invalid("A chunk came, but no upload is being streamed.")
                self._streamed.write(contents, self.answer)
        elif kind == wire_format.RELEASE:
            self._shared.clear()
            self.answer()
        else:
            raise invalid(f"A transfer stream takes no message that starts with {message[:8]!r}.")
        self._call.connection.after_batch(work)

    def _copy_upload(self, client: int, handle: int, spans: list[tuple[int, ...]]) -> None:
        upload = self._buffers.begin(handle, sum(size for _, size in spans))
        rest, error = upload.data, None
        try:
            for address, size in spans:
                shared_memory.read(client, address, rest[:size])
                rest = rest[size:]
        except OSError as failure:
            error = StatusError(Code.ABORTED, f"Cannot read the upload from the client: {failure}")
        self._buffers.end(handle, upload, error)
        self._session.dispatcher.queue.when_there_is_room(self.answer)
        self._session.run()

    def _close(self) -> None:
        self._shared.clear()
        with self._lock:
            if self._streamed:
                self._streamed.abort()
        self._call.connection.after_batch(self._session.run)


def _read_spans(contents: memoryview) -> list[tuple[int, ...]]:
    if len(contents) % wire_format.SPAN.size:
        raise invalid(f"{len(contents)} bytes are no list of spans.")
    return list(wire_format.SPAN.iter_unpack(contents))


class _StreamedUpload:
    """Passes chunks on to the workers. `operation` ends with the last, or when it is aborted."""

    def __init__(self, session: Session, shards: Sequence[Staged], operation: Operation) -> None:
        self._shards, self._offset, self._operation = list(shards), 0, operation
        self._queue, self._meter = session.dispatcher.queue, session.host_buffers.uploading
        self._window = threading.Semaphore(wire_format.MAX_UNANSWERED_CHUNKS)
        self._on_failure = session.fail
        self._meter.begin(sum(map(len, shards)))

    @property
    def is_over(self) -> bool:
        return not self._shards

    def write(self, chunk: memoryview, answer: Callable[[], None]) -> None:
        shard, offset = self._shards[0], self._offset
        if not 0 < len(chunk) <= len(shard) - offset:
            raise invalid(f"{len(chunk)} bytes do not fit at {offset} in a shard of {len(shard)}.")
        if not self._window.acquire(blocking=False):
            raise invalid(f"More than {wire_format.MAX_UNANSWERED_CHUNKS} chunks are unanswered.")
        self._offset = (offset + len(chunk)) % len(shard)
        self._meter.done += len(chunk)
        if not self._offset:
            del self._shards[0]

        def after_chunk() -> None:
            self._window.release()
            answer()

        def after_last_chunk() -> None:
            self._end(None)
            self._queue.when_there_is_room(answer)
            self._queue.run()

        shard.write(offset, chunk, after_last_chunk if self.is_over else after_chunk)

    def copy_from(
        self,
        pid: int,
        spans: list[tuple[int, ...]],
        answer: Callable[[bytes], None],
        lock: threading.Lock,
    ) -> None:
        """Does not wait. `lock` is the one under which the other methods are called."""
        shards = list(self._shards)
        if self._offset or not shards or [size for _, size in spans] != list(map(len, shards)):
            raise invalid(f"{len(spans)} spans do not match the shards of the upload.")

        def copy() -> None:
            is_copied = all(s.copy_from(pid, at) for s, (at, _) in zip(shards, spans, strict=True))
            with lock:
                # After an abort, the client may have reused its memory during the copy.
                if is_copied and not self.is_over:
                    self._shards.clear()
                    self._end(None)
            self._queue.when_there_is_room(functools.partial(answer, bytes([is_copied])))
            self._queue.run()

        threads.start("upload", copy, on_failure=self._on_failure)

    def abort(self) -> None:
        if not self.is_over:
            self._shards.clear()
            self._end(StatusError(Code.ABORTED, "The array's upload was cut short."))

    def _end(self, error: StatusError | None) -> None:
        self._meter.end()
        self._queue.finish(self._operation, error)


def find_stream(session: Session, fields: Fields) -> TransferStream:
    number, streams = fields.get("stream", int), session.state(_Streams)
    if number not in streams:
        raise invalid(f"{fields.path}.stream is {number}, and this session has no such stream.")
    return streams[number]


def upload_program(session: Session, fields: Fields) -> PluginProgram:
    """An upload is the array's distinct shards, end to end. `parts` gives each device's index."""
    stream, spec = find_stream(session, fields), fields.array(session.allotment.specs)
    parts = fields.integers("parts")
    count = len(set(parts))
    if len(parts) != len(spec.devices) or set(parts) != set(range(count)):
        raise invalid(f"{fields.path}.parts does not give each shard of {spec} a part.")
    if fields.get("streamed", bool):
        return _streamed_upload_program(session, stream, spec, parts)

    def run(handles: list[int], thread: int) -> Outcome:
        upload = stream.claim_upload()

        def shards() -> list[HostArray]:
            whole = host_data.from_buffer(upload.data, spec.dtype, (count, *spec.shard_shape))
            distinct = [whole[index, ...] for index in range(count)]
            return [distinct[part] for part in parts]

        return [session.dispatcher.put(spec, [upload.operation] * count, shards)], []

    return PluginProgram(spec.devices, run)


def _streamed_upload_program(
    session: Session, stream: TransferStream, spec: ArraySpec, parts: Sequence[int]
) -> PluginProgram:
    dispatcher, staging = session.dispatcher, session.dispatcher.driver.staging
    if not staging or not spec.shard_bytes or spec.dtype.hasobject:
        raise invalid(f"This server cannot take a streamed upload of {spec}.")
    holders = [list[int]() for _ in set(parts)]  # The devices that get each distinct shard.
    for device, part in zip(spec.devices, parts, strict=True):
        holders[part].append(device)

    def run(handles: list[int], thread: int) -> Outcome:
        written, staged = Operation(), list[Staged]()
        try:
            if not session.server.allotments.has_workers:  # Then this machine holds it all.
                session.host_buffers.check_room(spec.shard_bytes * len(holders))
            array = dispatcher.put(
                spec, [written] * len(holders), lambda: [staged[part] for part in parts]
            )
        except StatusError as refusal:
            stream.answer_error(refusal)
            raise
        staged += [staging.allocate(tuple(devices), spec.shard_bytes) for devices in holders]
        stream.begin_streamed(_StreamedUpload(session, staged, written))
        return [array], []

    return PluginProgram(spec.devices, run)
