"""Passes jaxlib's session on to the server message by message, so as to add early replies.

Every other connection goes through the link as plain bytes.
"""

import functools
import socket
from collections.abc import Callable

from pathways_plugin.common import threads
from pathways_plugin.common.address import Endpoint, UnixAddress
from pathways_plugin.common.errors import Code, StatusError
from pathways_plugin.link.early_replies import EarlyReplier
from pathways_plugin.protocol import early_replies, messages
from pathways_plugin.rpc import framing
from pathways_plugin.rpc.client import SharedStream
from pathways_plugin.rpc.connection import Call, Connection, Handler


def start(sock: socket.socket, near_end: str) -> None:
    """`near_end` is the path of the socket that leads to the server."""
    Connection(sock, functools.partial(_Relay, Endpoint(UnixAddress(near_end)))).start_reader()


class _Relay(Handler):
    """Relays one call."""

    def __init__(self, server: Endpoint, call: Call) -> None:
        self._call, metadata = call, call.metadata()
        self._replies = EarlyReplier() if call.method == messages.SESSION else None
        if self._replies:
            metadata[early_replies.HEADER] = "1"
        self._stream = SharedStream(server, call.method, metadata)
        self._reader = framing.MessageReader(self._to_server, framing.MAX_MESSAGE_BYTES)
        threads.start("session-relay", self._to_client, on_failure=call.connection.shut_down)

    def on_data(self, data: bytes) -> None:
        self._reader.feed(data)

    def on_end(self) -> None:
        self._stream.finish_sending()

    def on_close(self) -> None:
        self._stream.cancel()

    def when_ready_for_more(self, callback: Callable[[], None]) -> None:
        self._stream.when_all_is_sent(callback)

    def _to_server(self, request: bytes) -> None:
        reply, to_server = self._replies.take(request) if self._replies else (None, [request])
        for message in to_server:
            self._stream.send(message)
        if reply:
            self._call.send(reply)

    def _to_client(self) -> None:
        try:
            while True:
                batch = []
                for message in self._stream.receive_all():
                    if self._replies and message.startswith(early_replies.OURS):
                        self._replies.learn(message)
                    else:
                        batch += [framing.prefix(len(message)), message]
                self._call.send_framed([(b"".join(batch), b"")])
        except StatusError as ending:
            self._call.finish(None if ending.code == Code.OK else ending)
        finally:
            self._stream.close()
