"""Finds this process's sockets to a server, to shut them down or to drop them after a fork.

jaxlib does not say which sockets are its own, so they are recognised by their peer's address.
"""

import contextlib
import os
import socket
import stat
from collections.abc import Iterator
from typing import Any

from pathways_plugin.common.address import Endpoint
from pathways_plugin.rpc import sockets

_CONNECT_SECONDS = 10.0


class Connections:
    def __init__(self, server: Endpoint) -> None:
        self._peers = []
        for address in {server.address, server.for_jaxlib}:
            with sockets.connect(address, _CONNECT_SECONDS) as probe:
                self._peers.append(_peer(probe))

    def disown(self) -> None:
        """Drops a forked child's copies of the sockets. With them, a data loader could keep a dead
        parent's session alive, or garble its parent's requests by using JAX."""
        with open(os.devnull) as nothing:
            for descriptor, _ in self._find():
                # Replaced and not closed: jaxlib still holds the number, which could be reused.
                os.dup2(nothing.fileno(), descriptor, inheritable=False)

    def cut(self) -> None:
        """Makes everything that waits for the server fail."""
        for _, duplicate in self._find():
            with contextlib.suppress(OSError):
                duplicate.shutdown(socket.SHUT_RDWR)

    def _find(self) -> Iterator[tuple[int, socket.socket]]:
        for descriptor in map(int, os.listdir("/dev/fd")):
            with contextlib.suppress(OSError):
                if stat.S_ISSOCK(os.fstat(descriptor).st_mode):
                    with _duplicate(descriptor) as duplicate:
                        if _peer(duplicate) in self._peers:
                            yield descriptor, duplicate


def _duplicate(descriptor: int) -> socket.socket:
    # With a default timeout, Python would make the duplicate non-blocking, and so jaxlib's too.
    default = socket.getdefaulttimeout()
    socket.setdefaulttimeout(None)
    try:
        return socket.socket(fileno=os.dup(descriptor))
    finally:
        socket.setdefaulttimeout(default)


def _peer(sock: socket.socket) -> Any:
    name = sock.getpeername()
    return sockets.host_and_port(name) if isinstance(name, tuple) else name
