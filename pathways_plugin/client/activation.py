"""Switches on the client extensions for a client that has just connected."""

from typing import Any

from pathways_plugin.client import monitor, servers
from pathways_plugin.common import config
from pathways_plugin.common.address import Endpoint
from pathways_plugin.compat import imports
from pathways_plugin.compat.patches import table


def switch_on(client: Any, endpoint: Endpoint, embedded_cache: str | None) -> None:
    """`embedded_cache` is an embedded server's cache folder, which may be empty, or else None."""
    features = config.features()
    server = servers.add(client, endpoint, embedded_cache)
    table.CLOSE_WHEN_DROPPED.attempt(client, server.close if server else endpoint.close)
    if features.cloud_logging:
        from pathways_plugin.client import cloud_logging

        cloud_logging.start()
    if server:
        monitor.start(server)
        if features.persistence:
            # Before Orbax's import, since importing pathwaysutils may be what causes that.
            table.install([table.KEEP_OUR_ORBAX_HANDLER], required=True)
            imports.when_imported("orbax.checkpoint", _register_orbax_handler)
        if features.profiler_hook:
            table.install(table.FOR_PROFILES)
    table.install(table.FOR_EVERY_PROGRAM)
    # Last: after Ctrl-C, JAX cannot start again if its table of backends is half filled.
    table.PLATFORM_NAMES.attempt(client)


def _register_orbax_handler() -> None:
    from pathways_plugin.compat.orbax import registries

    registries.register_by_default()
