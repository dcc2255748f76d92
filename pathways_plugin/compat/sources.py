"""Records a digest of each module's file as it is imported, to notice later edits and differences
between a client and a server."""

import dataclasses
import functools
import hashlib
import importlib.abc
import importlib.machinery
import os
import sys
import threading
import time
import types
from typing import Any

from pathways_plugin.common import lineage
from pathways_plugin.compat import edits

# In place of a digest, when a file changed between its import and our reading it.
UNKNOWN = "unknown"

# Not tracked: a client and a server may have different versions of these.
_IGNORED = {*sys.stdlib_module_names, "jax", "jaxlib", "jax_plugins", "numpy", "pathways_plugin"}
_INSTALL_FOLDERS = {"site-packages", "dist-packages"}


@dataclasses.dataclass(eq=False)
class ModuleFile:
    spec: Any
    stamp: tuple[int, int] | None  # The file's time and size at the import, if they are known.
    is_early: bool  # Imported before `watch` was called.

    @property
    def path(self) -> str:
        return str(self.spec.origin)

    @property
    def is_python(self) -> bool:
        return self.path.endswith(".py")

    @functools.cached_property
    def is_installed(self) -> bool:
        return is_installed(self.path)

    @functools.cached_property
    def digest(self) -> str:
        is_intact = self.is_python and self.stamp and self.stamp == _stamp(self.path)
        return _digest(self.path) if is_intact else UNKNOWN

    def has_changed(self) -> bool:
        if self.stamp and self.stamp == _stamp(self.path):
            return False
        return self.digest == UNKNOWN or self.digest != _digest(self.path)


class _Recorder(importlib.abc.MetaPathFinder):
    """An import hook, which asks the later finders for a module and records its file."""

    def __init__(self) -> None:
        self.sources: dict[str, ModuleFile] = {}
        self.count = 0
        self._searches = set[tuple[int, str]]()

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        search = threading.get_ident(), name  # Against recursion: a later finder may ask us again.
        if name.partition(".")[0] in _IGNORED or search in self._searches:
            return None
        self._searches.add(search)
        try:
            for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
                if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)):
                    self.note(name, spec, is_early=False)
                    return spec
        finally:
            self._searches.discard(search)
        return None

    def note(self, name: str, spec: Any, is_early: bool, edits_since_ns: int = 0) -> None:
        if name.startswith("_sysconfigdata"):  # Python's own, though its list leaves it out.
            return
        if not (spec.has_location and spec.origin and (stamp := _stamp(spec.origin))):
            return
        is_recent = edits_since_ns and edits_since_ns < stamp[0] <= time.time_ns()
        was_edited = is_recent and not edits.came_before_import(sys.modules[name])
        source = self.sources[name] = ModuleFile(spec, None if was_edited else stamp, is_early)
        self.count += 1
        if not source.is_installed:  # Users edit their own files, so hash those at once.
            _ = source.digest


_recorder = _Recorder()


def watch() -> None:
    """Starts recording. A module that is imported already, and whose file is newer than this
    process, may have been edited after its import, so its digest is UNKNOWN."""
    if _recorder not in sys.meta_path:
        started_ns = lineage.started_ns()
        for name, spec in _specs().items():
            _recorder.note(name, spec, True, started_ns)
        sys.meta_path.insert(0, _recorder)


def is_installed(path: str) -> bool:
    return not _INSTALL_FOLDERS.isdisjoint(path.split(os.sep))


def version() -> tuple[int, int]:
    """A cheap cache key, which changes whenever the result of `loaded` may have."""
    return len(sys.modules), _recorder.count


def loaded() -> dict[str, ModuleFile]:
    specs, sources = _specs(), _recorder.sources
    for name, spec in specs.items():
        if name not in sources or sources[name].spec is not spec:  # It bypassed our hook.
            _recorder.note(name, spec, is_early=False)
    return {name: sources[name] for name in specs if name in sources}


def _specs() -> dict[str, Any]:
    specs = {}
    for name, module in sys.modules.copy().items():
        if issubclass(type(module), types.ModuleType) and name.partition(".")[0] not in _IGNORED:
            # Reading an attribute in the usual way would load a lazy module.
            spec = object.__getattribute__(module, "__dict__").get("__spec__")
            if isinstance(spec, importlib.machinery.ModuleSpec) and spec.name == name:
                specs[name] = spec
    return specs


def _stamp(path: str) -> tuple[int, int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_mtime_ns, status.st_size


def _digest(path: str) -> str:
    try:
        with open(path, "rb") as file:
            return hashlib.sha256(file.read()).hexdigest()[:12]
    except OSError:
        return UNKNOWN
