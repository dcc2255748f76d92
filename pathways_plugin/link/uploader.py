"""The near end's side of the block stream (transfers/blocks.py).

Its methods wait while the link is behind. They run on the threads that read jaxlib's connections,
so that holds jaxlib back.
"""

import base64
import collections
import contextlib
import itertools
import threading
from collections.abc import Callable
from typing import Any

from pathways_plugin.common import threads
from pathways_plugin.common.address import Endpoint
from pathways_plugin.common.errors import Code, StatusError
from pathways_plugin.protocol import extensions, messages
from pathways_plugin.rpc import framing
from pathways_plugin.rpc.client import SharedStream
from pathways_plugin.rpc.connection import Call, Handler
from pathways_plugin.transfers import blocks
from pathways_plugin.transfers.blocks import Kind

OnEnd = Callable[[StatusError | None], object]

# Of blocks that the server has yet to find. It allows 1.6 GB/s over a 40 ms round trip.
_MAX_UNCONFIRMED_BYTES = 2**26
_MAX_UNSENT_BYTES = 2**21
_MIN_REQUEST_BYTES = 2**19  # A smaller program is not worth the round trip that it would wait.
_REQUEST_BLOCK_BYTES = 2**17  # On average.


class Uploader:
    def __init__(self, server: Endpoint, session_id: int, max_request_bytes: int) -> None:
        self._max_request_bytes = max_request_bytes
        metadata = {extensions.SESSION_HEADER: str(session_id)}
        self._stream = SharedStream(server, blocks.METHOD, metadata)
        self._changed = threading.Condition()  # Guards the rest.
        self._kept: set[bytes] | None = None  # Digests' prefixes, once the server has said.
        self._unconfirmed = collections.deque[bytes]()
        self._unconfirmed_bytes = self._unsent_bytes = 0
        self._on_end: dict[int, OnEnd] = {}
        self._ending: StatusError | None = None
        threads.start("uploader", self._receive, on_failure=threads.exit_process)

    def begin(self, handle: int, size: int, on_end: OnEnd) -> None:
        with self._changed:
            self._wait_until(lambda: self._kept is not None)
            self._on_end[handle] = on_end
        self._stream.send(blocks.message(Kind.BEGIN, handle, blocks.SIZE.pack(size)))

    def add(self, handle: int, block: bytes) -> None:
        digest = blocks.digest(block)
        with self._changed:
            if self._kept and digest[: blocks.PREFIX_BYTES] in self._kept:
                self._wait_until(lambda: self._unconfirmed_bytes < _MAX_UNCONFIRMED_BYTES)
                self._unconfirmed.append(block)
                self._unconfirmed_bytes += len(block)
                contents = blocks.SIZE.pack(len(block)) + digest
                self._stream.send(blocks.message(Kind.DIGEST, handle, contents))
                return
            self._wait_until(lambda: self._unsent_bytes < _MAX_UNSENT_BYTES)
            self._unsent_bytes += len(block)
        self._stream.send(blocks.message(Kind.DATA, handle, block))
        self._stream.when_all_is_sent(lambda: self._on_sent(len(block)))

    def cancel(self, handle: int) -> None:
        if handle in self._on_end:
            self._stream.send(blocks.message(Kind.CANCEL, handle))

    def send_ahead(self, request: bytes) -> bytes:
        """Gives what to send on the session's call in the request's place.

        An edit shifts a program's constants, so it is cut by content-defined chunking.
        """
        if not _MIN_REQUEST_BYTES <= len(request) <= self._max_request_bytes:
            return request
        if not (parsed := messages.Request.FromString(request)).HasField("compile_request"):
            return request
        from pyfastcdc import FastCDC

        _remove_base64(parsed.compile_request)
        request, is_done = parsed.SerializeToString(), threading.Event()
        self.begin(blocks.REQUEST_HANDLE, len(request), lambda error: is_done.set())
        for chunk in FastCDC(_REQUEST_BLOCK_BYTES).cut_buf(request):
            self.add(blocks.REQUEST_HANDLE, bytes(chunk.data))
        is_done.wait()
        if self._ending:
            raise StatusError(self._ending.code, self._ending.message)
        return blocks.NEXT_REQUEST

    def _wait_until(self, is_true: Callable[[], bool]) -> None:
        """With the lock held. Raises if the stream has ended."""
        self._changed.wait_for(lambda: self._ending or is_true())
        if self._ending:
            raise StatusError(self._ending.code, self._ending.message)

    def _on_sent(self, size: int) -> None:
        with self._changed:
            self._unsent_bytes -= size
            self._changed.notify_all()

    def _receive(self) -> None:
        with contextlib.closing(self._stream):
            try:
                while True:
                    for message in self._stream.receive_all():
                        self._take(*blocks.parse(message))
            except StatusError as error:
                with self._changed:
                    self._ending = StatusError(error.code or Code.UNAVAILABLE, error.message)
                    self._changed.notify_all()
        while self._on_end:
            self._on_end.popitem()[1](self._ending)

    def _take(self, kind: int, handle: int, contents: memoryview) -> None:
        if kind == Kind.DONE:
            self._on_end.pop(handle)(None)
            return
        with self._changed:
            if kind == Kind.HAS:
                self._kept, size = self._kept or set(), blocks.PREFIX_BYTES
                self._kept.update(bytes(contents[i:][:size]) for i in range(0, len(contents), size))
            else:
                block = self._unconfirmed.popleft()
                self._unconfirmed_bytes -= len(block)
                if kind == Kind.MISSING:
                    self._refill(block)
            self._changed.notify_all()

    def _refill(self, block: bytes) -> None:
        """It cannot wait for the link, as this thread reads the server's credit. So the block goes
        on counting against the limit until it is sent."""

        def release() -> None:
            with self._changed:
                self._unconfirmed_bytes -= len(block)
                self._changed.notify_all()

        assert self._kept is not None
        self._kept.discard(blocks.digest(block)[: blocks.PREFIX_BYTES])
        self._unconfirmed_bytes += len(block)
        self._stream.send(blocks.message(Kind.REFILL, 0, block))
        self._stream.when_all_is_sent(release)


