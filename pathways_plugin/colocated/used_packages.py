"""Finds out which top-level packages some code uses, even if others imported them first."""

import builtins
import collections
import contextlib
import contextvars
import functools
import importlib
import sys
from collections.abc import Iterable, Iterator
from typing import Any

_recording = contextvars.ContextVar[set[str] | None]("used packages", default=None)
# What each package imported as it was loaded. Importing it again does not repeat that.
_needs = collections.defaultdict[str, set[str]](set)


def package_of(module: str) -> str:
    return module.partition(".")[0]


@contextlib.contextmanager
def recording() -> Iterator[set[str]]:
    _install()
    used = set[str]()
    token = _recording.set(used)
    try:
        yield used
    finally:
        _recording.reset(token)


def tie_together(packages: set[str]) -> None:
    """For those that were imported before any recording: each may need the others."""
    for package in packages:
        _needs[package] |= packages


def with_their_needs(packages: Iterable[str]) -> set[str]:
    found, pending = set[str](), list(packages)
    while pending:
        if (package := pending.pop()) not in found:
            found.add(package)
            pending += _needs.get(package, ())
    return found


@functools.cache
def _install() -> None:
    """Import hooks never hear of a module that is loaded already, so these wrap the callers."""
    import_statement, import_module = builtins.__import__, importlib.import_module

    def statement(
        name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> Any:
        if not level and (used := _recording.get()) is not None:
            used.add(package_of(name))
            # Unpickling looks like a statement at the top of a module, but for this list.
            if globals and globals is locals and not isinstance(fromlist, list):
                _needs[package_of(globals.get("__name__", ""))].add(package_of(name))
        return import_statement(name, globals, locals, fromlist, level)

    def by_name(name: str, package: str | None = None) -> Any:
        if (used := _recording.get()) is not None:
            used.add(wanted := package_of(name) or package_of(package or ""))
            if (caller := sys._getframe(1)).f_code.co_name == "<module>":
                _needs[package_of(caller.f_globals.get("__name__", ""))].add(wanted)
        return import_module(name, package)

    builtins.__import__, importlib.import_module = statement, by_name
