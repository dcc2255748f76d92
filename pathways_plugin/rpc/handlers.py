"""The usual kinds of handler: for a call with one message, with many, or with a thread."""

import collections
import contextlib
import threading
from collections.abc import Callable
from typing import Protocol

from pathways_plugin.common import threads
from pathways_plugin.common.errors import Code, StatusError, as_status, invalid
from pathways_plugin.rpc import framing
from pathways_plugin.rpc.connection import Call, Handler

_MAX_UNARY_BYTES = 2**10  # Some of these come from peers that have shown no token.
_MAX_WAITING_BYTES = 2**23


class Unary(Handler):
    """`answer` gets the call's one message, once the peer has sent everything."""

    def __init__(self, answer: Callable[[bytes], object], limit: int = _MAX_UNARY_BYTES) -> None:
        self._answer = answer
        self._request: bytes | None = None
        self._reader = framing.MessageReader(self._take, limit)

    def _take(self, message: bytes) -> None:
        if self._request is not None:
            raise invalid("This method takes a single message.")
        self._request = message

    def on_data(self, data: bytes) -> None:
        self._reader.feed(data)

    def on_end(self) -> None:
        self._reader.check_complete()
        if self._request is None:
            raise invalid("This method takes a message, and none came.")
        self._answer(self._request)


class _Reader(Protocol):
    def feed(self, data: bytes) -> None: ...


class Streaming(Handler):
    """Feeds one of framing.py's readers, and finishes the call when the peer has finished."""

    def __init__(self, call: Call, reader: _Reader) -> None:
        self._call = call
        self.on_data = reader.feed  # type: ignore[method-assign]
        self.cleanup = contextlib.ExitStack()  # Runs when the call is over, however it ended.

    def on_end(self) -> None:
        self._call.finish()

    def on_close(self) -> None:
        self.cleanup.close()


class Threaded(Handler):
    """Runs `serve` on a thread of its own, where it may wait. The call ends when that returns."""

    def __init__(self, call: Call, serve: Callable[["Threaded"], None], limit: int) -> None:
        self._call, self._changed = call, threading.Condition()
        self.on_data = framing.MessageReader(self._take, limit).feed  # type: ignore[method-assign]
        self._messages, self._waiting_bytes = collections.deque[bytes](), 0
        self._on_room: Callable[[], None] | None = None
        self._has_all, self._closed = False, threading.Event()
        call.connection.widen(call, _MAX_WAITING_BYTES)
        threads.start("call", self._run, serve, on_failure=call.connection.shut_down)

    def receive(self) -> bytes:
        """Raises once the peer has no more to send."""
        if (message := self._next()) is None:
            raise invalid("The call ended early.")
        return message

    def receive_all(self) -> list[bytes]:
        return list(iter(self._next, None))

    def send(self, message: bytes) -> None:
        """Waits while the peer is behind."""
        self._call.send_framed([(b"", b""), (framing.prefix(len(message)), message)])
        self._check_open()

    def pause(self, seconds: float) -> None:
        self._closed.wait(seconds)
        self._check_open()

    def _check_open(self) -> None:
        if self._closed.is_set() or self._call.finished:
            raise StatusError(Code.CANCELLED, "The caller has gone.")

    def on_end(self) -> None:
        with self._changed:
            self._has_all = True
            self._changed.notify()

    def on_close(self) -> None:
        with self._changed:
            self._closed.set()
            self._changed.notify()

    def when_ready_for_more(self, callback: Callable[[], None]) -> None:
        with self._changed:
            if self._waiting_bytes > _MAX_WAITING_BYTES and not self._call.finished:
                self._on_room = callback
                return
        callback()

    def _take(self, message: bytes) -> None:
        with self._changed:
            if not self._call.finished:
                self._messages.append(message)
                self._waiting_bytes += len(message)
                self._changed.notify()

    def _next(self) -> bytes | None:
        with self._changed:
            self._changed.wait_for(lambda: self._messages or self._has_all or self._closed.is_set())
            if not self._messages:
                self._check_open()
                return None
            self._waiting_bytes -= len(message := self._messages.popleft())
        self._offer_room()
        return message

    def _offer_room(self) -> None:
        with self._changed:
            callback, self._on_room = self._on_room, None
        if callback:
            self.when_ready_for_more(callback)

    def _run(self, serve: Callable[["Threaded"], None]) -> None:
        try:
            serve(self)
            self._call.finish()
        except Exception as error:
            self._call.finish(as_status(error))
        self._offer_room()
