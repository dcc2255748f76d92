"""Makes up for the limits of jaxlib's proxy client, in the user's process.

table.py lists every patch, says why it exists, and explains how to add one. The other modules hold
the replacements, which use the tools below. Nothing is installed until our backend is in use.
"""

import contextlib
from typing import Any

import jax

from pathways_plugin.client.patches.wrapping import wrap as wrap


def is_proxy(client: Any) -> bool:
    """True for any maker's server. `servers.of` in client/servers.py finds only ours."""
    return bool(client.runtime_type.startswith("proxy/"))


def is_proxy_array(array: Any) -> bool:
    return is_proxy(array.sharding._device_assignment[0].client)


def wait_ignoring_errors(array_or_token: Any) -> None:
    """Waits only for backpressure. A failure is left for whoever reads the program's results."""
    with contextlib.suppress(jax.errors.JaxRuntimeError):
        array_or_token.block_until_ready()
