"""Makes `jax.clear_caches()` empty Orbax's caches of shardings and devices too.

Upstream limit: nothing else empties them. A device keeps its client connected, so after one save
`clear_backends()` would leave the session open and an embedded server running.
"""

import functools
import sys

from jax._src import util

from pathways_plugin.compat import imports

_MODULES = (
    "orbax.checkpoint._src.multihost.colocated_transport",
    "orbax.checkpoint._src.multihost.pathways",
    "orbax.checkpoint._src.serialization.jax_array_handlers",
    "orbax.checkpoint._src.serialization.replica_slices",
    "orbax.checkpoint._src.serialization.worker_memory_utils",
)


def install() -> None:
    for module in _MODULES:
        imports.when_imported(module, functools.partial(_register, module))


def _register(module: str) -> None:
    for name, value in vars(sys.modules[module]).items():
        if hasattr(value, "cache_clear"):
            util.register_cache(value, f"{module}.{name}")
