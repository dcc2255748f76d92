"""Switches on the client extensions for a client that has just connected."""

from typing import Any

import jax

from pathways_plugin.client import monitor, servers
from pathways_plugin.client.patches import installing, table
from pathways_plugin.common import config
from pathways_plugin.common.address import Endpoint
from pathways_plugin.common.errors import SetupError
from pathways_plugin.common.logs import logger
from pathways_plugin.compat import imports, passes, proxy, sources


def switch_on(client: Any, endpoint: Endpoint, is_embedded: bool) -> None:
    if not proxy.cpu_is_local(client) and passes.is_any_registered_for_cpu():
        raise SetupError(passes.REFUSAL)
    features = config.features()
    server = servers.add(client, endpoint, is_embedded)
    table.CLOSE_WHEN_DROPPED.attempt(client, server.close if server else endpoint.close)
    if features.cloud_logging:
        from pathways_plugin.client import cloud_logging

        cloud_logging.start()
    if server:
        _warn_of_trouble(server)
        monitor.start(server)
        sources.watch()
        if features.persistence:
            # Before Orbax's import, since importing pathwaysutils may be what causes that.
            installing.install([table.KEEP_OUR_ORBAX_HANDLER], required=True)
            imports.when_imported("orbax.checkpoint", _register_orbax_handler)
        if features.profiler_hook:
            installing.install(table.FOR_PROFILES)
    installing.install(table.FOR_EVERY_PROGRAM)
    if features.speed_patches:
        installing.install(table.FOR_SPEED)
    if server and not is_embedded:
        table.QUIET_AT_THE_END.attempt()
    table.SERVERS_LIBRARIES.attempt(client)
    # Last: after Ctrl-C, JAX cannot start again if its table of backends is half filled.
    table.PLATFORM_NAMES.attempt(client)


def _warn_of_trouble(server: servers.ConnectedServer) -> None:
    if not server.has_our_jaxlib:
        logger.warning(
            "the server at %s has jaxlib %s, and this program has %s. Some programs will fail to "
            "compile. Install the same release of JAX on both.",
            *(server.endpoint, server.jaxlib, jax.lib.__version__),
        )
    if server.endpoint.is_behind_proxy:
        logger.warning(
            "an HTTP/2 proxy, such as nginx's grpc_pass, stands before the server at %s. So this "
            "session cannot resume, and the proxy may end it at a large upload or a pause. Have it "
            "pass TCP instead, as nginx's stream does.",
            server.endpoint,
        )


def _register_orbax_handler() -> None:
    from pathways_plugin.client.orbax import registries

    registries.register_by_default()
