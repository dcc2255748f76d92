"""Keeps a forked child, such as a data loader, off its parent's connections.

Otherwise a child that outlived a killed parent would keep the session and its memory alive, and one
that used JAX would write into the middle of the parent's requests.
"""

import contextlib
import functools
import os
import socket
import stat
from typing import Any

from pathways_plugin.address import Address
from pathways_plugin.client import rpc

_CONNECT_SECONDS = 10.0


def disconnect_children(server: Address) -> None:
    with rpc.open_socket(server, _CONNECT_SECONDS) as probe:
        os.register_at_fork(after_in_child=functools.partial(_drop_sockets, _peer(probe)))


def _drop_sockets(peer: Any) -> None:
    """jaxlib does not say which are its own, so they are found by their peer."""
    with open(os.devnull) as nothing:
        for descriptor in map(int, os.listdir("/dev/fd")):
            with contextlib.suppress(OSError):
                if stat.S_ISSOCK(os.fstat(descriptor).st_mode) and _peer_of(descriptor) == peer:
                    # Not closed, or the number could be reused under its owner.
                    os.dup2(nothing.fileno(), descriptor, inheritable=False)


def _peer_of(descriptor: int) -> Any:
    # With a default timeout set, this would make the socket non-blocking in the parent too.
    default = socket.getdefaulttimeout()
    socket.setdefaulttimeout(None)
    try:
        with socket.socket(fileno=os.dup(descriptor)) as duplicate:
            return _peer(duplicate)
    finally:
        socket.setdefaulttimeout(default)


def _peer(sock: socket.socket) -> Any:
    name = sock.getpeername()
    # gRPC reaches IPv4 addresses from IPv6 sockets.
    return (name[0].removeprefix("::ffff:"), name[1]) if isinstance(name, tuple) else name
