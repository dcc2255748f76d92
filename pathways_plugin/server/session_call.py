"""A call of our client layer's that belongs to a session, and ends with it."""

from pathways_plugin.errors import Code, StatusError
from pathways_plugin.server.session import Host
from pathways_plugin.server.transport.call import Call, Handler
from pathways_plugin.wire import extensions, framing


class SessionCall(Handler):
    _reader: framing.MessageReader

    def __init__(self, host: Host, call: Call) -> None:
        self._call, self._session = call, host.session(call.header(extensions.SESSION_HEADER))

    def _join(self) -> None:
        """The last step of starting, as `on_close` does not follow a failed start."""
        self._session.on_close.add(self._hang_up)

    def _hang_up(self) -> None:
        self._call.finish(StatusError(Code.UNAVAILABLE, "The session has ended."))

    def on_data(self, data: bytes) -> None:
        self._reader.feed(data)

    def on_end(self) -> None:
        self._call.finish()

    def on_close(self) -> None:
        self._session.on_close.discard(self._hang_up)