class Store(Handler):
    """Takes one of jaxlib's uploads in the server's place, and cuts it into equal blocks."""

    def __init__(self, uploader: Uploader, call: Call) -> None:
        header = messages.StoreMetadata.FromString(call.header(messages.STORE_HEADER))
        self._uploader, self._handle, self._left = uploader, header.handle, header.buffer_size
        self._parts: list[memoryview] = []
        self._lacking = min(self._left, blocks.MAX_BYTES)  # Of the block in `_parts`.
        self.on_data = framing.ChunkReader(self._take).feed  # type: ignore[method-assign]
        self._call, self._ends = call, itertools.count(1)
        uploader.begin(self._handle, self._left, self._on_end)

    def on_end(self) -> None:
        self._on_end(None)

    def on_close(self) -> None:
        if self._left:
            self._uploader.cancel(self._handle)

    def _on_end(self, error: StatusError | None) -> None:
        """The reply waits for both the server and the end of jaxlib's call."""
        if error:
            self._call.finish(error)
        elif next(self._ends) == 2:
            self._call.reply(b"")

    def _take(self, data: memoryview) -> None:
        while data and self._left:
            part, data = data[: self._lacking], data[self._lacking :]
            self._parts.append(part)
            self._left, self._lacking = self._left - len(part), self._lacking - len(part)
            if not self._lacking:
                self._uploader.add(self._handle, b"".join(self._parts))
                self._parts, self._lacking = [], min(self._left, blocks.MAX_BYTES)


def _remove_base64(request: Any) -> None:
    """Moves a program from its compile option to its usual place. In base64, a constant that has
    moved by a byte has nothing in common with what it was."""
    if request.program.type_name == messages.XLA_PROGRAM:
        options = messages.XlaCompileOptions.FromString(request.compile_options.data)
        if extensions.PROGRAM_OPTION in (named := options.compile_options.env_option_overrides):
            request.program.data = base64.b64decode(named[extensions.PROGRAM_OPTION].string_field)
            del named[extensions.PROGRAM_OPTION]
            request.compile_options.data = options.SerializeToString()
