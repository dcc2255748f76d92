"""Makes Orbax save and restore `jax.Array`s on the Pathways workers that hold them."""

import datetime
import importlib

from pathways_plugin.common import versions

__all__ = ["register"]


def register(timeout: datetime.timedelta | float = datetime.timedelta(hours=1)) -> None:
    """Does what ENABLE_PATHWAYS_PERSISTENCE=1 does, before or after JAX has started.

    Args:
        timeout: how long the workers may take over one save or restore. A number is in seconds.
    """
    seconds = timeout.total_seconds() if isinstance(timeout, datetime.timedelta) else timeout
    if isinstance(seconds, bool) or not isinstance(seconds, int | float) or not 0 < seconds < 1e9:
        raise ValueError(f"timeout is {timeout!r}. Give a positive timedelta or number of seconds.")
    versions.check_operating_system()
    # By itself first: if the variable is set, this import ends by importing `registries`.
    importlib.import_module("orbax.checkpoint")
    from pathways_plugin.client.orbax import registries

    registries.register(seconds, replace_any=True)
