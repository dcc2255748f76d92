"""Gives back what a client held, once JAX has let go of it.

Upstream limit: a client is part of a reference cycle, so after `clear_backends()` it stays
connected until Python next collects garbage, and it prints a stack trace when it goes.
"""

import atexit
import contextlib
import gc
import weakref
from collections.abc import Callable
from typing import Any

import jax
from jax._src import xla_bridge

from pathways_plugin.compat.patches import quiet, wrap

_after_collection = contextlib.ExitStack()
gc.callbacks.append(lambda phase, details: _after_collection.close())


def install(after_clearing: Callable[[], None]) -> None:
    is_exiting: list[bool] = []
    atexit.register(is_exiting.append, True)  # JAX clears its backends then too.

    @wrap(xla_bridge, "_clear_backends")
    def clear(original: Any) -> None:
        original()
        if not is_exiting:
            jax.clear_caches()
            gc.collect()
            after_clearing()


def when_dropped(client: Any, close: Callable[[], object]) -> None:
    """An array that the program still holds keeps its client, and stays usable, as on plain JAX."""

    def dropped() -> None:  # In the collection that is about to destroy the client.
        _after_collection.enter_context(quiet.without_warnings())
        _after_collection.callback(close)

    weakref.finalize(client, dropped).atexit = False
