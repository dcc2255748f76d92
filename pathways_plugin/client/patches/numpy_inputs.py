"""Gives jaxlib a dense snapshot of each numpy input, so that the program may refill its buffer."""

import dataclasses
import functools
import itertools
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np
from jax._src import core, dtypes, pjit, tree_util
from jax._src.interpreters import pxla
from jax._src.lib import _jax, xla_client

from pathways_plugin.client import progress
from pathways_plugin.client.patches import is_proxy, wait_ignoring_errors, wrap
from pathways_plugin.client.patches.prefetching import read_ahead
from pathways_plugin.compat.plugin_executable import client_of

# Inputs this small are always copied. jaxlib has at most 64 uploads going, which bounds the memory.
_SMALL_BYTES = 2**20
# The budget for copies of larger inputs. Past it, one is sent in place while its caller waits.
_MAX_COPIED_BYTES = 2**26

_WIDE_DTYPES = np.float64, np.int64, np.uint64, np.complex128

_large_copies = weakref.WeakValueDictionary[int, Any]()  # Those that jaxlib is still sending.


@dataclasses.dataclass(frozen=True)
class _ViaPython:
    """In place of a layout, this makes jit's C++ path hand an argument to Python."""

    size: int  # A call's first such argument has the bytes of them all, and the others 0.


def install_for_jit() -> None:
    """Makes jit's C++ path hand numpy arguments to `batched_device_put`, which uploads.py wraps."""

    @wrap(pxla, "shard_args")
    def shard_args(
        original: Any, shardings: Any, layouts: Any, how: Any, xs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if len(layouts) == 1 and type(marker := layouts[0]) is _ViaPython:
            if bar := progress.bar:
                with bar.uploading(marker.size, read_ahead.version):
                    return _from_fast_path(original, shardings[0], how, xs[0])
            return _from_fast_path(original, shardings[0], how, xs[0])
        if (bar := progress.bar) and (size := _bytes_to_upload(xs, shardings)):
            with bar.uploading(size, read_ahead.version):
                return original(shardings, layouts, how, xs, *args, **kwargs)
        return original(shardings, layouts, how, xs, *args, **kwargs)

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


def _from_fast_path(shard_args: Any, sharding: Any, how: Any, argument: Any) -> Any:
    if len(devices := list(sharding._device_assignment)) > 1:
        return shard_args([sharding], [None], how, [argument])
    value = dtypes.canonicalize_value(argument)
    return [xla_client.batched_device_put(core.typeof(value), sharding, [value], devices)]


def _with_numpy_via_python(data: Any, args: Any) -> Any:
    """`data` is JAX's recipe for the C++ path to repeat a call with arguments like these."""
    devices = data.xla_executable.local_devices() if data else []
    # On several devices, numpy inputs go through Python already. Only the bar needs the marker.
    if not (devices and is_proxy(devices[0].client) and (len(devices) == 1 or progress.bar)):
        return data
    kept = list(itertools.compress([*data.const_args, *args], data.kept_var_bitvec))
    layouts = list(data.in_device_local_layouts)
    marked = [i for i, arg in enumerate(kept) if layouts[i] is None and _is_plain_numpy(arg)]
    for i in marked:
        layouts[i] = _ViaPython(sum(_bytes_of(kept[j]) for j in marked) if i == marked[0] else 0)
    return data._replace(in_device_local_layouts=layouts)


def with_progress(put: Callable[..., Any]) -> Callable[..., Any]:
    """Has the bar count what reaches our `batched_device_put` by itself, as the shards of
    `jax.make_array_from_callback` do."""

    @functools.wraps(put)
    def counted(original: Any, aval: Any, sharding: Any, xs: Any, *args: Any, **kwargs: Any) -> Any:
        if (bar := progress.bar) and _bytes_to_upload(xs, [sharding]):
            with bar.uploading(aval.size * aval.dtype.itemsize, read_ahead.version):
                return put(original, aval, sharding, xs, *args, **kwargs)
        return put(original, aval, sharding, xs, *args, **kwargs)

    return counted if progress.bar else put


def _bytes_to_upload(values: Iterable[Any], shardings: Iterable[Any]) -> int:
    return sum(
        _bytes_of(value)
        for value, sharding in zip(values, shardings, strict=False)
        if isinstance(value, np.ndarray) and is_proxy(client_of(sharding))
    )


def _bytes_of(value: Any) -> int:
    """Of a numpy input as it travels, which is in 32 bits unless jax_enable_x64 is on."""
    is_narrowed = value.dtype in _WIDE_DTYPES and not jax.config.jax_enable_x64
    return int(value.nbytes) // (2 if is_narrowed else 1)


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
