"""Compiled programs: this process's in memory, and every process's in a folder."""

import collections
import concurrent.futures
import dataclasses
import functools
import pathlib
import threading
import time
from collections.abc import Callable

from absl import logging

from pathways_plugin.common import storage
from pathways_plugin.common.cache_folder import CacheFolder, open_folder
from pathways_plugin.common.errors import SetupError, StatusError
from pathways_plugin.common.logs import logger
from pathways_plugin.runtime.cache_bucket import CacheBucket
from pathways_plugin.runtime.interface import CacheSettings
from pathways_plugin.runtime.program import Program

_MEMORY_BYTES = 2**28

# A program in memory is a hit only under the same settings, or it would never reach a new folder.
_Key = tuple[str, CacheSettings]


@dataclasses.dataclass(frozen=True)
class Recipe:
    """How to get a program: from the compiler, or from its serialised form."""

    key: str
    compile: Callable[[], Program]
    load: Callable[[bytes], Program]
    # A program with callbacks belongs to one client, so only its serialised form can be shared.
    shareable: bool
    settings: CacheSettings


class ProgramCache:
    def __init__(self, memory_limit: int, folder: CacheFolder | None = None) -> None:
        self.hits = self.misses = 0
        self._memory_limit = memory_limit
        self._folder = folder
        self._lock = threading.Lock()
        self._entries: collections.OrderedDict[_Key, Program | bytes] = collections.OrderedDict()
        self._bytes = 0
        self._building: dict[_Key, concurrent.futures.Future[Program | bytes | None]] = {}

    def get(self, recipe: Recipe) -> Program:
        """If several threads ask for one program at once, one compiles and the others wait."""
        ours: concurrent.futures.Future[Program | bytes | None] = concurrent.futures.Future()
        key = recipe.key, recipe.settings
        with self._lock:
            entry = self._entries.get(key)
            if entry is None:
                building = self._building.setdefault(key, ours)
            else:
                self._entries.move_to_end(key)
        if entry is None and building is ours:
            try:
                program, entry = self._build(recipe)
                return program
            finally:
                self._remember(key, entry)
                ours.set_result(entry)
        return self._reuse(entry or building.result(), recipe) or self.bypass(recipe.compile)

    def bypass(self, compile_program: Callable[[], Program]) -> Program:
        """Compiles without storing the result, and counts that as a miss."""
        with self._lock:
            self.misses += 1
        return compile_program()

    def _build(self, recipe: Recipe) -> tuple[Program, Program | bytes | None]:
        settings = recipe.settings
        folder = self._folder_for(settings)
        data = folder.read(recipe.key) if folder else None
        program = self._reuse(data, recipe)
        if program is None:
            start = time.monotonic()
            program = self.bypass(recipe.compile)
            if time.monotonic() - start < settings.min_seconds:
                folder = None
            data = _serialize(program) if folder or not recipe.shareable else None
            if folder and data and _has_wanted_size(data, settings):
                folder.write(recipe.key, data)
        return program, program if recipe.shareable else data

    def _folder_for(self, settings: CacheSettings) -> CacheFolder | CacheBucket | None:
        if not settings.is_enabled:
            return None
        return _open(settings.location, settings.max_bytes) if settings.location else self._folder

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

    def _remember(self, key: _Key, entry: Program | bytes | None) -> None:
        evicted = []  # Freeing an executable can be slow, so it happens after the lock.
        with self._lock:
            del self._building[key]
            if entry is not None and _size(entry) <= self._memory_limit:
                self._entries[key] = entry
                self._bytes += _size(entry)
            while self._bytes > self._memory_limit:
                evicted.append(self._entries.popitem(last=False)[1])
                self._bytes -= _size(evicted[-1])


def new_cache(folder: pathlib.Path | None, has_default: bool = True) -> ProgramCache:
    """With no `folder`, it uses the default one unless `has_default` is false."""
    return ProgramCache(_MEMORY_BYTES, open_folder(folder) if folder or has_default else None)


@functools.cache
def _open(location: str, limit: int) -> CacheFolder | CacheBucket | None:
    """The place that a program has named. As on plain JAX, one that fails is only a warning."""
    try:
        if storage.is_url(place := storage.resolve(location) + "/pathways"):
            return CacheBucket(place)
        folder = open_folder(pathlib.Path(place))
    except (SetupError, StatusError) as error:
        logger.warning("Ignoring jax_compilation_cache_dir=%r. %s", location, error)
        return None
    if folder and limit >= 0:
        folder.limit = limit
    return folder


def _has_wanted_size(data: bytes, settings: CacheSettings) -> bool:
    return len(data) >= settings.min_bytes and not 0 <= settings.max_bytes < len(data)


def _size(entry: Program | bytes) -> int:
    return len(entry) if isinstance(entry, bytes) else entry.estimated_bytes


def _serialize(program: Program) -> bytes | None:
    try:
        return program.serialize()
    except Exception as error:
        logging.warning("Cannot cache the program %s: %s", program.signature.name, error)
        return None
