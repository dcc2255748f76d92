"""Any numpy input, with its contents as of the call.

Upstream limits: the proxy client refuses a stride that is zero, negative or no multiple of the item
size, and sends a view's gaps along with its data. It also reads the memory after the call has
returned, so a program that refills its buffer, which is safe on plain JAX, would send the wrong
batch.
"""

import itertools
import sys
import types
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax._src import core, dtypes, pjit
from jax._src.interpreters import pxla
from jax._src.lib import _jax, xla_client

from pathways_plugin.compat.patches import is_proxy, wrap

# Plain JAX reads larger inputs late as well, unless `jnp.array` was asked for a copy.
_ALWAYS_COPIED_BYTES = 2**20

# In place of a layout, this makes jit's C++ path hand an argument to Python.
_VIA_PYTHON = object()


def install() -> None:
    @wrap(xla_client, "batched_device_put")
    def put(
        original: Any, aval: Any, sharding: Any, xs: Any, devices: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if devices and is_proxy(devices[0].client):
            xs = _safe_to_send(xs)
        return original(aval, sharding, xs, devices, *args, **kwargs)

    if hasattr(_jax, "shard_args"):  # Newer than jax 0.10, and it slices numpy inputs in C++.

        @wrap(_jax, "shard_args")
        def shard(original: Any, shardings: Any, layouts: Any, how: Any, xs: Any, **kw: Any) -> Any:
            if any(is_proxy(sharding._device_assignment[0].client) for sharding in shardings):
                xs = _safe_to_send(xs)
            return original(shardings, layouts, how, xs, **kw)

    @wrap(pxla, "shard_args")
    def from_fast_path(
        original: Any, shardings: Any, layouts: Any, how: Any, xs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if len(layouts) != 1 or layouts[0] is not _VIA_PYTHON:
            return original(shardings, layouts, how, xs, *args, **kwargs)
        (sharding,), value = shardings, dtypes.canonicalize_value(xs[0])
        aval, devices = core.typeof(value), list(sharding._device_assignment)
        return [xla_client.batched_device_put(aval, sharding, [value], devices)]

    @wrap(pjit, "_get_fastpath_data")
    def fast_path(original: Any, executable: Any, tree: Any, args: Any, *rest: Any) -> Any:
        data = original(executable, tree, args, *rest)
        if data is None or not _is_one_proxy_device(data.xla_executable.local_devices()):
            return data  # On several devices, numpy inputs go through Python already.
        kept = itertools.compress([*data.const_args, *args], data.kept_var_bitvec)
        layouts = [
            _VIA_PYTHON if layout is None and _is_plain_numpy(arg) else layout
            for arg, layout in zip(kept, data.in_device_local_layouts, strict=True)
        ]
        return data._replace(in_device_local_layouts=layouts)


def _is_one_proxy_device(devices: Any) -> bool:
    return len(devices) == 1 and is_proxy(devices[0].client)


def _is_plain_numpy(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype != dtypes.float0


def _safe_to_send(values: list[Any]) -> list[Any]:
    """Replicas of one shard stay one buffer, so that they are sent once."""
    copies: dict[tuple[Any, ...], Any] = {}

    def copy(view: Any) -> Any:
        identity = len(values) > 1 and view.ctypes.data, view.shape, view.strides, view.dtype
        if identity not in copies:
            copies[identity] = view.copy("A")
        return copies[identity]

    return [copy(value) if _needs_copy(value) else value for value in values]


def _needs_copy(value: Any) -> bool:
    return isinstance(value, np.ndarray) and (
        value.nbytes <= _ALWAYS_COPIED_BYTES or not value.flags.forc or _is_inside_jnp_array()
    )


def _is_inside_jnp_array() -> bool:
    frame: types.FrameType | None = sys._getframe()
    while frame and frame.f_code is not jnp.array.__code__:
        frame = frame.f_back
    return frame is not None
