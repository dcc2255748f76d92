"""One gRPC call, as its handler sees it."""

import base64
import urllib.parse
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING

from pathways_plugin.errors import StatusError, invalid
from pathways_plugin.timers import call_later
from pathways_plugin.wire import framing

if TYPE_CHECKING:
    from pathways_plugin.server.transport.connection import Connection

Headers = list[tuple[bytes, bytes]]

_OK: Headers = [(b"grpc-status", b"0")]
_ABORT_SECONDS = 2.0
_MAX_ERROR_CHARACTERS = 2000  # Peers refuse large trailers.
_PLAIN_CHARACTERS = "".join(map(chr, range(0x20, 0x7F))).replace("%", "")


class Handler:
    """Its methods run on the connection's thread and must not wait. They may raise StatusError."""

    def on_data(self, data: bytes) -> None:
        raise NotImplementedError

    def on_end(self) -> None:
        """The peer has sent everything."""

    def on_close(self) -> None:
        """The call is over, however it ended. This comes exactly once."""

    def when_ready_for_more(self, callback: Callable[[], None]) -> None:
        """The peer's sending stalls until `callback` is called, from any thread."""
        callback()


class Call:
    """Any thread may send. Once the call is over, sending does nothing."""

    def __init__(self, connection: "Connection", stream_id: int, headers: Headers) -> None:
        self.connection = connection
        self.id = stream_id
        self._headers = dict(headers)
        self.method = self._headers.get(b":path", b"").decode(errors="replace")
        self.handler: Handler | None = None
        self.unsent: list[bytes] = []
        self.responded = False
        self.finished = False
        self.unacknowledged = 0
        self.awaits_room = False

    def header(self, name: str, required: bool = True) -> bytes:
        value = self._headers.get(name.encode(), None if required else b"")
        if value is None:
            raise invalid(f"{self.method} needs the header {name}.")
        try:
            return base64.b64decode(value + b"==") if name.endswith("-bin") else value
        except ValueError:
            raise invalid(f"The header {name} is not base64.") from None

    def send(self, message: bytes, now: bool = True) -> None:
        """Without `now`, the message may wait a moment for others to travel with."""
        self.unsent.append(framing.prefix(len(message)) + message)
        if now:
            self.connection.flush(self)
        else:
            self.connection.flush_soon(self)

    def reply(self, message: bytes) -> None:
        """Sends the only or last message."""
        self.unsent.append(framing.prefix(len(message)) + message)
        self.finish()

    def reply_in_parts(self, parts: Iterator[tuple[bytes, bytes | memoryview]]) -> None:
        """Sends framed messages as fast as the peer takes them, then finishes."""
        self.connection.stream_out(self, parts)

    def send_framed(self, parts: Iterable[tuple[bytes, bytes | memoryview]]) -> None:
        """Waits between parts while the peer is behind: a handler may send only one."""
        self.connection.send_parts(self, parts)

    def finish(self, error: StatusError | None = None) -> None:
        trailers = _OK
        if error:
            text = error.message[:_MAX_ERROR_CHARACTERS].strip().encode(errors="replace")
            message = urllib.parse.quote_from_bytes(text, _PLAIN_CHARACTERS)
            trailers = [(b"grpc-status", b"%d" % error.code), (b"grpc-message", message.encode())]
        self.connection.flush(self, trailers)

    def abort(self, error: StatusError) -> None:
        """Finishes without waiting, and drops the connection if the peer does not take notice."""

        def drop() -> None:
            if self.handler:
                self.connection.shut_down()

        call_later(0, lambda: self.finish(error))
        call_later(_ABORT_SECONDS, drop)
