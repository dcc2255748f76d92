"""Keeps `jax.device_put` between two shardings on the server.

Upstream limit: when the tiles differ, JAX reads the whole array to the host and uploads it again.
"""

from collections.abc import Callable
from typing import Any

from jax._src import array, core, util

from pathways_plugin.compat.patches import wrap
from pathways_plugin.compat.plugin_executable import PluginExecutable, client_of, describe_array


def install(key: str, is_ours: Callable[[Any], Any]) -> None:
    @util.cache(trace_context_in_key=False)
    def program(shape: Any, dtype: Any, source: Any, target: Any) -> PluginExecutable | None:
        client = client_of(source)
        if not is_ours(client) or client_of(target) is not client or dtype.hasobject:
            return None
        if source.shard_shape(shape) == target.shard_shape(shape):  # JAX copies whole shards.
            return None
        sides = {"source": source, "target": target}
        fields = {name: describe_array(shape, dtype, side) for name, side in sides.items()}
        return PluginExecutable(client, {key: fields}, [(core.ShapedArray(shape, dtype), target)])

    @wrap(array, "shard_sharded_device_array_slow_path")
    def move(original: Any, x: Any, devices: Any, indices: Any, sharding: Any) -> Any:
        if mover := program(x.shape, x.dtype, x.sharding, sharding):
            return mover.start(x)[0]
        return original(x, devices, indices, sharding)
