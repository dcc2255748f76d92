"""The two usual kinds of handler: for a call with one message, and for one with many."""

import contextlib
from collections.abc import Callable
from typing import Protocol

from pathways_plugin.common.errors import invalid
from pathways_plugin.rpc import framing
from pathways_plugin.rpc.connection import Call, Handler

_MAX_UNARY_BYTES = 2**10  # Some of these come from peers that have shown no token.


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
