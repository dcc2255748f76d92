"""Gives jaxlib a dense snapshot of each numpy input, so that the program may refill its buffer."""

import itertools
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
from jax._src import core, dtypes, pjit, tree_util
from jax._src.interpreters import pxla
from jax._src.lib import _jax, xla_client

from pathways_plugin.client.patches import is_proxy, wait_ignoring_errors, wrap

# Inputs this small are always copied. jaxlib has at most 64 uploads going, which bounds the memory.
_SMALL_BYTES = 2**20
# The budget for copies of larger inputs. Past it, one is sent in place while its caller waits.
_MAX_COPIED_BYTES = 2**26

# In place of a layout, this makes jit's C++ path hand an argument to Python.
_VIA_PYTHON = object()

_large_copies = weakref.WeakValueDictionary[int, Any]()  # Those that jaxlib is still sending.


def install_for_jit() -> None:
    """Makes jit's C++ path hand numpy arguments to `batched_device_put`, which uploads.py wraps."""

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
        return _with_numpy_via_python(original(executable, tree, args, *rest), args)

    @wrap(_jax, "pjit")
    def make_fast_path(original: Any, name: str, function: Any, slow_path: Any, *rest: Any) -> Any:
        def for_compiled(*args: Any, **kwargs: Any) -> Any:
            outputs, data, *more = slow_path(*args, **kwargs)
            flat = tree_util.dispatch_registry.flatten((args, kwargs))[0]
            return outputs, _with_numpy_via_python(data, flat), *more

        # Only a `Compiled` has no function. It does not go through `_get_fastpath_data`.
        return original(name, function, for_compiled if function is None else slow_path, *rest)


def _with_numpy_via_python(data: Any, args: Any) -> Any:
    """`data` is JAX's recipe for the C++ path to repeat a call with arguments like these."""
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
    """Scalars count too, as jit's cache has one entry for a scalar and a later 0-d array."""
    return isinstance(value, np.ndarray | np.generic) and value.dtype != dtypes.float0


def put_snapshots(
    values: list[Any], put: Callable[[list[Any]], Any], arrays_of: Callable[[Any], list[Any]]
) -> Any:
    """Calls `put` with a snapshot in place of each numpy array, and gives its result. `arrays_of`
    picks the uploaded arrays from that result, in case they have to be waited for."""
    snapshots: dict[tuple[Any, ...], Any] = {}  # Replicas of a shard stay one buffer, sent once.
    must_wait = False

    def prepare(view: Any) -> Any:
        nonlocal must_wait
        identity = len(values) > 1 and view.ctypes.data, view.shape, view.strides, view.dtype
        if identity not in snapshots:
            if view.nbytes <= _SMALL_BYTES:
                snapshots[identity] = view.copy("A")
            elif _has_room_to_copy(view.nbytes):
                copy = snapshots[identity] = view.copy("A")
                _large_copies[id(copy)] = copy
            else:
                must_wait = True
                snapshots[identity] = view if view.flags.forc else view.copy("A")
        return snapshots[identity]

    result = put([prepare(value) if isinstance(value, np.ndarray) else value for value in values])
    if must_wait:
        for array in arrays_of(result):
            wait_ignoring_errors(array)
    return result


def _has_room_to_copy(size: int) -> bool:
    _jax.collect_garbage()  # jaxlib holds the copies that it has sent until this is called.
    return size + sum(copy.nbytes for copy in list(_large_copies.values())) <= _MAX_COPIED_BYTES
