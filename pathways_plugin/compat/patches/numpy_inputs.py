"""Any numpy input, with its contents as of the call.

Upstream limits: the proxy client refuses a stride that is zero, negative or no multiple of the item
size, and sends a view's gaps along with its data. It also reads the memory after the call has
returned, so a program that refills its buffer, which is safe on plain JAX, would send the wrong
batch.
"""

import contextlib
import itertools
import weakref
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax._src import core, dtypes, pjit, tree_util
from jax._src.interpreters import pxla
from jax._src.lib import _jax, xla_client

from pathways_plugin.compat.patches import is_proxy, wrap

# jaxlib keeps at most 64 uploads going, which bounds the copies of inputs as small as this.
_SMALL_BYTES = 2**20
# Of copies of larger ones. An input that does not fit is sent in place, while its caller waits.
_MAX_COPIED_BYTES = 2**26

# In place of a layout, this makes jit's C++ path hand an argument to Python.
_VIA_PYTHON = object()

_large_copies = weakref.WeakValueDictionary[int, Any]()  # Those that jaxlib is still sending.


def install() -> None:
    @wrap(xla_client, "batched_device_put")
    def put(
        original: Any, aval: Any, sharding: Any, xs: Any, devices: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if devices and is_proxy(devices[0].client):
            return _send(
                xs,
                lambda safe: original(aval, sharding, safe, devices, *args, **kwargs),
                lambda array: [array],
            )
        return original(aval, sharding, xs, devices, *args, **kwargs)

    if hasattr(_jax, "shard_args"):  # Newer than jax 0.10, and it slices numpy inputs in C++.

        @wrap(_jax, "shard_args")
        def shard(original: Any, shardings: Any, layouts: Any, how: Any, xs: Any, **kw: Any) -> Any:
            if any(is_proxy(sharding._device_assignment[0].client) for sharding in shardings):
                uploaded = [isinstance(x, np.ndarray) for x in xs]
                return _send(
                    xs,
                    lambda safe: original(shardings, layouts, how, safe, **kw),
                    lambda arrays: list(itertools.compress(arrays, uploaded)),
                )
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
        return _with_numpy_via_python(original(executable, tree, args, *rest), args)

    @wrap(_jax, "pjit")
    def make_fast_path(original: Any, name: str, function: Any, slow_path: Any, *rest: Any) -> Any:
        def for_compiled(*args: Any, **kwargs: Any) -> Any:
            outputs, data, *more = slow_path(*args, **kwargs)
            flat = tree_util.dispatch_registry.flatten((args, kwargs))[0]
            return outputs, _with_numpy_via_python(data, flat), *more

        # Only a `Compiled` has no function.
        return original(name, function, for_compiled if function is None else slow_path, *rest)


def _with_numpy_via_python(data: Any, args: Any) -> Any:
    """`data` tells the C++ path how to repeat a call with arguments like these."""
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
    """A scalar too: jit's C++ path takes a later array of no dimensions for the same call."""
    return isinstance(value, np.ndarray | np.generic) and value.dtype != dtypes.float0


def _send(
    values: list[Any], put: Callable[[list[Any]], Any], arrays_of: Callable[[Any], list[Any]]
) -> Any:
    """Gives the result of `put`, by which time the program may change its buffers. `arrays_of`
    picks the arrays that were uploaded from that result."""
    safe: dict[tuple[Any, ...], Any] = {}  # Replicas of one shard stay one buffer, sent once.
    must_wait = False

    def prepare(view: Any) -> Any:
        nonlocal must_wait
        identity = len(values) > 1 and view.ctypes.data, view.shape, view.strides, view.dtype
        if identity not in safe:
            if view.nbytes <= _SMALL_BYTES:
                safe[identity] = view.copy("A")
            elif _has_room_to_copy(view.nbytes):
                copy = safe[identity] = view.copy("A")
                _large_copies[id(copy)] = copy
            else:
                must_wait = True
                safe[identity] = view if view.flags.forc else view.copy("A")
        return safe[identity]

    result = put([prepare(value) if isinstance(value, np.ndarray) else value for value in values])
    if must_wait:
        for array in arrays_of(result):
            with contextlib.suppress(jax.errors.JaxRuntimeError):  # Reading it reports that.
                array.block_until_ready()
    return result


def _has_room_to_copy(size: int) -> bool:
    _jax.collect_garbage()  # jaxlib lets go of what it has sent only now.
    return size + sum(copy.nbytes for copy in list(_large_copies.values())) <= _MAX_COPIED_BYTES
