"""Gives a device process its program's import path, working folder, variables and arguments.

These belong to the whole process, as they do in the program. Only what the program has changed is
set again, so what a colocated function changes itself lasts until its next call.
"""

import dataclasses
import importlib.abc
import importlib.machinery
import importlib.util
import os
import sys
import threading
from collections.abc import Mapping, Sequence
from typing import Any


@dataclasses.dataclass(frozen=True)
class ProcessState:
    path: Sequence[str]
    folder: str = ""
    environment: Mapping[str, str] | None = None
    arguments: Sequence[str] = ()
    # The files of the program's own modules.
    files: Mapping[str, str] = dataclasses.field(default_factory=dict)


_lock = threading.Lock()
_last = ProcessState(())
_own_path = frozenset(sys.path)


class _ProgramsModules(importlib.abc.MetaPathFinder):
    """Finds a module in the file that the program got it from, which may not be on its path."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        file = _last.files.get(name)
        return importlib.util.spec_from_file_location(name, file) if file else None


_finder: Any = _ProgramsModules()


def adopt(new: ProcessState) -> None:
    global _last
    with _lock:
        if new == _last:
            return
        if _finder not in sys.meta_path:
            sys.meta_path.insert(sys.meta_path.index(importlib.machinery.PathFinder), _finder)
        if new.path != _last.path:
            # The server's own entries stay, behind the program's, for its own late imports.
            dropped = {*new.path, *(set(_last.path) - _own_path)}
            sys.path[:] = [*new.path, *(entry for entry in sys.path if entry not in dropped)]
        if new.folder != _last.folder and os.path.isdir(new.folder):  # A worker may lack it.
            os.chdir(new.folder)
        if new.arguments and new.arguments != _last.arguments:
            sys.argv = list(new.arguments)
        if new.environment is not None:
            old = dict(os.environ) if _last.environment is None else _last.environment
            for name in old.keys() - new.environment.keys():
                os.environ.pop(name, None)
            os.environ.update(new.environment.items() - old.items())
        _last = new
