"""Keeps `pathwaysutils.initialize()` from replacing our Orbax handler with Google's."""

import sys
from typing import Any

from pathways_plugin.compat import imports

_MODULE = "pathwaysutils._initialize"


def install() -> None:
    def disarm() -> None:
        initializer: Any = sys.modules[_MODULE]
        initializer._is_persistence_enabled = lambda: False

    imports.when_imported(_MODULE, disarm)


def has_run() -> bool:
    return bool(getattr(sys.modules.get(_MODULE), "_initialization_count", 0))
