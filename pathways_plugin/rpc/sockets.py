"""Opening sockets, noticing a peer that has vanished, and finding out which process a peer is."""

import _socket
import contextlib
import select
import socket
import struct
import sys
from typing import Any

from pathways_plugin.common import threads
from pathways_plugin.common.address import Address, Endpoint, TcpAddress, UnixAddress
from pathways_plugin.common.errors import Code, StatusError

SMALL_WRITE_BYTES = 2**12
_KEEPALIVE_PROBES = 18
_CREDENTIALS = struct.Struct("iII")  # Linux's `struct ucred`: the process, user and group.


def connect(server: Address, timeout: float) -> socket.socket:
    if not isinstance(server, UnixAddress):
        sock = socket.create_connection((server.host, server.port), timeout)
        set_option(sock, socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return sock
    sock = socket.socket(socket.AF_UNIX)
    try:
        sock.settimeout(timeout)
        sock.connect(server.path)
    except OSError:
        sock.close()
        raise
    return sock


def reach(server: Endpoint, timeout: float) -> socket.socket:
    """Connects for a call, so a failure is that call's status."""
    try:
        sock = connect(server.address, timeout)
    except (OSError, UnicodeError) as error:
        message = f"cannot reach the server at {server}: {error}"
        raise StatusError(Code.UNAVAILABLE, message) from None
    if type(sock).__module__ == "socket" or threads.are_green():
        return sock
    # A gevent socket works only on the thread that made it, and several threads use a call.
    return _socket.socket(fileno=sock.detach())  # type: ignore[return-value]


def set_option(sock: socket.socket, level: int, name: int, value: int) -> None:
    """macOS refuses any option once the peer has closed. The next read or write reports that."""
    with contextlib.suppress(OSError):
        sock.setsockopt(level, name, value)


def set_send_buffer(sock: socket.socket, size: int) -> None:
    set_option(sock, socket.SOL_SOCKET, socket.SO_SNDBUF, size)


def enable_keepalive(sock: socket.socket, seconds: float) -> None:
    """Fails the socket after that long without a sign of the peer's machine. Its kernel answers
    the probes, so a process that is merely paused is kept."""
    interval = max(int(seconds / _KEEPALIVE_PROBES), 1)
    set_option(sock, socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in (
        ("TCP_KEEPIDLE", interval),
        ("TCP_KEEPALIVE", interval),  # macOS's name for the one above.
        ("TCP_KEEPINTVL", interval),
        ("TCP_KEEPCNT", _KEEPALIVE_PROBES),
        ("TCP_USER_TIMEOUT", int(seconds * 1000)),  # Keepalive stops while data is unanswered.
    ):
        if hasattr(socket, name):
            set_option(sock, socket.IPPROTO_TCP, getattr(socket, name), value)


def host_and_port(name: tuple[Any, ...]) -> tuple[str, int]:
    """The address of one end of a TCP socket. An IPv6 socket may carry IPv4, as gRPC's do."""
    return name[0].removeprefix("::ffff:"), name[1]


def describe_peer(name: tuple[Any, ...] | str | bytes) -> str:
    """A peer's address for the log, from what `accept` or `getpeername` gave."""
    return str(TcpAddress(*host_and_port(name))) if isinstance(name, tuple) else "a Unix socket"


def peer_process(sock: socket.socket, hint: int) -> int | None:
    """The id of the process at the other end, on the kernel's word and never the peer's.

    A Unix socket has credentials. TCP has none, so there the kernel is asked whether the process
    `hint` holds the other end. Searching every process instead would take long on a busy machine.
    """
    if sys.platform != "linux":
        return None
    if sock.family == socket.AF_UNIX:
        credentials = sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
        return _CREDENTIALS.unpack(credentials)[0] or None  # 0 is one in another namespace.
    import psutil

    try:
        held = psutil.Process(hint).net_connections("tcp")
    except (psutil.Error, ValueError):
        return None
    wanted = host_and_port(sock.getpeername()), host_and_port(sock.getsockname())
    is_peer = any(
        c.raddr and (host_and_port(c.laddr), host_and_port(c.raddr)) == wanted for c in held
    )
    return hint if is_peer else None


def has_room(sock: Any) -> bool:
    """Whether SMALL_WRITE_BYTES can be written without waiting. Only the one writer may ask."""
    with contextlib.suppress(OSError, ValueError):  # It is closed.
        (writable := select.poll()).register(sock, select.POLLOUT)
        return bool(writable.poll(0))
    return False


def listen_anywhere(host: str) -> socket.socket:
    """Listens on a free port."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    return socket.create_server((host, 0), family=family, backlog=socket.SOMAXCONN)
