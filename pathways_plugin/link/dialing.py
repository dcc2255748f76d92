"""Makes a link's connections over TCP, with or without TLS. ssh.py has the other way."""

import dataclasses
import socket
from typing import Protocol

from pathways_plugin.common.address import TcpAddress
from pathways_plugin.link import tls
from pathways_plugin.link.transport import Transport
from pathways_plugin.link.wire_format import LinkReply, LinkRequest, ProtocolError
from pathways_plugin.rpc import sockets
from pathways_plugin.rpc.tls import TlsSocket

_MIN_GREETING_SECONDS = 10.0


class LoginRefused(OSError):
    """Trying again at once would not help."""


class Route(Protocol):
    def dial(self, request: LinkRequest, seconds: float) -> tuple[Transport, LinkReply]:
        """Raises OSError or ProtocolError. `seconds` is for reaching the other machine."""

    def means_server_has_stopped(self, error: Exception) -> bool: ...
    def close(self) -> None: ...


@dataclasses.dataclass
class TcpRoute:
    host: str
    port: int
    uses_tls: bool
    ca_file: str = ""
    authority: str = ""
    # Whether it is a local port that leads elsewhere. That is closed while its tunnel is down.
    is_forwarded: bool = False

    def dial(self, request: LinkRequest, seconds: float) -> tuple[Transport, LinkReply]:
        return self._greet(self._connect(seconds), request, seconds)

    def means_server_has_stopped(self, error: Exception) -> bool:
        return isinstance(error, ConnectionRefusedError) and not self.is_forwarded

    def close(self) -> None:
        pass

    def ask(self, seconds: float) -> bool | None:
        """Whether the server is on this machine, with nothing between. None if a proxy answers."""
        with self._connect(seconds) as sock:
            ours, theirs = map(sockets.host_and_port, (sock.getsockname(), sock.getpeername()))
            try:
                _, reply = self._greet(sock, LinkRequest(), seconds)
            except (OSError, ProtocolError):
                return None
        return ours[0] == theirs[0] and reply.peer == str(TcpAddress(*ours))

    def _connect(self, seconds: float) -> socket.socket:
        return sockets.connect(TcpAddress(self.host, self.port), seconds)

    def _greet(
        self, sock: socket.socket, request: LinkRequest, seconds: float
    ) -> tuple[Transport, LinkReply]:
        try:
            sock.settimeout(max(seconds, _MIN_GREETING_SECONDS))
            transport = Transport(
                TlsSocket(sock, tls.context(self.ca_file, self.authority), self.host)
                if self.uses_tls
                else sock
            )
            transport.stream.sendall(request.encode())
            return transport, transport.read_greeting(LinkReply)
        except BaseException:
            sock.close()
            raise
