"""The server's end of the block stream (blocks.py): puts uploads together, from the blocks that
come and from the upload cache."""

import collections
import dataclasses
import functools
import queue
import struct
from collections.abc import Callable

from pathways_plugin.common import threads
from pathways_plugin.common.errors import StatusError, invalid
from pathways_plugin.protocol import host_data
from pathways_plugin.rpc import framing
from pathways_plugin.rpc.connection import BULK_WINDOW, Call
from pathways_plugin.rpc.handlers import Streaming
from pathways_plugin.server.session import Session
from pathways_plugin.transfers import blocks
from pathways_plugin.transfers.blocks import Kind
from pathways_plugin.transfers.host_buffers import CUT_SHORT, Upload
from pathways_plugin.transfers.upload_cache import UploadCache

_MAX_UPLOADS = 1024  # jaxlib keeps at most 64 going.
_MAX_MISSING = 2**16
# Past this much waiting for the disk, a block is not kept. So a slow disk never slows an upload.
_MAX_UNWRITTEN_BYTES = 2**28


@dataclasses.dataclass
class _Assembly:
    handle: int
    upload: Upload
    size: int
    placed: int = 0  # The bytes whose blocks have been named. Some may be missing.


class BlockCall(Streaming):
    """A thread of its own takes the messages in order, as that waits for the disk."""

    def __init__(self, session: Session, call: Call) -> None:
        if not session.upload_cache_limit or session.has_block_stream:
            raise invalid("This session may not open a block stream, or has one already.")
        session.has_block_stream = True
        limit = blocks.HEADER.size + blocks.MAX_BYTES
        super().__init__(call, framing.MessageReader(self._receive, limit))
        self._session, self._buffers = session, session.host_buffers
        self._cache: UploadCache | None = None
        self._assemblies: dict[int, _Assembly] = {}
        self._missing = collections.deque[tuple[_Assembly, int, int]]()  # Offsets and sizes.
        self._queued_bytes = self._written_bytes = 0  # One thread changes each.
        self._work = queue.SimpleQueue[Callable[[], None] | None]()
        self._writer = threads.Pool("upload-cache", 1, session.fail)
        # An upload's end may launch a program whose callback waits for another upload.
        self._runners = threads.Pool("uploads", _MAX_UPLOADS, session.fail)
        threads.start("blocks", self._run, on_failure=session.fail)
        self.cleanup.callback(self._work.put, None)
        call.connection.widen(call, BULK_WINDOW)

    def when_ready_for_more(self, callback: Callable[[], None]) -> None:
        self._work.put(callback)

    def _receive(self, message: bytes) -> None:
        self._work.put(functools.partial(self._take, message))

    def _run(self) -> None:
        session, caches = self._session, self._session.server.upload_caches
        self._cache = cache = caches.open(session.caller, session.upload_cache_limit)
        self._send(Kind.HAS, contents=cache.prefixes() if cache else b"")
        if cache:
            self._writer.submit(cache.fit_to_disk)
            self._writer.submit(caches.remove_unused)
        try:
            for work in iter(self._work.get, None):
                work()
        except StatusError as error:
            self._call.abort(error)
        except struct.error:
            self._call.abort(invalid("A message of the block stream is too short."))
        for assembly in list(self._assemblies.values()):
            self._end(assembly, CUT_SHORT)
        self._writer.close()
        self._runners.close()

    def _take(self, message: bytes) -> None:
        kind, handle, contents = blocks.parse(message)
        assembly = self._assemblies.get(handle)
        if kind == Kind.BEGIN and not assembly and len(self._assemblies) < _MAX_UPLOADS:
            self._begin(handle, *blocks.SIZE.unpack(contents))
        elif kind == Kind.DATA and assembly:
            self._write(assembly, self._place(assembly, len(contents)), contents)
            self._keep(contents)
        elif kind == Kind.DIGEST and assembly and len(self._missing) < _MAX_MISSING:
            (size,) = blocks.SIZE.unpack_from(contents)
            self._look_up(assembly, size, bytes(contents[blocks.SIZE.size :][:64]))
        elif kind == Kind.REFILL and self._missing and self._missing[0][2] == len(contents):
            assembly, offset, _ = self._missing.popleft()
            self._write(assembly, offset, contents)
            self._keep(contents)
        elif kind == Kind.CANCEL:
            if assembly:
                self._end(assembly, CUT_SHORT)
        else:
            raise invalid(f"A message of kind {kind} is out of turn on the block stream.")

    def _begin(self, handle: int, size: int) -> None:
        if handle != blocks.REQUEST_HANDLE:
            upload = self._buffers.begin(handle, size)
        elif size <= self._session.server.limits.max_program_size:
            self._buffers.check_room(size + sum(map(len, self._session.requests_ahead.copy())))
            (upload := Upload()).data = host_data.new_buffer(size)
            self._buffers.uploading.begin(size)
        else:
            raise invalid(f"A request of {size} bytes is over --max-program-size.")
        self._assemblies[handle] = assembly = _Assembly(handle, upload, size)
        self._write(assembly, 0, b"")

    def _place(self, assembly: _Assembly, size: int) -> int:
        """The next block's offset. As the client cannot choose it, an upload has no gaps, through
        which this process's old memory would show."""
        if not 0 < size <= assembly.size - assembly.placed:
            raise invalid(f"A block of {size} bytes does not fit the upload {assembly.handle}.")
        assembly.placed += size
        return assembly.placed - size

    def _look_up(self, assembly: _Assembly, size: int, digest: bytes) -> None:
        offset = self._place(assembly, size)
        if self._cache and (block := self._cache.read(digest)) and len(block) == size:
            self._send(Kind.FOUND)
            self._write(assembly, offset, block)
        else:
            self._missing.append((assembly, offset, size))
            self._send(Kind.MISSING)

    def _write(self, assembly: _Assembly, offset: int, block: bytes | memoryview) -> None:
        if self._assemblies.get(assembly.handle) is assembly:
            self._buffers.write(assembly.upload, block, offset)
            if assembly.upload.received == assembly.size:
                self._end(assembly, None)

    def _end(self, assembly: _Assembly, error: StatusError | None) -> None:
        del self._assemblies[assembly.handle]
        done = functools.partial(self._send, Kind.DONE, assembly.handle)
        if assembly.handle == blocks.REQUEST_HANDLE:
            self._buffers.uploading.end()
            if not error:
                self._session.requests_ahead.append(bytes(assembly.upload.data))
            done()
        else:
            self._buffers.end(assembly.handle, assembly.upload, error)
            self._buffers.reply_when_there_is_room(done)
            self._runners.submit(self._session.run)

    def _keep(self, block: memoryview) -> None:
        cache, unwritten = self._cache, self._queued_bytes - self._written_bytes
        is_worth_it = len(block) >= blocks.MIN_KEPT_BYTES and unwritten < _MAX_UNWRITTEN_BYTES
        if cache and cache.has_room and is_worth_it:
            self._queued_bytes += len(block)
            self._writer.submit(self._write_to_disk, cache, block)

    def _write_to_disk(self, cache: UploadCache, block: memoryview) -> None:
        if digest := cache.keep(block):
            self._send(Kind.HAS, contents=digest[: blocks.PREFIX_BYTES])
        self._written_bytes += len(block)

    def _send(self, kind: Kind, handle: int = 0, contents: bytes = b"") -> None:
        self._call.send(blocks.message(kind, handle, contents))
