"""A run's output on disk: numbered files of records, each a descriptor, a length and the bytes."""

import contextlib
import os
import pathlib
import struct
from collections.abc import Callable, Iterator
from typing import IO

STDOUT, STDERR = 1, 2

_HEADER = struct.Struct(">BI")
_FILE_BYTES, _MAX_FILES = 2**24, 16  # Past that, the oldest file but the first is dropped.
_READ_BYTES = 2**20
_GAP = b"\npathways: a part of this log was dropped, as it was too long or the disk was full.\n"


class Writer:
    def __init__(self, folder: pathlib.Path) -> None:
        self._folder, self._number = folder, -1
        self._file: IO[bytes] | None = None

    def write(self, descriptor: int, data: bytes) -> None:
        """A full disk costs a part of the log, and not the run."""
        record = _HEADER.pack(descriptor, len(data)) + data
        with contextlib.suppress(OSError):
            if not self._file or self._file.tell() >= _FILE_BYTES:
                self._begin_file()
            if self._file and self._file.write(record) == len(record):
                return
        if self._file and self._file.tell():  # It may end in half a record.
            self._file.close()
            self._file, self._number = None, self._number + 1

    def _begin_file(self) -> None:
        if self._file:
            self._file.close()
        self._file = None
        for number in _numbers(self._folder)[1 : 2 - _MAX_FILES]:
            os.unlink(self._folder / f"log.{number}")
        self._file = open(self._folder / f"log.{self._number + 1}", "wb", buffering=0)  # noqa: SIM115
        self._number += 1


def read(folder: pathlib.Path, is_all: Callable[[], bool]) -> Iterator[tuple[int, bytes] | None]:
    """Gives None whenever it has caught up, until `is_all` says that no more is coming."""
    number, held = -1, b""
    with contextlib.ExitStack() as stack:
        file = stack.enter_context(open(os.devnull, "rb"))
        while True:
            # These two come first, so that nothing that was written before them is missed.
            is_last, later = is_all(), [n for n in _numbers(folder) if n > number]
            while more := file.read(_READ_BYTES):
                records, held = _split(held + more)
                yield from records
            if later:
                with contextlib.suppress(FileNotFoundError):  # It has just been dropped.
                    following = open(folder / f"log.{later[0]}", "rb")  # noqa: SIM115
                    stack.close()
                    file, held = stack.enter_context(following), b""
                    if later[0] != number + 1:
                        yield STDERR, _GAP
                    number = later[0]
            elif is_last:
                return
            else:
                yield None


def size(folder: pathlib.Path) -> int:
    return sum(file.stat().st_size for file in folder.glob("log.*"))


def _numbers(folder: pathlib.Path) -> list[int]:
    return sorted(int(name[4:]) for name in os.listdir(folder) if name.startswith("log."))


def _split(data: bytes) -> tuple[list[tuple[int, bytes]], bytes]:
    """The whole records, with neighbours for one descriptor joined, and the rest."""
    records: list[tuple[int, list[bytes]]] = []
    at = 0
    while at + _HEADER.size <= len(data):
        descriptor, length = _HEADER.unpack_from(data, at)
        if (end := at + _HEADER.size + length) > len(data):
            break
        if not records or records[-1][0] != descriptor:
            records.append((descriptor, []))
        records[-1][1].append(data[end - length : end])
        at = end
    return [(descriptor, b"".join(parts)) for descriptor, parts in records], data[at:]
