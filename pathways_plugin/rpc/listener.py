"""Listening sockets, and the connections that they accept."""

import contextlib
import errno
import os
import socket
import ssl
import stat
import time
from collections.abc import Iterator

from absl import logging

from pathways_plugin.common import threads
from pathways_plugin.common.address import Address, TcpAddress, UnixAddress
from pathways_plugin.common.errors import SetupError
from pathways_plugin.rpc import sockets
from pathways_plugin.rpc.connection import Connection, Diverter, Link, Router
from pathways_plugin.rpc.tls import TlsSocket
from pathways_plugin.rpc.watchdog import Watchdog

_ACCEPT_RETRY_SECONDS = 0.1
_UNIX_BUFFER_BYTES = 2**21  # With the default, a download keeps stopping for its reader.
# Connections that have shown no credential. Past this many, the oldest is dropped.
_MAX_UNAUTHENTICATED = 256


class Listener:
    """Binds at once, so that a bad address fails before the devices start. Connections wait from
    `listen`, and are served from `start`."""

    def __init__(self, address: Address, keepalive_seconds: float, workers: int = 0) -> None:
        with _explained(address):
            self._socket, self.address = _bind(address)
        self._keepalive_seconds = keepalive_seconds
        # A head's workers all connect at the same moment, and must not push each other out.
        self._max_unauthenticated = _MAX_UNAUTHENTICATED + workers
        self.tls: ssl.SSLContext | None = None  # Replacing it affects later connections.
        self._watchdog, self._connections = Watchdog(), set[Connection]()
        self._closed = False

    def listen(self) -> None:
        with _explained(self.address):
            self._socket.listen(socket.SOMAXCONN)

    def start(self, route: Router, divert: Diverter | None = None) -> None:
        self._route = route
        threads.start("listener", self._accept, divert, on_failure=threads.exit_process)

    def adopt(self, sock: socket.socket, link: Link) -> None:
        """Serves a channel of a link, which has shown its credential."""
        sockets.set_send_buffer(sock, _UNIX_BUFFER_BYTES)
        connection = self._add(sock, link.peer)
        connection.link = link
        connection.admit()
        connection.start_reader()

    def close(self) -> None:
        self._closed = True
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()
        if isinstance(self.address, UnixAddress):
            with contextlib.suppress(FileNotFoundError):
                os.unlink(self.address.path)
        for connection in self._connections.copy():
            connection.shut_down()

    def _accept(self, divert: Diverter | None) -> None:
        while not self._closed:
            try:
                sock, peer = self._socket.accept()
                if sock.family == socket.AF_UNIX:
                    sockets.set_send_buffer(sock, _UNIX_BUFFER_BYTES)
                else:
                    sockets.set_option(sock, socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    if not TcpAddress(*peer[:2]).is_local:
                        sockets.enable_keepalive(sock, self._keepalive_seconds)
                self._drop_unauthenticated()
                stream = TlsSocket(sock, self.tls) if self.tls else sock
                self._add(stream, sockets.describe_peer(peer)).start_reader(divert)
            except (OSError, RuntimeError) as error:  # Out of descriptors or threads, for now.
                if not self._closed:
                    logging.log_every_n_seconds(logging.WARNING, "Cannot accept: %s", 10, error)
                    time.sleep(_ACCEPT_RETRY_SECONDS)

    def _add(self, stream: socket.socket | TlsSocket, peer: str) -> Connection:
        self._connections.add(connection := Connection(stream, self._route, self._watchdog))
        connection.on_close = lambda: self._connections.discard(connection)
        connection.peer = peer
        return connection

    def _drop_unauthenticated(self) -> None:
        connections = self._connections.copy()
        since = {c: moment for c in connections if (moment := c.unauthenticated_since)}
        for connection in sorted(since, key=since.__getitem__)[: 1 - self._max_unauthenticated]:
            connection.shut_down()


@contextlib.contextmanager
def _explained(address: Address) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        advice = "Choose another address with --listen; port 0 picks a free one."
        raise SetupError(
            f"Cannot listen on {address}: {error.strerror or error}. {advice}"
        ) from None


def _bind(address: Address) -> tuple[socket.socket, Address]:
    with contextlib.ExitStack() as on_failure:
        if isinstance(address, TcpAddress):
            host = "127.0.0.1" if address.host == "localhost" else address.host
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            sock = on_failure.enter_context(socket.socket(family))
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            sock.bind((host, address.port))
            address = TcpAddress(host, sock.getsockname()[1])
        else:
            address = UnixAddress(os.path.abspath(address.path))
            _remove_if_stale(address.path)
            sock = on_failure.enter_context(socket.socket(socket.AF_UNIX))
            sock.bind(address.path)
            os.chmod(address.path, 0o600)  # No race: nobody can connect before `listen`.
        on_failure.pop_all()
    return sock, address


def _remove_if_stale(path: str) -> None:
    """Removes the socket of a server that was killed, and nothing else."""
    with contextlib.suppress(FileNotFoundError), socket.socket(socket.AF_UNIX) as probe:
        if stat.S_ISSOCK(os.lstat(path).st_mode) and probe.connect_ex(path) == errno.ECONNREFUSED:
            os.unlink(path)
