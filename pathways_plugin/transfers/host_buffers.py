"""jaxlib's uploads and downloads of one session, while they wait in host memory.

They travel beside its requests, on other connections, so either may arrive first. Transfer
streams use `send` too, to cut a download into chunks.
"""

import threading
import time
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from pathways_plugin.common import sizes, threads
from pathways_plugin.common.errors import Code, StatusError, as_status, invalid
from pathways_plugin.common.specs import ArraySpec
from pathways_plugin.protocol import host_data
from pathways_plugin.protocol.host_data import Bytes
from pathways_plugin.rpc import framing
from pathways_plugin.rpc.connection import Call
from pathways_plugin.runtime.interface import Shard, Staged
from pathways_plugin.runtime.operations import SESSION_ENDED, Operation, OperationQueue
from pathways_plugin.server.activity import Meter
from pathways_plugin.server.limits import Limits

CUT_SHORT = StatusError(Code.ABORTED, "The array's upload was cut short.")

_DOWNLOAD_CHUNK_BYTES = 2**18

_STALL_SECONDS = 1.0


class Upload:
    """Its `operation` finishes when the data is whole or has failed. The request may come first."""

    def __init__(self) -> None:
        self.operation = Operation()
        self.data = memoryview(b"")
        self.size: int | None = None  # Known once the transfer has begun.
        self.received = 0
        self.claimed = False  # By the request that makes an array of it.
        self.ended = False


class HostBuffers:
    def __init__(
        self,
        queue: OperationQueue,
        limits: Limits,
        on_failure: threads.OnFailure,
        is_detached: Callable[[], bool],
    ) -> None:
        self._limits, self._on_failure, self._is_detached = limits, on_failure, is_detached
        self._reserved: dict[int, int] = {}  # The size of each waiting transfer, by handle.
        self._reserved_bytes = 0
        self.uploading = Meter()
        self._queue = queue
        # How long a request waits for its upload while no byte of any upload arrives. It is longer
        # than any outage that a connection survives, and stops while a link is down.
        self._patience = limits.timeout_without_resuming * 4 / 3
        self._lock = threading.Lock()
        self._uploads: dict[int, Upload] = {}
        self._abandoned: set[int] = set()  # Uploads that were discarded before they began.
        self._last_progress = 0.0
        self._held_replies: set[Callable[[], None]] = set()
        self._closed = threading.Event()
        self._watcher: threads.Thread | None = None
        self.downloads: dict[int, Bytes | Staged] = {}

    def claim(self, handle: int) -> Upload:
        """The upload that a request names. It leaves the table once it is claimed and whole."""
        with self._lock:
            upload = self._uploads.get(handle) or Upload()
            if upload.claimed:
                raise invalid(f"The upload {handle} is already promised to another request.")
            upload.claimed = True
            if upload.ended:
                self._drop(handle)
                return upload
            self._uploads[handle] = upload
            self._last_progress = time.monotonic()
            if self._watcher is None:
                self._watcher = threads.start("uploads", self._watch, on_failure=self._on_failure)
        return upload

    def begin(self, handle: int, size: int) -> Upload:
        if size < 0:
            raise invalid(f"An upload cannot have {size} bytes.")
        with self._lock:
            upload = self._uploads.setdefault(handle, Upload())
            if upload.size is not None:
                raise StatusError(Code.ALREADY_EXISTS, f"The upload {handle} was sent before.")
            if upload.ended:  # Its session has ended.
                return upload
            upload.size = size
            self.uploading.begin(size)
            if handle in self._abandoned:
                self._abandoned.remove(handle)
                upload.claimed = True  # No request will, and this drops it once it ends.
        # A refused upload would end the client's whole session, so only its array fails.
        try:
            if size > (self._limits.session_memory or size):
                what = f"An upload has {sizes.show(size)}"
                raise self._limits.refusal("session_memory", what, "Use a smaller array")
            self.reserve(handle, size)
            upload.data = host_data.new_buffer(size)
        except StatusError as refusal:
            self.end(handle, upload, refusal)
        return upload

    def reserve(self, handle: int, size: int) -> None:
        """Counts a transfer against --max-transfer-size, until it is dropped or released."""
        with self._lock:
            self._release(handle)
            self.check_room(size)
            self._reserved[handle] = size
            self._reserved_bytes += size

    def check_room(self, size: int) -> None:
        if (total := self._reserved_bytes + size) > self._limits.max_transfer_size:
            what = f"This session would have {sizes.show(total)} waiting in transfers"
            raise self._limits.refusal("max_transfer_size", what, "Move less at a time")

    def release(self, handle: int) -> None:
        with self._lock:
            self._release(handle)

    def _release(self, handle: int) -> None:
        self._reserved_bytes -= self._reserved.pop(handle, 0)

    def _drop(self, handle: int) -> None:
        del self._uploads[handle]
        self._release(handle)

    def write(self, upload: Upload, chunk: Bytes, start: int | None = None) -> None:
        """By default the chunk follows the last."""
        start = upload.received if start is None else start
        end, upload.received = start + len(chunk), upload.received + len(chunk)
        self._last_progress = time.monotonic()
        self.uploading.done += len(chunk)
        data = upload.data
        if end <= len(data):
            data[start:end] = chunk

    def end(self, handle: int, upload: Upload, error: StatusError | None) -> None:
        with self._lock:
            if upload.ended:
                return
            upload.ended = True
            if upload.claimed:
                self._drop(handle)
            if upload.size is None:
                self._abandoned.add(handle)
            else:
                self.uploading.end()
        if error:
            self.release(handle)
            upload.data = memoryview(b"")
        self._queue.finish(upload.operation, error and as_status(error))

    def reply_when_there_is_room(self, reply: Callable[[], None]) -> None:
        """Flow control: jaxlib keeps at most 64 uploads going, so a late reply slows it down."""
        self._held_replies.add(reply)
        self._queue.when_there_is_room(lambda: self._send_reply(reply))

    def _send_reply(self, reply: Callable[[], None]) -> None:
        try:
            self._held_replies.remove(reply)
        except KeyError:  # Another thread has sent it.
            return
        reply()

    def discard(self, handle: int) -> None:
        """Drops a download that was read, or an upload that no request will claim."""
        if self.downloads.pop(handle, None) is not None:
            self.release(handle)
        else:
            with self._lock:
                upload = self._uploads.get(handle)
                if upload is None:
                    self._abandoned.add(handle)
                elif not upload.claimed:
                    upload.claimed = True
                    if upload.ended:
                        self._drop(handle)

    def bytes_held(self) -> int:
        uploads = sum(len(upload.data) for upload in self._uploads.copy().values())
        return uploads + sum(map(len, self.downloads.copy().values()))

    def close(self) -> None:
        self._closed.set()
        for handle, upload in self._uploads.copy().items():
            self.discard(handle)
            self.end(handle, upload, SESSION_ENDED)
        self.downloads.clear()

    def _watch(self) -> None:
        while not self._closed.wait(_STALL_SECONDS):
            stalled = time.monotonic() - self._last_progress
            if self._is_detached():
                self._last_progress = time.monotonic()
            elif stalled > self._patience:
                self._give_up()
            elif stalled > _STALL_SECONDS and any(u.claimed for u in self._uploads.copy().values()):
                # The backlog may be waiting for an upload that jaxlib sends only after a reply.
                for reply in self._held_replies.copy():
                    self._send_reply(reply)

    def _give_up(self) -> None:
        for handle, upload in self._uploads.copy().items():
            if upload.claimed:
                message = (
                    f"An array's data never came: nothing of the upload {handle} arrived for "
                    f"{self._patience:g} s. Check the link to the server, and put the array again."
                )
                self.end(handle, upload, StatusError(Code.ABORTED, message))
        self._queue.run()


