"""Copies straight out of another process on this machine: one copy, where a socket takes six.

Each side only ever reads the other's memory, so a mistake cannot damage it. Linux allows this
between one user's processes, unless Yama or a container forbids it; then the socket is used.
"""

import ctypes
import os
import secrets
import sys

import numpy as np

_PR_SET_PTRACER = 0x59616D61
_libc = ctypes.CDLL(None, use_errno=True)
_Span = ctypes.c_size_t * 2

_TOKEN = secrets.token_hex(16).encode()


def address_of(data: bytes | memoryview) -> int:
    return int(np.frombuffer(data, np.uint8).ctypes.data)


def beacon() -> str:
    """Says where this process keeps a random token, so that a peer can try to read it."""
    return f"{os.getpid()}:{address_of(_TOKEN)}:{_TOKEN.decode()}"


def find(text: str) -> int | None:
    """The process of that beacon, if we can read its memory."""
    try:
        pid, address, token = text.split(":")
        found = bytearray(len(_TOKEN))
        read(int(pid), int(address), memoryview(found))
    except (AttributeError, ValueError, OSError, ctypes.ArgumentError):
        return None
    return int(pid) if found == token.encode() else None


def read(pid: int, address: int, into: memoryview) -> None:
    call, one = _libc.process_vm_readv, ctypes.c_ulong(1)
    call.restype = ctypes.c_ssize_t
    while into:
        here, there = _Span(address_of(into), len(into)), _Span(address, len(into))
        count = call(pid, here, one, there, one, ctypes.c_ulong(0))
        if count <= 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        into, address = into[count:], address + count


def allow_child(pid: int) -> None:
    """Yama lets a parent read its child, and the child its parent only when asked to."""
    if sys.platform == "linux":
        _libc.prctl(_PR_SET_PTRACER, ctypes.c_ulong(pid), 0, 0, 0)
