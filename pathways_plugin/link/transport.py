"""One connection between the ends of a link: a socket, with or without TLS."""

import socket
from collections.abc import Callable
from typing import TypeVar

from pathways_plugin.link.wire_format import MAGIC, LinkReply, LinkRequest
from pathways_plugin.rpc.tls import TlsSocket

Greeting = TypeVar("Greeting", LinkRequest, LinkReply)

_READ_BYTES = 2**16


class Transport:
    def __init__(
        self, stream: socket.socket | TlsSocket, on_close: Callable[[], object] = lambda: None
    ) -> None:
        self.stream, self._on_close = stream, on_close
        self.socket = stream.socket if isinstance(stream, TlsSocket) else stream
        self.unread = b""  # Taken from the stream, but not yet used.

    def encrypt(self, data: bytes) -> bytes:
        """The bytes to write straight to `socket`, which unlike `stream.sendall` need not wait."""
        return self.stream.encrypt(data) if isinstance(self.stream, TlsSocket) else data

    def read_greeting(self, kind: type[Greeting], after_noise: bool = False) -> Greeting:
        """With `after_noise`, it first skips whatever a login script prints."""
        while after_noise and MAGIC not in self.unread:
            self.unread = self.unread[-len(MAGIC) :] + self._read()
        if after_noise:
            self.unread = self.unread[self.unread.index(MAGIC) :]
        while not (decoded := kind.decode(self.unread)):
            self.unread += self._read()
        greeting, self.unread = decoded
        return greeting

    def close(self) -> None:
        self.socket.close()
        self._on_close()

    def _read(self) -> bytes:
        buffer = memoryview(bytearray(_READ_BYTES))
        if not (size := self.stream.recv_into(buffer)):
            raise ConnectionResetError("the connection closed")
        return bytes(buffer[:size])
