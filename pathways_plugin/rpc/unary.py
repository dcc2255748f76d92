"""A call that takes one small message."""

import functools
from collections.abc import Callable
from typing import Any

from pathways_plugin.common.errors import invalid
from pathways_plugin.rpc import framing
from pathways_plugin.rpc.connection import Call, Handler

_MAX_BYTES = 2**10  # Some of these come from peers that have not been let in.

Answer = Callable[[Any, Call, Any], None]


class Unary(Handler):
    def __init__(self, kind: Any, answer: Answer, host: Any, call: Call) -> None:
        self._kind, self._answer = kind, functools.partial(answer, host, call)
        self._request: bytes | None = None
        self._reader = framing.MessageReader(self._take, _MAX_BYTES)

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
        self._answer(self._kind.FromString(self._request))


def unary(kind: Any, answer: Answer) -> Callable[[Any, Call], Handler]:
    return functools.partial(Unary, kind, answer)
