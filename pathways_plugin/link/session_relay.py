"""Serves jaxlib's connections at the near end, to add early replies and to use the upload cache.

Every other connection goes through the link as plain bytes.
"""

import dataclasses
import socket
from collections.abc import Callable
from typing import Any

from pathways_plugin.common import config, threads
from pathways_plugin.common.address import Endpoint
from pathways_plugin.common.errors import Code, StatusError
from pathways_plugin.link import uploader
from pathways_plugin.link.early_replies import EarlyReplier
from pathways_plugin.protocol import early_replies, messages
from pathways_plugin.rpc import framing
from pathways_plugin.rpc.client import SharedStream
from pathways_plugin.rpc.connection import Call, Connection, Handler
from pathways_plugin.transfers import blocks


class SessionRelay:
    def __init__(self, server: Endpoint) -> None:
        """`server` is the near end's own socket, which leads there."""
        self.server, self.has_session = server, False
        self.uploader: uploader.Uploader | None = None

    def take(self, sock: socket.socket) -> bool:
        """jaxlib opens a second connection for its transfers, which only a cache has use for."""
        if self.has_session and not self.uploader:
            return False
        Connection(sock, self._route).start_reader()
        return True

    def _route(self, call: Call) -> Handler:
        if call.method == messages.STORE and self.uploader:
            return uploader.Store(self.uploader, call)
        return _Relay(self, call)


class _Relay(Handler):
    """Relays one call."""

    def __init__(self, owner: SessionRelay, call: Call) -> None:
        self._owner, self._call, metadata = owner, call, call.metadata()
        self._replies = EarlyReplier() if call.method == messages.SESSION else None
        if self._replies:
            metadata[early_replies.HEADER] = "1"
            if (limit := config.upload_cache()) is not None:
                metadata[blocks.LIMIT_HEADER] = str(limit)
        self._stream = SharedStream(owner.server, call.method, metadata)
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
        ahead = self._replies and self._owner.uploader
        for message in to_server:
            self._stream.send(ahead.send_ahead(message) if ahead else message)
        if reply:
            self._call.send(reply)

    def _to_client(self) -> None:
        try:
            while True:
                batch = []
                for message in self._stream.receive_all():
                    if self._replies and message.startswith(early_replies.OURS):
                        self._learn(self._replies, early_replies.unpack(message))
                    else:
                        batch += [framing.prefix(len(message)), message]
                self._call.send_framed([(b"".join(batch), b"")])
        except StatusError as ending:
            self._call.finish(None if ending.code == Code.OK else ending)
        finally:
            self._stream.close()

    def _learn(self, replies: EarlyReplier, news: Any) -> None:
        replies.learn(news)
        owner, offer = self._owner, news.upload_cache
        if offer.session_id:
            server = dataclasses.replace(owner.server, token=config.token())
            owner.uploader = uploader.Uploader(server, offer.session_id, offer.max_request_bytes)
        owner.has_session = True
