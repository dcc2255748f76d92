"""The spill file: a series of frames in host memory, which belongs to the supervisor.

Writing gives an array's memory back as it goes, and reading does the same with the file's. So the
two together take little more than the arrays did.
"""

import ctypes
import mmap
import os
import sys
import tempfile
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from pathways_plugin.cluster import wire_format
from pathways_plugin.common import host_memory

_PIECE_BYTES, _RESERVED_AT_ONCE = 2**22, 2**26
_MEMORY_LEFT = 0.05  # The part of a host's free memory that a spill always leaves.
_CLOSE_ON_EXEC = 1
_libc = ctypes.CDLL(None, use_errno=True)


def new() -> int:
    """It has no name, so it goes with the worker however that ends."""
    if sys.platform != "linux":
        with tempfile.TemporaryFile() as file:
            return os.dup(file.fileno())
    # Some builds of Python, such as conda-forge's, have no `os.memfd_create`.
    if (descriptor := _libc.memfd_create(b"pathways-spill", _CLOSE_ON_EXEC)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return int(descriptor)


class MemoryFile:
    """A `new` file that is closed with the last reference to it, whichever thread has that."""

    def __init__(self) -> None:
        self.descriptor = new()
        weakref.finalize(self, os.close, self.descriptor)


class Writer:
    def __init__(self, descriptor: int) -> None:
        os.ftruncate(descriptor, 0)
        self._descriptor, self._offset = descriptor, 0

    def reserve(self, size: int) -> bool:
        """Takes that much host memory now, unless it runs short. It looks again after each piece,
        and so sees what other processes' spills are taking meanwhile."""
        least = host_memory.available() * _MEMORY_LEFT
        for start in range(0, size, _RESERVED_AT_ONCE):
            if size - start > host_memory.available() - least:
                os.ftruncate(self._descriptor, 0)
                return False
            os.posix_fallocate(self._descriptor, start, min(_RESERVED_AT_ONCE, size - start))
        return True

    def finish(self) -> None:
        os.ftruncate(self._descriptor, self._offset)

    def write(self, record: object, expendable: int = 0) -> None:
        """The record's buffer at the address `expendable` is destroyed."""
        for part in wire_format.frame(record):
            view = memoryview(part)
            address = np.frombuffer(view, np.uint8).ctypes.data if expendable else None
            for start in range(0, len(view), _PIECE_BYTES):
                piece = view[start : start + _PIECE_BYTES]
                while piece:
                    written = os.pwrite(self._descriptor, piece, self._offset)
                    self._offset, piece = self._offset + written, piece[written:]
                if address == expendable:
                    _discard(expendable + start, min(_PIECE_BYTES, len(view) - start))


def consume(descriptor: int, deliver: Callable[[Any], None]) -> None:
    frames, offset = wire_format.FrameReader(deliver), 0
    while data := os.pread(descriptor, _PIECE_BYTES, offset):
        frames.feed(data)
        if sys.platform == "linux":
            with mmap.mmap(descriptor, len(data), offset=offset) as piece:
                piece.madvise(mmap.MADV_REMOVE)
        offset += len(data)
    os.ftruncate(descriptor, 0)


def _discard(address: int, size: int) -> None:
    """Frees the pages that lie wholly in that range."""
    start, stop = (
        address + -address % mmap.PAGESIZE,
        address + size - (address + size) % mmap.PAGESIZE,
    )
    if start < stop:
        _libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(stop - start), mmap.MADV_DONTNEED)
