"""`epath.Path("pathways://...")`, which is how Orbax reaches the server's disk."""

import errno
import fnmatch
import io
import os
from collections.abc import Callable, Iterator
from typing import Any, Self

from etils import epath
from etils.epath import stat_utils

from pathways_plugin.common.user_folders import SCHEME
from pathways_plugin.files import client, path_classes
from pathways_plugin.rpc.exchange import Fields, in_pieces

# pathlib would join the scheme's slashes, so inside it each kind of path has a root of its own.
_ROOTS = {f"{SCHEME}/": "/pathways:root/", SCHEME: "/pathways:user/"}
_FIRST_READ_BYTES, _MAX_READ_BYTES, _WRITE_BUFFER_BYTES = 2**15, 2**24, 2**22


def _inside_pathlib(text: str) -> str:
    prefix = next((prefix for prefix in _ROOTS if text.startswith(prefix)), None)
    return _ROOTS[prefix] + text.removeprefix(prefix) if prefix else text


class ServerPath(path_classes.rewriting(epath.Path, _inside_pathlib)):  # type: ignore[misc]
    """Each operation takes one round trip."""

    def __str__(self) -> str:
        if not self.is_absolute():  # As from `relative_to`.
            return "/".join(self.parts) or "."
        text = "/" + "/".join(self.parts[1:])
        for prefix, root in _ROOTS.items():
            if f"{text}/".startswith(root):
                return prefix + text[len(root) :]
        return text

    def __repr__(self) -> str:
        return f"ServerPath({str(self)!r})"

    def __reduce__(self) -> tuple[object, ...]:
        return epath.Path, (str(self),)  # In a colocated function it becomes a local path.

    def as_uri(self) -> str:
        return str(self)

    def relative_to(self, other: Any) -> Any:
        return super().relative_to(ServerPath(other))

    def resolve(self, strict: bool = False) -> Self:
        return self

    def expanduser(self) -> Self:
        return self

    def stat(self) -> Any:
        return stat_utils.StatResult(**self._ask("stat"))

    def exists(self) -> bool:
        return self._stat_if_there() is not None

    def is_dir(self) -> bool:
        return bool((found := self._stat_if_there()) and found.is_directory)

    def is_file(self) -> bool:
        return bool((found := self._stat_if_there()) and not found.is_directory)

    def iterdir(self) -> Iterator[Self]:
        return (self / name for name in self._ask("list")["is_folder"])

    def glob(self, pattern: str) -> Iterator[Self]:
        first, _, rest = pattern.partition("/")
        if first == "**":
            found = (path for top, _, _ in self.walk() for path in top.glob(rest or "*"))
            return iter(list(found))
        try:
            is_folder = self._ask("list")["is_folder"]
        except (FileNotFoundError, NotADirectoryError):
            return iter(())
        shown = (name for name in is_folder if first.startswith(".") or not name.startswith("."))
        names = [name for name in shown if fnmatch.fnmatchcase(name, first)]
        if not rest:
            return (self / name for name in names)
        return iter([p for name in names if is_folder[name] for p in (self / name).glob(rest)])

    def walk(
        self, *, top_down: bool = True, on_error: Callable[[OSError], object] | None = None
    ) -> Iterator[tuple[Self, list[str], list[str]]]:
        try:
            is_folder = (listing := self._ask("list"))["is_folder"]
        except OSError as error:
            if on_error:
                on_error(error)
            return
        folders = [name for name in is_folder if is_folder[name] and name not in listing["links"]]
        own = [(self, folders, sorted(is_folder.keys() - folders))]
        yield from own * top_down
        for name in folders:
            yield from (self / name).walk(top_down=top_down, on_error=on_error)
        yield from own * (not top_down)

    def mkdir(self, mode: int | None = None, parents: bool = False, exist_ok: bool = False) -> None:
        self._ask("make_folder", parents=parents, exist_ok=exist_ok, mode=mode)

    def rmdir(self) -> None:
        self._remove(missing_ok=False, with_contents=False)

    def rmtree(self, missing_ok: bool = False) -> None:
        self._remove(missing_ok, with_contents=True)

    def unlink(self, missing_ok: bool = False) -> None:
        self._remove(missing_ok, with_contents=False)

    def rename(self, target: Any) -> Any:
        return self._ask_with("rename", target, overwrite=False)

    def replace(self, target: Any) -> Any:
        return self._ask_with("rename", target, overwrite=True)

    def copy(self, dst: Any, overwrite: bool = False) -> Any:
        return self._ask_with("copy", dst, overwrite)

    def open(
        self, mode: str = "r", encoding: str | None = None, errors: str | None = None
    ) -> io.IOBase:
        if (kind := mode.replace("b", "").replace("t", "")) not in ("r", "w", "a"):
            raise ValueError(f"{self} cannot be opened with the mode {mode!r}, only r, w or a.")
        file: Any
        if kind == "r":
            file = io.BufferedReader(_Reader(str(self)), _FIRST_READ_BYTES)
        else:
            file = io.BufferedWriter(_Writer(str(self), kind == "a"), _WRITE_BUFFER_BYTES)
        return file if "b" in mode else io.TextIOWrapper(file, encoding or "utf-8", errors)

    def _ask(self, operation: str, **arguments: object) -> Fields:
        with client.for_program(operation, str(self), **arguments) as call:
            return call.receive()[0]

    def _ask_with(self, operation: str, target: Any, overwrite: bool) -> Any:
        if not (to := os.fspath(target)).startswith(SCHEME):
            problem = f"{self} is on the server, and this path is not. Use `pathways cp`"
            raise OSError(errno.EXDEV, problem, to)
        self._ask(operation, to=to, overwrite=overwrite)
        return ServerPath(to)

    def _stat_if_there(self) -> Any:
        try:
            return self.stat()
        except (FileNotFoundError, NotADirectoryError):
            return None

    def _remove(self, missing_ok: bool, with_contents: bool) -> None:
        try:
            self._ask("remove", with_contents=with_contents)
        except FileNotFoundError:
            if not missing_ok:
                raise


class _Reader(io.RawIOBase):
    """Fetches the file's start as it opens, which for Orbax's small files is all of it."""

    def __init__(self, path: str) -> None:
        self._path, self._position = path, 0
        self._start = self._fetch(_FIRST_READ_BYTES)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        data = self._next(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def readall(self) -> bytes:
        return b"".join(iter(lambda: self._next(_MAX_READ_BYTES), b""))

    def _next(self, size: int) -> bytes:
        data = self._start[self._position : self._position + size]
        if not data and self._position < self._size:
            data = self._fetch(min(size, _MAX_READ_BYTES))
        self._position += len(data)
        return data

    def _fetch(self, size: int) -> bytes:
        with client.for_program("read", self._path, start=self._position, size=size) as call:
            fields, data = call.receive()
        self._size: int = fields["file_size"]
        return data


class _Writer(io.RawIOBase):
    """Opens the file only with its first bytes, which saves a round trip."""

    def __init__(self, path: str, append: bool) -> None:
        self._path, self._append, self._has_written = path, append, False

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        append, self._has_written = self._append or self._has_written, True
        with client.for_program("write", self._path, append=append) as call:
            call.send_pieces(in_pieces(bytes(data)))
            call.receive()
        return len(data)

    def close(self) -> None:
        with_nothing = not (self.closed or self._has_written)
        super().close()
        if with_nothing:
            self.write(b"")


def register() -> None:
    epath.register_path_cls(SCHEME)(ServerPath)
