"""Copies straight out of another process on this machine: one copy, where a socket takes six.

Each side only ever reads the other's memory, so a mistake cannot damage it. Linux allows this
between one user's processes, unless Yama or a container forbids it; then the socket is used.
"""

import contextlib
import ctypes
import os
import secrets
import socket
import sys

import numpy as np

from pathways_plugin.rpc import sockets

_PR_SET_PTRACER = 0x59616D61
_libc = ctypes.CDLL(None, use_errno=True)
_Span = ctypes.c_size_t * 2

_SAMPLE = bytearray(16)


def _draw_sample() -> None:
    _SAMPLE[:] = secrets.token_bytes(len(_SAMPLE))


_draw_sample()
os.register_at_fork(after_in_child=_draw_sample)  # A challenge has to tell forks apart.


def address_of(data: bytes | memoryview) -> int:
    return int(np.frombuffer(data, np.uint8).ctypes.data)


def locate(data: bytes | memoryview) -> tuple[int, int]:
    return os.getpid(), address_of(data)


def challenge() -> str:
    """Says where this process keeps some random bytes, so that a peer can try to read them."""
    return f"{os.getpid()}:{address_of(memoryview(_SAMPLE))}:{_SAMPLE.hex()}"


def readable_peer(sock: object, their_challenge: str) -> int | None:
    """The id of the process at the other end of a socket, if we can read its memory.

    The id is the kernel's. If the peer could choose it, it could have us read another process.
    """
    with contextlib.suppress(AttributeError, ValueError, OverflowError, OSError):
        claimed = int(their_challenge.partition(":")[0])
        if isinstance(sock, socket.socket) and (pid := sockets.peer_process(sock, claimed)):
            return readable(their_challenge, pid)
    return None


def readable(their_challenge: str, pid: int | None = None) -> int | None:
    """The id of the process that made a challenge, if we can read its memory. Without a `pid`,
    the challenge's own claim is tried, so it has to come from a trusted process."""
    try:
        claimed, address, sample = their_challenge.split(":")
        pid = pid or int(claimed)
        read(pid, int(address), memoryview(found := bytearray(len(_SAMPLE))))
    except (AttributeError, ValueError, OverflowError, OSError, ctypes.ArgumentError):
        return None
    return pid if found.hex() == sample else None


def is_descendant(pid: int, ancestor: int) -> bool:
    with contextlib.suppress(OSError):  # psutil takes longer than copying half a megabyte.
        while pid:
            with open(f"/proc/{pid}/stat", "rb", 0) as stat:
                pid = int(stat.read().rpartition(b")")[2].split()[1])
            if pid == ancestor:
                return True
    return False


def read(pid: int, address: int, into: memoryview) -> None:
    call, one = _libc.process_vm_readv, ctypes.c_ulong(1)
    call.restype = ctypes.c_ssize_t
    while into:
        here, there = _Span(address_of(into), len(into)), _Span(address, len(into))
        count = call(pid, here, one, there, one, ctypes.c_ulong(0))
        if count <= 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        into, address = into[count:], address + count


def try_to_read(pid: int, address: int, into: memoryview) -> bool:
    try:
        read(pid, address, into)
    except OSError:
        return False
    return True


def allow_child(pid: int) -> None:
    """Lets that process and its descendants read this one, which Yama forbids by default."""
    if sys.platform == "linux":
        _libc.prctl(_PR_SET_PTRACER, ctypes.c_ulong(pid), 0, 0, 0)
