"""Sends small numpy inputs, and large ones to a head or a server on this machine, down a lane.

Upstream limit: the proxy client starts a call and a thread for each upload, and copies a large one
several times. Its data may come long before the request that says where it goes, so a head would
have to hold it all.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax._src import core, util
from jax._src.lib import _jax, xla_client

from pathways_plugin.common.errors import StatusError
from pathways_plugin.compat.patches import wrap
from pathways_plugin.compat.plugin_executable import PluginExecutable, client_of, describe_array

# A lane's first upload of each kind waits for three round trips, which a batch repays over a run
# and a model's small weights never would.
_SMALL_UPLOADS_BEFORE_A_LANE = 32
_SMALL_BYTES = 2**16


class _Kind:
    """Uploads of one type, shape and sharding."""

    def __init__(self, aval: Any, sharding: Any, committed: bool) -> None:
        self._output, self._committed = (aval, sharding), committed
        self._programs: dict[int, PluginExecutable] = {}
        self._count = 0
        indices = sharding.devices_indices_map(aval.shape)
        bounds = [repr(indices[device]) for device in sharding._device_assignment]
        self.firsts = {bound: bounds.index(bound) for bound in bounds}
        self._places = [list(self.firsts).index(bound) for bound in bounds]
        self.tiles = [indices[sharding._device_assignment[i]] for i in self.firsts.values()]

    def suits(self, lanes: Any, size: int) -> bool:
        self._count += 1
        worthwhile = size > _SMALL_BYTES or self._count > _SMALL_UPLOADS_BEFORE_A_LANE
        return bool(worthwhile and lanes.carries_upload(size))

    def repeats_replicas(self, shards: Sequence[Any]) -> bool:
        """A program can give each replica data of its own, which has to arrive as it is."""
        firsts = [_identity(shards[index]) for index in self.firsts.values()]
        return all(_identity(s) == firsts[p] for s, p in zip(shards, self._places, strict=True))

    def send(self, lanes: Any, parts: Sequence[Any]) -> Any:
        aval, sharding = self._output
        relayed = lanes.streams_upload(aval.size * aval.dtype.itemsize)
        with lanes.borrow() as lane:
            if lane.number not in self._programs:
                array = describe_array(aval.shape, aval.dtype, sharding)
                self._programs[lane.number] = PluginExecutable(
                    client_of(sharding),
                    lane.upload_program(array, self._places, relayed),
                    [self._output],
                    self._committed,
                )
            send = lane.upload_streamed if relayed else lane.upload
            return send(parts, self._programs[lane.number].start)[0]


def _identity(view: Any) -> object:
    return view.ctypes.data, view.strides


def install(lanes_of: Callable[[Any], Any]) -> None:
    kind_of = util.cache(trace_context_in_key=False)(_Kind)

    def on_lane(aval: Any, sharding: Any, committed: bool, values: Any, whole: bool) -> Any:
        """None if jaxlib has to send it. `values` is the whole array alone, or each shard."""
        lanes = lanes_of(client_of(sharding))
        if not lanes or not all(_is_plain(value, aval) for value in values) or _is_guarded():
            return None
        kind = kind_of(aval, sharding, committed)
        try:
            if not kind.suits(lanes, aval.size * aval.dtype.itemsize):
                return None
            if whole:
                return kind.send(lanes, [np.asarray(values[0])[(*t, ...)] for t in kind.tiles])
            shape = sharding.shard_shape(aval.shape)
            if all(v.shape == shape for v in values) and (
                len(values) == 1 or kind.repeats_replicas(values)
            ):
                return kind.send(lanes, [values[index] for index in kind.firsts.values()])
        except StatusError as error:
            raise jax.errors.JaxRuntimeError(str(error)) from None
        return None

    @wrap(xla_client, "batched_device_put")
    def put(
        original: Any,
        aval: Any,
        sharding: Any,
        xs: Any,
        devices: Any,
        committed: bool = True,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if len(xs) == len(devices) > 0 and tuple(devices) == tuple(sharding._device_assignment):
            result = on_lane(aval, sharding, committed, xs, whole=False)
            if result is not None:
                return result
        return original(aval, sharding, xs, devices, committed, *args, **kwargs)

    if hasattr(_jax, "shard_args"):  # Newer than jax 0.10, and it slices numpy inputs in C++.

        @wrap(_jax, "shard_args")
        def shard(original: Any, shardings: Any, layouts: Any, how: Any, xs: Any, **kw: Any) -> Any:
            results = [
                on_lane(core.shaped_abstractify(x), sharding, True, [x], whole=True)
                if isinstance(x, np.ndarray) and layout is None
                else None
                for x, sharding, layout in zip(xs, shardings, layouts, strict=True)
            ]
            if rest := [index for index, result in enumerate(results) if result is None]:
                columns = [[column[i] for i in rest] for column in (shardings, layouts, how, xs)]
                for index, result in zip(rest, original(*columns, **kw), strict=True):
                    results[index] = result
            return results


def _is_plain(value: Any, aval: Any) -> bool:
    return bool(
        isinstance(value, np.ndarray)
        and value.nbytes
        and value.dtype == aval.dtype
        and not value.dtype.hasobject
    )


def _is_guarded() -> bool:
    return jax.config.jax_transfer_guard_host_to_device not in (None, "allow")
