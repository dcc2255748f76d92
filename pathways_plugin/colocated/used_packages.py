"""Finds out which top-level packages some code uses, even if others imported them first."""

import builtins
import collections
import contextlib
import contextvars
import importlib
from collections.abc import Iterable, Iterator
from typing import Any

_recording = contextvars.ContextVar[set[str] | None]("used packages", default=None)
# The package whose import is under way, and whose top-level code may therefore be running.
_importing = contextvars.ContextVar("package being imported", default="")
# A dependency graph: what each package imported as it loaded, which a later import does not repeat.
_needs = collections.defaultdict[str, set[str]](set)


def package_of(module: str) -> str:
    return module.partition(".")[0]


@contextlib.contextmanager
def recording() -> Iterator[set[str]]:
    """Gives a set, which fills with the packages that this thread imports meanwhile."""
    used = set[str]()
    token = _recording.set(used)
    try:
        yield used
    finally:
        _recording.reset(token)


@contextlib.contextmanager
def importing(module: str) -> Iterator[None]:
    token = _importing.set(package_of(module))
    try:
        yield
    finally:
        _importing.reset(token)


def tie_together(packages: set[str]) -> None:
    """For packages that were imported before any recording: assumes that each needs the others."""
    for package in packages:
        _needs[package] |= packages


def with_their_needs(packages: Iterable[str]) -> set[str]:
    """The transitive closure in the dependency graph."""
    found, pending = set[str](), list(packages)
    while pending:
        if (package := pending.pop()) not in found:
            found.add(package)
            pending += _needs.get(package, ())
    return found


def install() -> None:
    import_statement, import_module = builtins.__import__, importlib.import_module

    def statement(
        name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> Any:
        if (used := _recording.get()) is None:
            return import_statement(name, globals, locals, fromlist, level)
        importer = globals.get("__name__", "") if globals else ""
        if not level:
            used.add(package_of(name))
            # At the top level of a module, globals and locals are one. So they are when pickle
            # imports something, but it passes a list as `fromlist`, where a statement has a tuple.
            if globals and globals is locals and not isinstance(fromlist, list):
                _needs[package_of(importer)].add(package_of(name))
        with importing(importer if level else name):
            return import_statement(name, globals, locals, fromlist, level)

    def by_name(name: str, package: str | None = None) -> Any:
        if (used := _recording.get()) is None:
            return import_module(name, package)
        used.add(wanted := package_of(name) or package_of(package or ""))
        if importer := _importing.get():
            _needs[importer].add(wanted)
        with importing(wanted):
            return import_module(name, package)

    builtins.__import__, importlib.import_module = statement, by_name
