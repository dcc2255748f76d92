"""Makes TCP notice a peer that has vanished."""

import socket

_PROBES = 18


def enable(sock: socket.socket, seconds: float) -> None:
    """The peer's kernel answers these, so one that is merely paused is kept."""
    interval = max(int(seconds / _PROBES), 1)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in (
        ("TCP_KEEPIDLE", interval),
        ("TCP_KEEPALIVE", interval),  # macOS's name for the one above.
        ("TCP_KEEPINTVL", interval),
        ("TCP_KEEPCNT", _PROBES),
        ("TCP_USER_TIMEOUT", int(seconds * 1000)),  # For when data is waiting to be acknowledged.
    ):
        if hasattr(socket, name):
            sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
