"""Compiled programs that all sessions share: in memory, and optionally in a folder."""

import collections
import concurrent.futures
import contextlib
import dataclasses
import hashlib
import os
import pathlib
import tempfile
import threading
from collections.abc import Callable

from absl import logging

from pathways_plugin.common.errors import SetupError
from pathways_plugin.runtime.program import Program

_MEMORY_BYTES, _FOLDER_BYTES = 2**28, 2**33
_SUFFIX = ".pathways-program"
_DIGEST_BYTES = hashlib.sha256().digest_size


@dataclasses.dataclass(frozen=True)
class Recipe:
    """How to get a program: from the compiler, or from its serialised form."""

    key: str
    compile: Callable[[], Program]
    load: Callable[[bytes], Program]
    # A program with callbacks belongs to one client, so only its serialised form can be shared.
    shareable: bool


class ProgramCache:
    def __init__(self, memory_limit: int, folder: "Folder | None" = None) -> None:
        self.hits = self.misses = 0
        self._memory_limit = memory_limit
        self._folder = folder
        self._lock = threading.Lock()
        self._entries: collections.OrderedDict[str, Program | bytes] = collections.OrderedDict()
        self._bytes = 0
        self._building: dict[str, concurrent.futures.Future[Program | bytes | None]] = {}

    def get(self, recipe: Recipe) -> Program:
        """If several threads ask for one program at once, one compiles and the others wait."""
        ours: concurrent.futures.Future[Program | bytes | None] = concurrent.futures.Future()
        with self._lock:
            entry = self._entries.get(recipe.key)
            if entry is None:
                building = self._building.setdefault(recipe.key, ours)
            else:
                self._entries.move_to_end(recipe.key)
        if entry is None and building is ours:
            try:
                program, entry = self._build(recipe)
                return program
            finally:
                self._remember(recipe.key, entry)
                ours.set_result(entry)
        return self._reuse(entry or building.result(), recipe) or self.bypass(recipe.compile)

    def bypass(self, compile_program: Callable[[], Program]) -> Program:
        """Compiles without storing the result, and counts that as a miss."""
        with self._lock:
            self.misses += 1
        return compile_program()

    def _build(self, recipe: Recipe) -> tuple[Program, Program | bytes | None]:
        data = self._folder.read(recipe.key) if self._folder else None
        program = self._reuse(data, recipe)
        if program is None:
            program = self.bypass(recipe.compile)
            data = _serialize(program) if self._folder or not recipe.shareable else None
            if self._folder and data:
                self._folder.write(recipe.key, data)
        return program, program if recipe.shareable else data

    def _reuse(self, entry: Program | bytes | None, recipe: Recipe) -> Program | None:
        if entry is None:
            return None
        try:
            program = recipe.load(entry) if isinstance(entry, bytes) else entry
        except Exception as error:
            logging.warning("Compiling again, as a cached program did not load: %s", error)
            return None
        with self._lock:
            self.hits += 1
        return program

    def _remember(self, key: str, entry: Program | bytes | None) -> None:
        evicted = []  # Freeing an executable can be slow, so it happens after the lock.
        with self._lock:
            del self._building[key]
            if entry is not None and _size(entry) <= self._memory_limit:
                self._entries[key] = entry
                self._bytes += _size(entry)
            while self._bytes > self._memory_limit:
                evicted.append(self._entries.popitem(last=False)[1])
                self._bytes -= _size(evicted[-1])


def new_cache(folder: pathlib.Path | None) -> ProgramCache:
    return ProgramCache(_MEMORY_BYTES, Folder(folder, _FOLDER_BYTES) if folder else None)


def _size(entry: Program | bytes) -> int:
    return len(entry) if isinstance(entry, bytes) else entry.estimated_bytes


def _serialize(program: Program) -> bytes | None:
    try:
        return program.serialize()
    except Exception as error:
        logging.warning("Cannot cache the program %s: %s", program.signature.name, error)
        return None


class Folder:
    """One file for each program: a SHA-256 of the key and the rest, then XLA's serialisation."""

    def __init__(self, path: pathlib.Path, size_limit: int) -> None:
        self._path = path
        self._size_limit = size_limit
        try:
            path.mkdir(mode=0o700, parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=path).close()
        except OSError as error:
            raise SetupError(
                f"Cannot keep compiled programs in {str(path)!r}: {error.strerror}. "
                "Choose a folder that this user can write to."
            ) from None

    def read(self, key: str) -> bytes | None:
        file = self._path / (key + _SUFFIX)
        try:
            content = file.read_bytes()
            os.utime(file)
        except OSError:
            return None
        digest, data = content[:_DIGEST_BYTES], content[_DIGEST_BYTES:]
        return data if digest == _digest(key, data) else None

    def write(self, key: str, data: bytes) -> None:
        # The write need not be atomic: a partial file fails its digest, and counts as a miss.
        try:
            (self._path / (key + _SUFFIX)).write_bytes(_digest(key, data) + data)
            self._trim()
        except OSError as error:
            logging.warning("Cannot write to the compile cache in %s: %s", self._path, error)

    def _trim(self) -> None:
        files = []
        for file in self._path.glob("*" + _SUFFIX):
            with contextlib.suppress(FileNotFoundError):  # Another server may be trimming too.
                stat = file.stat()
                files.append((stat.st_mtime_ns, stat.st_size, file))
        total = 0
        for _, size, file in sorted(files, reverse=True):
            total += size
            if total > self._size_limit:
                file.unlink(missing_ok=True)


def _digest(key: str, data: bytes) -> bytes:
    return hashlib.sha256(key.encode() + data).digest()
