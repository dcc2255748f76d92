"""What a server and a worker both set up beside their devices."""

import importlib
import pathlib
from collections.abc import Sequence

from pathways_plugin.common.errors import SetupError
from pathways_plugin.runtime.cache import Folder, ProgramCache

_CACHE_MEMORY_BYTES = 2**28
_CACHE_FOLDER_BYTES = 2**33


def new_cache(folder: pathlib.Path | None) -> ProgramCache:
    return ProgramCache(
        _CACHE_MEMORY_BYTES, Folder(folder, _CACHE_FOLDER_BYTES) if folder else None
    )


def preload(modules: Sequence[str]) -> None:
    for module in modules:
        try:
            importlib.import_module(module)
        except Exception as error:
            raise SetupError(
                f"Cannot preload the module {module!r}: {type(error).__name__}: {error}. "
                "It has to be installed for the server, or on its PYTHONPATH."
            ) from None
