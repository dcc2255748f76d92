"""Platforms by name.

Upstream limit: JAX looks a backend up by the name it was registered under, so `jax.devices("gpu")`
does not find GPUs behind "proxy"; and with JAX_PLATFORMS=proxy it starts no CPU backend at all.
"""

import functools
from typing import Any

from jax._src import xla_bridge
from jax._src.lib import xla_client
from jax.extend import backend as public_backend

from pathways_plugin.compat import proxy
from pathways_plugin.compat.patches import is_proxy, wrap


def add_names(client: Any) -> None:
    """Only from the factory, once it has connected: JAX cannot retry with a half-filled table."""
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
    return (_unnamed_cpu() if named is None or is_proxy(named) else named).local_devices()[0]


@functools.cache
def _unnamed_cpu() -> Any:
    return xla_client.make_cpu_client(num_devices=1)


def allow_copies_between_backends() -> None:
    """Upstream limit: jaxlib copies a sharded array between backends only if both are local."""

    @wrap(xla_client, "batched_copy_array_to_devices_with_sharding")
    def copy(original: Any, *columns: Any) -> Any:
        arrays, device_lists = columns[:2]
        crossing = [_crosses(x, devices) for x, devices in zip(arrays, device_lists, strict=True)]
        if not any(crossing):
            return original(*columns)
        return [
            xla_client.batched_device_put(x.aval, sharding, x._arrays, list(devices), x._committed)
            if crosses
            else original([x], [devices], [sharding], [semantics])[0]
            for crosses, x, devices, sharding, semantics in zip(crossing, *columns, strict=True)
        ]


def _crosses(array: Any, devices: Any) -> bool:
    source, target = array.sharding._device_assignment[0].client, devices[0].client
    return source is not target and (is_proxy(source) or is_proxy(target))


def allow_registering_again() -> None:
    """Upstream limit: pathwaysutils registers "proxy" again, which raises once JAX runs."""

    def register(original: Any, name: str, *args: Any, **kwargs: Any) -> None:
        if name != proxy.NAME:
            original(name, *args, **kwargs)

    for module in (xla_bridge, public_backend):
        wrap(module, "register_backend_factory")(register)
