"""Copies a file or a folder through a call. The same two functions serve both directions.

1. The sender lists what it has.
2. The receiver skips files of the same size and time. For each other, it says how much it has
   already, with a digest: all of a file of the same size, or the start of an interrupted copy.
3. The sender goes on from there if its own bytes have that digest, and otherwise from the start.

A file gets its name only once it is whole.
"""

import contextlib
import errno
import os
import re
import stat
from collections.abc import Callable, Iterator
from typing import IO, Any, NamedTuple

from blake3 import blake3

from pathways_plugin.files import trees
from pathways_plugin.rpc.exchange import PIECE_BYTES, Exchange

_UNFINISHED = re.compile(r"\.pathways-[0-9a-f]{16}\.part")
_ENTRIES_IN_A_MESSAGE = 4096

Check = Callable[[str], object]  # Raises for a path that may not be used.


class Entry(NamedTuple):
    name: str  # Below the source, or empty for the source itself.
    mode: int
    size: int = 0
    mtime_ns: int = 0
    link: str = ""


class Progress:
    """Counts nothing. `pathways cp` has one that does."""

    def begin(self, files: int, size: int) -> None:
        pass

    def advance(self, size: int, was_there: bool) -> None:
        pass


def describe_source(path: str) -> dict[str, Any]:
    """The arguments of `destination_for`."""
    is_folder = stat.S_ISDIR(os.stat(path).st_mode)
    return {"name": os.path.basename(os.path.abspath(path)), "is_folder": is_folder}


def destination_for(typed: str, name: str, is_folder: bool) -> str:
    """Where a folder goes does not depend on what exists, or a second try would nest it."""
    is_inside = os.path.basename(typed) in ("", ".", "..")
    if is_inside or (not is_folder and os.path.isdir(typed)):
        return os.path.join(typed, trees.checked_name(os.path.basename(name)))
    return typed


def send(
    exchange: Exchange, source: str, check: Check = str, progress: Progress | None = None
) -> None:
    entries, progress = list(_entries(source, "", check)), progress or Progress()
    _send_list(exchange, entries)
    files = [entry for entry in entries if stat.S_ISREG(entry.mode)]
    progress.begin(len(files), sum(entry.size for entry in files))
    for entry, has in zip(files, _receive_list(exchange), strict=True):
        if has is None:
            progress.advance(entry.size, was_there=True)
            continue
        with open(path := _below(source, entry.name), "rb") as file:
            start = has[0] if _digest(file, has[0]) == has[1] else 0
            exchange.send(start=file.seek(start))
            progress.advance(start, was_there=True)
            while piece := file.read(PIECE_BYTES):
                exchange.send(piece)
                progress.advance(len(piece), was_there=False)
            now = os.fstat(file.fileno())
        if (now.st_size, now.st_mtime_ns) != (entry.size, entry.mtime_ns):
            raise OSError(errno.EAGAIN, "It changed while it was copied. Copy it again", path)
        exchange.send()
    exchange.receive()


def receive(
    exchange: Exchange, destination: str, check: Check = str, progress: Progress | None = None
) -> None:
    entries, progress = [Entry(*row) for row in _receive_list(exchange)], progress or Progress()
    os.makedirs(os.path.dirname(destination), exist_ok=True)

    def place(entry: Entry) -> str:
        path = trees.place(destination, entry.name) if entry.name else destination
        check(os.path.dirname(path) if os.path.islink(path) else path)
        return path

    for entry in entries:
        if stat.S_ISDIR(entry.mode):
            trees.make_folder(place(entry))
    files = [entry for entry in entries if stat.S_ISREG(entry.mode)]
    progress.begin(len(files), sum(entry.size for entry in files))
    found = [_what_is_there(place(entry), entry) for entry in files]
    _send_list(exchange, [has and has[1:] for has in found])
    for entry, has in zip(files, found, strict=True):
        if has:
            _receive_file(exchange, place(entry), entry, has[0], progress)
        else:
            progress.advance(entry.size, was_there=True)
    for entry in entries:
        if stat.S_ISLNK(entry.mode) and entry.name:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(place(entry))
            os.symlink(entry.link, place(entry))
    exchange.send()


def _entries(source: str, name: str, check: Check) -> Iterator[Entry]:
    """A link to a file outside the source counts as that file, as in a model hub's cache."""
    status = os.lstat(path := _below(source, name))
    if stat.S_ISLNK(status.st_mode):
        is_inside = os.path.realpath(path).startswith(os.path.join(source, ""))
        if is_inside or not os.path.isfile(path):
            yield Entry(name, status.st_mode, link=trees.portable_link(source, name))
            return
        status = os.stat(path)
    check(path)
    if stat.S_ISDIR(status.st_mode):
        yield Entry(name, status.st_mode)
        for child in sorted(os.listdir(path)):
            if not _UNFINISHED.fullmatch(child):
                yield from _entries(source, os.path.join(name, child), check)
    elif stat.S_ISREG(status.st_mode):
        yield Entry(name, status.st_mode, status.st_size, status.st_mtime_ns)
    elif not name:
        raise OSError(errno.EINVAL, "It is neither a file nor a folder", path)


def _what_is_there(path: str, entry: Entry) -> tuple[str, int, str] | None:
    """The file that has some of it, with that much's size and digest. None if it is all there."""
    basis = _unfinished(path)
    with contextlib.suppress(FileNotFoundError):
        if stat.S_ISDIR((status := os.lstat(path)).st_mode):
            raise IsADirectoryError(errno.EISDIR, "A folder is in the way of a file", path)
        if stat.S_ISREG(status.st_mode) and status.st_size == entry.size:
            if status.st_mtime_ns == entry.mtime_ns:
                return None
            basis = basis if os.path.exists(basis) else path
    with contextlib.suppress(FileNotFoundError), open(basis, "rb", opener=_no_links) as file:
        size = min(os.fstat(file.fileno()).st_size, entry.size)
        return basis, size, _digest(file, size)
    return basis, 0, ""


def _receive_file(
    exchange: Exchange, path: str, entry: Entry, basis: str, progress: Progress
) -> None:
    progress.advance(start := exchange.receive()[0]["start"], was_there=True)
    if basis == path and start:
        draft = path
        exchange.receive()
    else:
        with open(draft := _unfinished(path), "ab", opener=_no_links) as file:
            file.truncate(start)
            for piece in exchange.receive_pieces():
                file.write(piece)
                progress.advance(len(piece), was_there=False)
    os.chmod(draft, entry.mode & 0o755 | 0o600)
    os.utime(draft, ns=(entry.mtime_ns,) * 2)
    os.replace(draft, path)


def _unfinished(path: str) -> str:
    folder, name = os.path.split(path)
    return os.path.join(folder, f".pathways-{blake3(os.fsencode(name)).hexdigest(8)}.part")


def _no_links(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW, 0o600)


def _below(top: str, name: str) -> str:
    return os.path.join(top, name) if name else top


def _digest(file: IO[bytes], size: int) -> str:
    hasher = blake3()
    while piece := file.read(min(PIECE_BYTES, size - file.tell())):
        hasher.update(piece)
    return hasher.hexdigest()


def _send_list(exchange: Exchange, rows: list[Any]) -> None:
    for at in range(0, len(rows), _ENTRIES_IN_A_MESSAGE):
        exchange.send(rows=rows[at : at + _ENTRIES_IN_A_MESSAGE])
    exchange.send(rows=[])


def _receive_list(exchange: Exchange) -> list[Any]:
    return [row for rows in iter(lambda: exchange.receive()[0]["rows"], []) for row in rows]
