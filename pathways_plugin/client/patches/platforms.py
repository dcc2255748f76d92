"""Keeps JAX's table of backends usable when the devices are behind "proxy"."""

import functools
from typing import Any

from jax._src import xla_bridge
from jax._src.lib import xla_client
from jax.extend import backend as public_backend

from pathways_plugin.client.patches import is_proxy, wrap
from pathways_plugin.compat import proxy


def add_names(client: Any) -> None:
    """Lists the client under its platform's name too, and a local CPU if there is no other."""
    selected = [
        name for p in proxy.selected_platforms() for name in xla_bridge.expand_platform_alias(p)
    ]
    backends = {client._raw_platform: client}
    if "cpu" not in backends and "cpu" not in selected:
        backends["cpu"] = xla_bridge.make_cpu_client()
    xla_bridge._backends.update({k: v for k, v in backends.items() if k not in selected})


def local_cpu() -> Any:
    """A CPU device of this process, even when "cpu" names the server's."""
    named = xla_bridge._backends.get("cpu")
    return (unnamed_cpu() if named is None or is_proxy(named) else named).local_devices()[0]


@functools.cache
def unnamed_cpu() -> Any:
    return xla_client.make_cpu_client(num_devices=1)


def allow_registering_again() -> None:
    def register(original: Any, name: str, *args: Any, **kwargs: Any) -> None:
        if name != proxy.NAME:
            original(name, *args, **kwargs)

    for module in (xla_bridge, public_backend):
        wrap(module, "register_backend_factory")(register)
