"""Listening sockets, and the connections that they accept."""

import contextlib
import errno
import os
import socket
import stat
import threading
import time

from absl import logging

from pathways_plugin.address import Address, TcpAddress, UnixAddress
from pathways_plugin.errors import SetupError
from pathways_plugin.server.transport.connection import Connection, Router
from pathways_plugin.server.transport.watchdog import Watchdog

_ACCEPT_RETRY_SECONDS = 0.1
_UNIX_BUFFER_BYTES = 2**21  # The default would make a download take turns with its reader.


class Listener:
    """Binds at once, so that a bad address fails before the devices start. Serves after `start`."""

    def __init__(self, address: Address) -> None:
        if not address.is_local:
            raise SetupError(
                f"Refusing to listen on {address}: the server has no authentication or encryption. "
                "Listen on localhost:PORT or unix:/PATH, and reach it through an SSH tunnel."
            )
        try:
            self._socket, self.address = _bind(address)
        except OSError as error:
            advice = "Choose another address with --listen; port 0 picks a free one."
            raise SetupError(
                f"Cannot listen on {address}: {error.strerror or error}. {advice}"
            ) from None
        self._watchdog = Watchdog()
        self._closed = False

    def start(self, route: Router) -> None:
        threading.Thread(target=self._accept, args=[route], name="listener", daemon=True).start()

    def close(self) -> None:
        self._closed = True
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()
        if isinstance(self.address, UnixAddress):
            with contextlib.suppress(FileNotFoundError):
                os.unlink(self.address.path)
        for connection in self._watchdog.connections.copy():
            connection.shut_down()

    def _accept(self, route: Router) -> None:
        while not self._closed:
            try:
                sock, _ = self._socket.accept()
                if sock.family == socket.AF_UNIX:
                    sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _UNIX_BUFFER_BYTES)
                else:
                    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                connection = Connection(sock, route, self._watchdog)
                self._watchdog.connections.add(connection)
                connection.start_reader()
            except (OSError, RuntimeError) as error:  # Out of descriptors or threads, for now.
                if not self._closed:
                    logging.log_every_n_seconds(logging.WARNING, "Cannot accept: %s", 10, error)
                    time.sleep(_ACCEPT_RETRY_SECONDS)


def _bind(address: Address) -> tuple[socket.socket, Address]:
    if isinstance(address, TcpAddress):
        host = "127.0.0.1" if address.host == "localhost" else address.host
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        sock = socket.create_server((host, address.port), family=family, backlog=socket.SOMAXCONN)
        return sock, TcpAddress(host, sock.getsockname()[1])
    path = os.path.abspath(address.path)
    _remove_if_stale(path)
    sock = socket.socket(socket.AF_UNIX)
    try:
        sock.bind(path)
        os.chmod(path, 0o600)  # Nobody can connect before `listen`.
        sock.listen(socket.SOMAXCONN)
    except OSError:
        sock.close()
        raise
    return sock, UnixAddress(path)


def _remove_if_stale(path: str) -> None:
    """Removes the socket of a server that was killed, and nothing else."""
    with contextlib.suppress(FileNotFoundError), socket.socket(socket.AF_UNIX) as probe:
        if stat.S_ISSOCK(os.lstat(path).st_mode) and probe.connect_ex(path) == errno.ECONNREFUSED:
            os.unlink(path)
