"""Any numpy input.

Upstream limit: the proxy client refuses a stride that is zero, negative or no multiple of the item
size, and sends a view's gaps along with its data. jit's fast path needs nothing: on that refusal it
falls back to the functions below.
"""

from typing import Any

import numpy as np
from jax._src.lib import _jax, xla_client

from pathways_plugin.compat.patches import is_proxy, wrap


def install() -> None:
    @wrap(xla_client, "batched_device_put")
    def put(
        original: Any, aval: Any, sharding: Any, xs: Any, devices: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if any(map(_has_gaps, xs)) and is_proxy(devices[0].client):
            xs = _compacted(xs)
        return original(aval, sharding, xs, devices, *args, **kwargs)

    if hasattr(_jax, "shard_args"):  # jax 0.11 and later can slice numpy inputs in C++.

        @wrap(_jax, "shard_args")
        def shard(
            original: Any, shardings: Any, layouts: Any, copy: Any, xs: Any, **kw: Any
        ) -> Any:
            if any(map(_has_gaps, xs)) and any(
                is_proxy(s._device_assignment[0].client) for s in shardings
            ):
                xs = _compacted(xs)
            return original(shardings, layouts, copy, xs, **kw)


def _has_gaps(value: Any) -> bool:
    return isinstance(value, np.ndarray) and not value.flags.forc


def _compacted(values: list[Any]) -> list[Any]:
    """Replicas of one shard stay one buffer, so that they are sent once."""
    copies: dict[tuple[Any, ...], Any] = {}

    def compact(view: Any) -> Any:
        identity = view.ctypes.data, view.shape, view.strides, view.dtype
        if identity not in copies:
            copies[identity] = np.ascontiguousarray(view)
        return copies[identity]

    return [compact(value) if _has_gaps(value) else value for value in values]
