"""Has the server search a call's outputs for jax_debug_nans and jax_debug_infs, all in one request.

If it finds anything, JAX's own check gets a stand-in with that value, and so raises its own error.
"""

import contextlib
import contextvars
import itertools
import types
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax._src import api, core, dispatch, dtypes, shard_map
from jax._src.array import ArrayImpl

from pathways_plugin.client import servers
from pathways_plugin.client.patches import wrap
from pathways_plugin.compat.plugin_executable import (
    PluginExecutable,
    cache_programs,
    client_of,
    describe_array,
)
from pathways_plugin.protocol import extensions

# Of the call on jit's slow path that is under way: how many outputs it has, and those made so far.
_call = contextvars.ContextVar[tuple[int, list[Any]]]("call")


def install() -> None:
    @wrap(api, "_nan_check_posthook")
    def on_fast_path(original: Any, fun: Any, args: Any, kwargs: Any, output: Any) -> None:
        original(fun, args, kwargs, _left_to_jax(jax.tree.leaves(output)))

    @wrap(shard_map, "_maybe_check_special")
    def in_eager_shard_map(original: Any, outs: Any) -> None:
        if dispatch.needs_check_special():
            original(_left_to_jax(jax.tree.leaves(outs)))

    @wrap(dispatch, "check_special_array")
    def on_slow_path(original: Any, name: str, arr: Any) -> Any:
        count, outputs = _call.get((1, []))
        outputs.append(arr)
        if len(outputs) == count:
            for output in _left_to_jax(outputs):
                original(name, output)
        return arr


@contextlib.contextmanager
def checking_together(count: int) -> Iterator[None]:
    """For a call on jit's slow path, which checks each of its `count` outputs as it makes it."""
    token = _call.set((count, []))
    try:
        yield
    finally:
        _call.reset(token)


def _left_to_jax(outputs: Sequence[Any]) -> list[Any]:
    """The outputs that our server does not have, and a stand-in if it finds something."""
    rest: list[Any] = []
    for devices, group in itertools.groupby(filter(_may_be_special, outputs), _server_devices):
        arrays = list(group)
        rest += _search(devices, arrays) if devices else arrays
    return rest


def _may_be_special(output: Any) -> bool:
    return hasattr(output, "dtype") and bool(dtypes.issubdtype(output.dtype, np.inexact))


def _server_devices(output: Any) -> tuple[Any, ...]:
    is_ours = isinstance(output, ArrayImpl) and servers.of(client_of(output.sharding))
    return tuple(output.sharding._device_assignment) if is_ours else ()


def _search(devices: tuple[Any, ...], arrays: list[Any]) -> list[Any]:
    program = _program(devices, jax.config.jax_debug_nans, jax.config.jax_debug_infs)
    # JAX reports the first array that has either, and of that array the first such shard.
    index, is_nan = min(program.start(*arrays)[0].tolist(), key=lambda finding: finding[0])
    if index == len(arrays):
        return []
    value = np.array(np.nan if is_nan else np.inf)
    shard = types.SimpleNamespace(data=value)
    return [types.SimpleNamespace(dtype=value.dtype, _arrays=[value], addressable_shards=[shard])]


@cache_programs
def _program(devices: tuple[Any, ...], nans: bool, infs: bool) -> PluginExecutable:
    aval = core.ShapedArray((len(devices), 2), np.dtype(np.int32))
    sharding = jax.NamedSharding(jax.sharding.Mesh(devices, "devices"), jax.P("devices"))
    fields = {"nans": nans, "infs": infs, **describe_array(aval.shape, aval.dtype, sharding)}
    request = {extensions.NAN_CHECK_REQUEST: fields}
    return PluginExecutable(devices[0].client, request, [(aval, sharding)])