def as_download(
    shard: Shard, spec: ArraySpec | None = None, strides: Sequence[int] = ()
) -> Bytes | Staged:
    """A shard's bytes. One that is staged stays on its worker, unless `strides` reorder it."""
    if not isinstance(shard, np.ndarray):
        if not (spec and strides):
            return shard
        data = shard if isinstance(shard, bytes) else b"".join(shard.chunks())
        shard = host_data.from_buffer(data, spec.dtype, spec.shard_shape)
    return host_data.to_buffer(shard, strides)


def is_inline(data: Bytes | Staged) -> bool:
    """Whether `send` takes one message for it, and so never waits."""
    return isinstance(data, Bytes) and len(data) <= _DOWNLOAD_CHUNK_BYTES


def send(call: Call, header: bytes, data: Bytes | Staged) -> None:
    """Sends both as HostBufferChunk messages: inline, or streamed at the client's pace."""
    if isinstance(data, Bytes) and is_inline(data):
        whole = b"".join([framing.chunk_prefix(len(header) + len(data)), header, data])
        call.send_framed([(whole, b"")])
        return
    try:
        call.send_framed(_framed(header, data))
    except StatusError as error:  # The worker was lost half-way.
        call.finish(error)


def _framed(header: bytes, data: Bytes | Staged) -> Iterator[tuple[bytes, Bytes]]:
    if header:
        yield framing.chunk_prefix(len(header)), header
    for block in [memoryview(data)] if isinstance(data, Bytes) else data.chunks():
        for start in range(0, len(block), _DOWNLOAD_CHUNK_BYTES):
            chunk = block[start : start + _DOWNLOAD_CHUNK_BYTES]
            yield framing.chunk_prefix(len(chunk)), chunk
