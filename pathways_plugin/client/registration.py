"""Registers the backend. This runs in every JAX process on the machine, so it imports little."""

from typing import Any

from pathways_plugin.compat import proxy


def register() -> None:
    proxy.register(_make_client)
    if proxy.configured_target().strip() and proxy.NAME not in proxy.selected_platforms():
        from pathways_plugin import config
        from pathways_plugin.log import logger

        logger.warning(
            "%s is %r, but this program runs on local devices. Set JAX_PLATFORMS=proxy to use it.",
            config.TARGET,
            config.target(proxy.configured_target()),
        )


def _make_client() -> Any:
    if proxy.NAME not in proxy.selected_platforms():
        raise RuntimeError("It is used only when selected: set JAX_PLATFORMS=proxy.")
    from pathways_plugin.client import backend

    return backend.make_client()
