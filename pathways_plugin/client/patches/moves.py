"""Makes `jax.device_put` of a jax.Array stay on the server, or cross to and from this process."""

from typing import Any

from jax._src import array, core
from jax._src.lib import xla_client

from pathways_plugin.client import servers
from pathways_plugin.client.patches import is_proxy, wrap
from pathways_plugin.compat import default_layouts
from pathways_plugin.compat.plugin_executable import (
    PluginExecutable,
    cache_programs,
    client_of,
    describe_array,
)
from pathways_plugin.protocol import extensions


def install_resharding() -> None:
    @wrap(array, "shard_sharded_device_array_slow_path")
    def move(original: Any, x: Any, devices: Any, indices: Any, sharding: Any) -> Any:
        if program := _move_program(x.shape, x.dtype, x.sharding, sharding):
            return program.start(x)[0]
        return original(x, devices, indices, sharding)


@cache_programs
def _move_program(shape: Any, dtype: Any, source: Any, target: Any) -> PluginExecutable | None:
    client = client_of(source)
    if not servers.of(client) or client_of(target) is not client or dtype.hasobject:
        return None
    if source.shard_shape(shape) == target.shard_shape(shape):  # JAX copies whole shards itself.
        return None
    sides = {"source": source, "target": target}
    fields = {name: describe_array(shape, dtype, side) for name, side in sides.items()}
    output = core.ShapedArray(shape, dtype), target
    return PluginExecutable(client, {extensions.MOVE_REQUEST: fields}, [output])


def install_copies_between_backends() -> None:
    """Sends such an array through `batched_device_put`, which copies its shards via the host."""

    @wrap(xla_client, "batched_copy_array_to_devices_with_sharding")
    @default_layouts.fetched_for_results
    def copy(original: Any, *columns: Any) -> Any:
        arrays, device_lists = columns[:2]
        crossing = [_crosses(x, devices) for x, devices in zip(arrays, device_lists, strict=True)]
        if not any(crossing):
            return original(*columns)
        return [
            xla_client.batched_device_put(x.aval, sharding, x._arrays, list(devices), x._committed)
            if crosses
            else original([x], [devices], [sharding], *([each] for each in rest))[0]
            for crosses, x, devices, sharding, *rest in zip(crossing, *columns, strict=True)
        ]


def _crosses(x: Any, devices: Any) -> bool:
    source, target = client_of(x.sharding), devices[0].client
    return source is not target and (is_proxy(source) or is_proxy(target))
