"""Chooses each numpy input's way to the server: a transfer stream if one suits it, or else jaxlib's
own upload, of a snapshot (numpy_inputs.py)."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax._src import core
from jax._src.lib import _jax, xla_client

from pathways_plugin.client import servers
from pathways_plugin.client.patches import is_proxy, wrap
from pathways_plugin.client.patches.numpy_inputs import put_snapshots, with_progress
from pathways_plugin.common import config
from pathways_plugin.common.errors import StatusError
from pathways_plugin.compat import default_layouts
from pathways_plugin.compat.plugin_executable import (
    PluginExecutable,
    cache_programs,
    client_of,
    describe_array,
    distinct_tiles,
)
from pathways_plugin.transfers.client import TransferStreams
from pathways_plugin.transfers.wire_format import MAX_SMALL_BYTES

# The first upload of a kind on a stream compiles a plugin program, in three round trips. That pays
# for a batch that is sent at every step, but not for small weights that are sent once. So jaxlib
# sends the first few small arrays of each kind.
_SMALL_UPLOADS_LEFT_TO_JAXLIB = 32
# Over a link those round trips take far longer, and only jaxlib's uploads use the upload cache.
_SMALL_UPLOADS_LEFT_ON_A_LINK = 512


def install() -> None:
    wrap(xla_client, "batched_device_put")(with_progress(_batched_device_put))
    if hasattr(_jax, "shard_args"):  # Newer than jax 0.10. It slices numpy inputs in C++.
        wrap(_jax, "shard_args")(_shard_args)


@default_layouts.fetched_for_results
def _batched_device_put(
    original: Any,
    aval: Any,
    sharding: Any,
    xs: Any,
    devices: Any,
    committed: bool = True,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Makes one array. `xs` has a shard for each device."""
    if len(xs) == len(devices) > 0 and tuple(devices) == tuple(sharding._device_assignment):
        result = _try_stream(aval, sharding, committed, xs, whole=False)
        if result is not None:
            return result

    def put(shards: Any) -> Any:
        return original(aval, sharding, shards, devices, committed, *args, **kwargs)

    if devices and is_proxy(devices[0].client):
        return put_snapshots(xs, put, lambda array: [array])
    return put(xs)


@default_layouts.fetched_for_results
def _shard_args(original: Any, shardings: Any, layouts: Any, how: Any, xs: Any, **kw: Any) -> Any:
    """Makes an array of each of `xs`, which are whole."""
    results = [
        _try_stream(core.shaped_abstractify(x), sharding, True, [x], whole=True)
        if isinstance(x, np.ndarray) and layout is None
        else None
        for x, sharding, layout in zip(xs, shardings, layouts, strict=True)
    ]
    if rest := [index for index, result in enumerate(results) if result is None]:
        columns = [[column[i] for i in rest] for column in (shardings, layouts, how, xs)]
        for index, result in zip(rest, _shard_by_jaxlib(original, *columns, **kw), strict=True):
            results[index] = result
    return results


def _shard_by_jaxlib(
    original: Any, shardings: Any, layouts: Any, how: Any, xs: Any, **kw: Any
) -> Any:
    if not any(is_proxy(client_of(sharding)) for sharding in shardings):
        return original(shardings, layouts, how, xs, **kw)
    is_upload = [isinstance(x, np.ndarray) for x in xs]
    return put_snapshots(
        xs,
        lambda snapshots: original(shardings, layouts, how, snapshots, **kw),
        lambda arrays: list(itertools.compress(arrays, is_upload)),
    )


def _try_stream(aval: Any, sharding: Any, committed: bool, values: Any, whole: bool) -> Any:
    """None if jaxlib has to send it. `values` is the whole array alone, or else each shard."""
    server = servers.of(client_of(sharding))
    if not server or not all(_is_plain(value, aval) for value in values) or _is_guarded():
        return None
    kind, streams = _kind_of(aval, sharding, committed), server.streams
    try:
        if not kind.suits(server, aval.size * aval.dtype.itemsize):
            return None
        if whole:
            return kind.send(streams, [np.asarray(values[0])[(*t, ...)] for t in kind.tiles])
        shape = sharding.shard_shape(aval.shape)
        if all(v.shape == shape for v in values) and (
            len(values) == 1 or kind.replicas_share_memory(values)
        ):
            return kind.send(streams, [values[index] for index in kind.first_holders])
    except StatusError as error:
        raise jax.errors.JaxRuntimeError(str(error)) from None
    return None


class _Kind:
    """Uploads of one dtype, shape and sharding. Each distinct tile is sent once, as a "part"."""

    def __init__(self, aval: Any, sharding: Any, committed: bool) -> None:
        self._output, self._committed = (aval, sharding), committed
        self._programs: dict[int, PluginExecutable] = {}  # By the stream's number.
        self._count, self._is_wanted = 0, config.features().speed_patches
        self.tiles, self.first_holders, self._part_of_device = distinct_tiles(sharding, aval.shape)

    def suits(self, server: servers.ConnectedServer, size: int) -> bool:
        self._count += 1
        is_far = server.endpoint.has_link
        first = _SMALL_UPLOADS_LEFT_ON_A_LINK if is_far else _SMALL_UPLOADS_LEFT_TO_JAXLIB
        worthwhile = size > MAX_SMALL_BYTES or self._count > first
        return self._is_wanted and worthwhile and server.streams.carries_upload(size)

    def replicas_share_memory(self, shards: Sequence[Any]) -> bool:
        """If not, the program may have given replicas different data, and each has to be sent."""
        views = [(shard.ctypes.data, shard.strides) for shard in shards]
        return views == [views[self.first_holders[part]] for part in self._part_of_device]

    def send(self, streams: TransferStreams, parts: Sequence[Any]) -> Any:
        aval, sharding = self._output
        with streams.borrow() as stream:
            if stream.number not in self._programs:
                array = describe_array(aval.shape, aval.dtype, sharding)
                self._programs[stream.number] = PluginExecutable(
                    client_of(sharding),
                    stream.describe_upload(array, self._part_of_device),
                    [self._output],
                    self._committed,
                )
            return stream.upload(parts, self._programs[stream.number].start)[0]


_kind_of = cache_programs(_Kind)


def _is_plain(value: Any, aval: Any) -> bool:
    return bool(
        isinstance(value, np.ndarray)
        and value.nbytes
        and value.dtype == aval.dtype
        and not value.dtype.hasobject
    )


def _is_guarded() -> bool:
    """jaxlib enforces the transfer guard, so a guarded upload is left to it."""
    return jax.config.jax_transfer_guard_host_to_device not in (None, "allow")
