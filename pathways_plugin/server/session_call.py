"""The calls of our client layer that belong to a session, and end with it."""

import json

from pathways_plugin.common.errors import Code, StatusError
from pathways_plugin.protocol import extensions
from pathways_plugin.rpc import framing
from pathways_plugin.rpc.connection import Call, Handler
from pathways_plugin.server.session import Host

UPLOAD_WINDOW_BYTES = 2**26  # Enough for 3 GB/s over a 20 ms round trip.


class SessionCall(Handler):
    _reader: framing.MessageReader
    _ending_code = Code.UNAVAILABLE

    def __init__(self, host: Host, call: Call) -> None:
        self._call, self._session = call, host.session(call.header(extensions.SESSION_HEADER))

    def _join(self) -> None:
        """The last step of starting, as `on_close` does not follow a failed start."""
        self._session.on_close.add(self._hang_up)

    def _hang_up(self) -> None:
        self._call.abort(StatusError(self._ending_code, self._session.ending))

    def on_data(self, data: bytes) -> None:
        self._reader.feed(data)

    def on_end(self) -> None:
        self._call.finish()

    def on_close(self) -> None:
        self._session.on_close.discard(self._hang_up)


class CallbacksCall(SessionCall):
    def __init__(self, host: Host, call: Call) -> None:
        super().__init__(host, call)
        channel = self._session.callbacks
        limit = min(host.limits.max_transfer_size, framing.MAX_MESSAGE_BYTES)
        self._reader = framing.MessageReader(channel.receive, limit)
        channel.attach(call.send)
        call.connection.widen(call, UPLOAD_WINDOW_BYTES)
        self._join()

    def on_close(self) -> None:
        super().on_close()
        self._session.callbacks.close()


class WatchCall(SessionCall):
    _ending_code = Code.ABORTED  # Which a broken connection does not give.

    def __init__(self, host: Host, call: Call) -> None:
        super().__init__(host, call)
        self._reader = framing.MessageReader(self._answer, 0)
        self._join()

    def _answer(self, message: bytes) -> None:
        self._session.steps_per_second()  # Keeps the rate recent.
        self._call.send(json.dumps(self._session.progress()).encode())
