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
import stat
from collections.abc import Callable, Iterator
from typing import IO, Any, NamedTuple

from blake3 import blake3

from pathways_plugin.files import drafts, trees
from pathways_plugin.rpc.exchange import PIECE_BYTES, Exchange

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
    """Where a folder goes does not depend on what exists, or a second try would nest it. Links are
    followed only to a folder that was typed."""
    if os.path.basename(typed) in ("", ".", "..") or (not is_folder and os.path.isdir(typed)):
        return os.path.join(os.path.realpath(typed), trees.checked_name(os.path.basename(name)))
    folder, name = os.path.split(typed)
    return os.path.realpath(typed) if is_folder else os.path.join(os.path.realpath(folder), name)


def send(
    exchange: Exchange, source: str, check: Check = str, progress: Progress | None = None
) -> list[str]:
    """This and `receive` give the names of the files that changed or went as they were copied."""
    entries, progress = list(_entries(source, "", check)), progress or Progress()
    _send_list(exchange, entries)
    files = [entry for entry in entries if stat.S_ISREG(entry.mode)]
    progress.begin(len(files), sum(entry.size for entry in files))
    for entry, has in zip(files, _receive_list(exchange), strict=True):
        if has is None:
            progress.advance(entry.size, was_there=True)
            continue
        try:
            with open(_below(source, entry.name), "rb") as file:
                _send_file(exchange, file, has, progress)
        except FileNotFoundError:
            exchange.send(start=None)
    return list(exchange.receive()[0]["changed"])


def receive(
    exchange: Exchange, destination: str, check: Check = str, progress: Progress | None = None
) -> list[str]:
    entries, progress = [Entry(*row) for row in _receive_list(exchange)], progress or Progress()

    def place(entry: Entry) -> str:
        path = trees.place(destination, entry.name) if entry.name else destination
        check(os.path.dirname(path) if os.path.islink(path) else path)
        return path

    os.makedirs(os.path.dirname(place(Entry("", 0))), exist_ok=True)
    if any(entry.name for entry in entries) and os.path.islink(destination):
        trees.make_folder(destination)  # Which raises.
    for entry in entries:
        if stat.S_ISDIR(entry.mode):
            trees.make_folder(place(entry), entry.mode & 0o755 | 0o700)
    files, changed = [entry for entry in entries if stat.S_ISREG(entry.mode)], []
    progress.begin(len(files), sum(entry.size for entry in files))
    found = [_what_is_there(place(entry), entry) for entry in files]
    _send_list(exchange, [has and has[1:] for has in found])
    for entry, has in zip(files, found, strict=True):
        if not has:
            progress.advance(entry.size, was_there=True)
        elif not _receive_file(exchange, place(entry), entry, has[0], progress):
            changed.append(entry.name or os.path.basename(destination))
    for entry in entries:
        if stat.S_ISLNK(entry.mode) and entry.name:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(place(entry))
            os.symlink(entry.link, place(entry))
    exchange.send(changed=changed)
    return changed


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
            if not drafts.NAME.fullmatch(child) and os.path.lexists(os.path.join(path, child)):
                yield from _entries(source, os.path.join(name, child), check)
    elif stat.S_ISREG(status.st_mode):
        yield Entry(name, status.st_mode, status.st_size, status.st_mtime_ns)
    elif not name:
        raise OSError(errno.EINVAL, "It is neither a file nor a folder", path)


def _what_is_there(path: str, entry: Entry) -> tuple[str, int, str] | None:
    """The file that has some of it, with that much's size and digest. None if it is all there."""
    basis = drafts.usual_for(path)
    with contextlib.suppress(FileNotFoundError):
        if stat.S_ISDIR((status := os.lstat(path)).st_mode):
            raise IsADirectoryError(errno.EISDIR, "A folder is in the way of a file", path)
        if stat.S_ISREG(status.st_mode) and status.st_size == entry.size:
            if status.st_mtime_ns == entry.mtime_ns:
                return None
            basis = basis if os.path.exists(basis) else path
    with (
        contextlib.suppress(FileNotFoundError),
        open(basis, "rb", opener=drafts.without_links) as file,
    ):
        size = min(os.fstat(file.fileno()).st_size, entry.size)
        return basis, size, _hash(file, size).hexdigest()
    return basis, 0, ""


def _send_file(exchange: Exchange, file: IO[bytes], has: list[Any], progress: Progress) -> None:
    before, hasher = os.fstat(file.fileno()), _hash(file, has[0])
    if hasher.hexdigest() != has[1]:
        file.seek(0)
        hasher.reset()
    exchange.send(start=file.tell(), size=before.st_size, mtime_ns=before.st_mtime_ns)
    progress.advance(file.tell(), was_there=True)
    for piece in _pieces(file, before.st_size):
        exchange.send(piece)
        hasher.update(piece)
        progress.advance(len(piece), was_there=False)
    exchange.send()
    is_steady = os.fstat(file.fileno()).st_mtime_ns == before.st_mtime_ns
    exchange.send(digest=hasher.hexdigest(), size=file.tell(), is_steady=is_steady)


def _receive_file(
    exchange: Exchange, path: str, entry: Entry, basis: str, progress: Progress
) -> bool:
    """Gives whether the copy is of a file that stayed as it was."""
    if (start := (first := exchange.receive()[0])["start"]) is None:
        return False
    progress.advance(start, was_there=True)
    if basis == path and start == first["size"] == entry.size:
        exchange.receive()
        os.utime(path, ns=(first["mtime_ns"],) * 2, follow_symlinks=False)
        return bool(exchange.receive()[0]["is_steady"])
    with drafts.claim(path) as draft:
        if draft.name != basis or os.fstat(draft.fileno()).st_size < start:
            draft.truncate(0)
            kept = basis if basis != draft.name and os.path.exists(basis) else path
            with open(kept if start else os.devnull, "rb", opener=drafts.without_links) as file:
                draft.writelines(_pieces(file, start))
        draft.truncate(start)
        draft.seek(0)
        hasher = _hash(draft, start)  # Again, as another copy may have written there since.
        for piece in exchange.receive_pieces():
            draft.write(piece)
            hasher.update(piece)
            progress.advance(len(piece), was_there=False)
        draft.flush()
        last, size = exchange.receive()[0], os.fstat(draft.fileno()).st_size
        if (hasher.hexdigest(), size) != (last["digest"], last["size"]):
            return False
        os.chmod(draft.fileno(), entry.mode & 0o755 | 0o600)
        os.utime(draft.fileno(), ns=(first["mtime_ns"],) * 2)
        drafts.publish(draft, path)
    return bool(last["is_steady"])


def _below(top: str, name: str) -> str:
    return os.path.join(top, name) if name else top


def _pieces(file: IO[bytes], end: int) -> Iterator[bytes]:
    return iter(lambda: file.read(max(min(PIECE_BYTES, end - file.tell()), 0)), b"")


def _hash(file: IO[bytes], size: int) -> blake3:
    hasher = blake3()
    for piece in _pieces(file, size):
        hasher.update(piece)
    return hasher


def _send_list(exchange: Exchange, rows: list[Any]) -> None:
    for at in range(0, len(rows), _ENTRIES_IN_A_MESSAGE):
        exchange.send(rows=rows[at : at + _ENTRIES_IN_A_MESSAGE])
    exchange.send(rows=[])


def _receive_list(exchange: Exchange) -> list[Any]:
    return [row for rows in iter(lambda: exchange.receive()[0]["rows"], []) for row in rows]
