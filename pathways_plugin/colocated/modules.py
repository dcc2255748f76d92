"""Keeps colocated functions from running a module that is stale, or differs from their client's.

Python does not say which of the loaded modules some code uses. So a package counts as used once a
function or --preload has imported it. In a process with several sessions, an outdated module is
imported again if no other session has it, and otherwise functions fail.
"""

import contextlib
import dataclasses
import importlib
import sys
import threading
import weakref
from collections.abc import Collection, Iterable, Iterator, Mapping

from absl import logging

from pathways_plugin.common.errors import Code, StatusError
from pathways_plugin.compat import sources
from pathways_plugin.compat.sources import UNKNOWN, ModuleFile

_lock = threading.RLock()
_sessions = weakref.WeakSet["Modules"]()
_in_use = set[str]()  # The top-level packages that any function or --preload has imported.


@dataclasses.dataclass(frozen=True)
class ClientModules:
    """The modules that a client had imported at some moment."""

    number: int = 0  # Higher for a later moment.
    digests: Mapping[str, str] = dataclasses.field(default_factory=dict)
    own: Collection[str] = ()  # The modules that are not in an installed package.


class Modules:
    """One session's view of `sys.modules`: the packages that it uses, and which are outdated."""

    def __init__(self) -> None:
        self.session_ended: threading.Event | None = None  # Known from its first call.
        self.other_versions = set[str]()  # Installed packages that differ from the client's.
        self._client = ClientModules()
        self._used = set[str]()
        self._checked: object = None
        self._loaded: Collection[str] = ()  # The modules at the last check.
        with _lock:
            sources.watch()
            importlib.invalidate_caches()
            # Checked once: like any Python program, a session ignores edits made while it runs.
            self._stale = {source for source in sources.loaded().values() if source.has_changed()}
            _sessions.add(self)

    @contextlib.contextmanager
    def checked(self, client: ClientModules) -> Iterator[None]:
        """Checks the modules before and after the client's code runs. If that code raises and a
        module is wrong, the module's error is raised, since it is the likely cause."""
        with _lock:
            self._client = max(self._client, client, key=lambda modules: modules.number)
            if self._checked != self._state():
                self._refresh()
                self._check()
            before = self._loaded
        try:
            yield
        finally:
            with _lock:
                if self._checked != self._state() or self._loaded is not before:
                    count_as_used(sources.loaded().keys() - before)
                    self._check()

    def _state(self) -> object:
        return sources.version(), self._client.number

    def _refresh(self) -> None:
        """Reloads or forgets the outdated modules that no other session is using."""
        importlib.invalidate_caches()
        loaded, in_use = sources.loaded(), self._used_by_others()
        replaceable = {
            name: source
            for name, source in loaded.items()
            if source.is_python
            and not source.is_early
            and self._is_own(name, source)
            and _package_of(name) not in in_use
        }
        outdated = [name for name, source in replaceable.items() if self._is_outdated(name, source)]
        for name in outdated:
            # The client has reloaded it. So do we, in place, as loaded functions refer to it.
            if _package_of(name) in self._used and replaceable[name].has_changed():
                importlib.reload(sys.modules[name])
        if any(_package_of(name) not in self._used for name in outdated):
            # Up-to-date modules go too, as they may hold objects from the outdated ones.
            for name in replaceable:
                if _package_of(name) not in self._used:
                    _forget(name)

    def _check(self) -> None:
        """Raises if a module that functions may use is outdated."""
        state, loaded = self._state(), sources.loaded()
        used = _in_use & set(map(_package_of, loaded))
        for name, source in loaded.items():
            if (package := _package_of(name)) not in used:
                continue
            if self._is_outdated(name, source):
                self._checked = None
                raise StatusError(Code.FAILED_PRECONDITION, self._explain(name, source))
            if (
                not source.is_early
                and package not in self.other_versions
                and self._client.digests.get(name, source.digest) != source.digest
            ):
                self.other_versions.add(package)
                logging.warning("A client has another version of the package %s.", package)
        self._used, self._checked, self._loaded = used, state, loaded

    def _is_own(self, name: str, source: ModuleFile) -> bool:
        return name in self._client.own or not source.is_installed

    def _is_outdated(self, name: str, source: ModuleFile) -> bool:
        theirs = self._client.digests.get(name)
        if theirs is None or not source.is_python:
            return source in self._stale
        if theirs == source.digest != UNKNOWN:
            return False
        return source in self._stale or theirs == UNKNOWN or self._is_own(name, source)

    def _used_by_others(self) -> set[str]:
        others = [s for s in _sessions if s is not self and s.session_ended]
        return {p for s in others if not s.session_ended.is_set() for p in s._used}  # type: ignore[union-attr]

    def _explain(self, name: str, source: ModuleFile) -> str:
        if not source.has_changed():
            return (
                f"The module {name} on the server ({source.path}) differs from the one that this "
                "program imported. Give the server the same file. If it was edited while this "
                "program ran, reload the module or restart the program."
            )
        in_use = not source.is_early and _package_of(name) in self._used_by_others()
        return (
            f"The module {name} ({source.path}) has changed since the server imported it, and "
            + (
                "another client still uses the old code. End that client, or restart the server."
                if in_use
                else "cannot be imported again. Restart the server."
            )
        )


def count_as_used(modules: Iterable[str]) -> None:
    _in_use.update(map(_package_of, modules))


def _package_of(module: str) -> str:
    return module.partition(".")[0]


def _forget(name: str) -> None:
    module = sys.modules.pop(name, None)
    parent, _, child = name.rpartition(".")
    # Or `from parent import child` would still find the old module, as an attribute.
    if parent in sys.modules and vars(sys.modules[parent]).get(child) is module:
        delattr(sys.modules[parent], child)
