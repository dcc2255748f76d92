"""Installs the patches of table.py, so that one which fails costs only its own feature."""

import dataclasses
import functools
import importlib
from collections.abc import Iterable
from typing import Any

import jax

from pathways_plugin.common.logs import logger
from pathways_plugin.compat import imports


@dataclasses.dataclass(frozen=True)
class Patch:
    feature: str  # What the user loses if it cannot be installed.
    # A function, as FILE:NAME from this folder. It is imported only to be run, so a name that a
    # new JAX has dropped breaks only the patches that use it.
    installer: str
    after_import: str = ""  # It waits until the program imports this module.

    def run(self, *arguments: Any) -> None:
        file, _, function = self.installer.partition(":")
        name = "." + file.removesuffix(".py").replace("../", ".").replace("/", ".")
        getattr(importlib.import_module(name, __package__), function)(*arguments)

    def attempt(self, *arguments: Any) -> None:
        """Like `run`, but a failure is only a warning."""
        try:
            self.run(*arguments)
        except TimeoutError:  # The program's own signal handler raised it.
            raise
        except Exception as error:
            logger.warning(
                "%s will not work with jax %s (%r); everything else will. Use a tested version.",
                *(self.feature, jax.__version__, error),
            )


_installed = set[str]()


def install(patches: Iterable[Patch], required: bool = False) -> None:
    """Runs each installer once in this process. The failure of a `required` one is raised."""
    for patch in patches:
        if patch.installer not in _installed:
            run = functools.partial(Patch.run if required else Patch.attempt, patch)
            if patch.after_import:
                imports.when_imported(patch.after_import, run)
            else:
                run()
            _installed.add(patch.installer)  # One at a time, as Ctrl-C may end this loop.
