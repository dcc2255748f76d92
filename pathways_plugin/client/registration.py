"""Registers the backend. This runs in every JAX process on the machine, so it imports little."""

import functools
from typing import Any

from pathways_plugin.common import config, versions
from pathways_plugin.compat import proxy


def register() -> None:
    proxy.register(_make_client)
    warn_if_bypassed()


def warn_if_bypassed() -> None:
    """Warns a program that was pointed at a server, and is about to use local devices."""
    selected, target = proxy.selected_platforms(), config.target(proxy.configured_target())
    if proxy.is_server or selected[0] == proxy.NAME:
        return
    if any(text.split(",")[0] == proxy.NAME for text in config.platforms()):
        _warn(
            f"JAX_PLATFORMS was set to proxy, but JAX's jax_platforms is {','.join(selected)!r}, "
            "so this program runs on local devices. Look for code that changes either of them, or "
            "that sets the variable after importing JAX."
        )
    elif target and proxy.NAME not in selected:
        _warn(
            f"{config.TARGET} is {target!r}, but this program runs on local devices. Set "
            "JAX_PLATFORMS=proxy to use it."
        )


@functools.cache
def _warn(message: str) -> None:
    from pathways_plugin.common.logs import logger

    logger.warning("%s", message)


def _make_client() -> Any:
    versions.check_operating_system()
    from pathways_plugin.client import backend

    return backend.make_client()
