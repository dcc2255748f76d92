"""Runs `jax.experimental.buffer_callback` as a host callback, on copies of its buffers."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax._src import buffer_callback, callback
from jax._src.interpreters import mlir

from pathways_plugin.client.patches import is_proxy


class _Buffer:
    """Like JAX's `Buffer`, which only jaxlib can make."""

    def __init__(self, data: Any, writeable: bool) -> None:
        self._data = data.view()
        self._data.flags.writeable = self.writeable = writeable
        self.dtype, self.ndim, self.shape = data.dtype, data.ndim, data.shape
        self.__dlpack_device__ = data.__dlpack_device__

    def __dlpack__(self, **options: Any) -> Any:
        # numpy refuses to export a read-only array to a consumer of DLPack before 1.0.
        return (self._data if self.writeable else self._data.copy()).__dlpack__(**options)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(self._data, dtype, copy=copy)

    @property
    def __cuda_array_interface__(self) -> Any:
        raise AttributeError(
            "On a Pathways server, a buffer_callback gets copies in this process's host memory. "
            "Use np.asarray on them, or jax.ffi with `pathways serve --preload`."
        )


class _Context:
    """Like JAX's `ExecutionContext`."""

    stage = buffer_callback.ExecutionStage.EXECUTE

    def __init__(self, device_ordinal: int) -> None:
        self.device_ordinal = device_ordinal

    @property
    def stream(self) -> Any:
        raise jax.errors.JaxRuntimeError(
            "XLA FFI GPU context is not available: the stream is in the Pathways server's process."
        )


def install() -> None:
    entry = mlir._lowerings[buffer_callback.buffer_callback_p]

    def lower(ctx: Any, *operands: Any, **parameters: Any) -> Any:
        backend = ctx.module_context.backend
        rule = _as_host_callback if backend is not None and is_proxy(backend) else entry.rule
        return rule(ctx, *operands, **parameters)

    mlir.register_lowering(buffer_callback.buffer_callback_p, lower)


def _as_host_callback(ctx: Any, *operands: Any, has_side_effect: bool, **parameters: Any) -> Any:
    function: Callable[..., Any] = parameters["callback"]
    in_tree, out_tree, outputs = parameters["in_tree"], parameters["out_tree"], ctx.avals_out
    aliases = dict(parameters["input_output_aliases"])

    def call(*arguments: Any) -> Any:
        inputs, results = list(arguments), [np.zeros(o.shape, o.dtype) for o in outputs]
        for source, target in aliases.items():
            results[target][...] = inputs[source]
            inputs[source] = results[target]
        args, kwargs = in_tree.unflatten([_Buffer(value, False) for value in inputs])
        out = out_tree.unflatten([_Buffer(result, True) for result in results])
        if function(_Context(0), out, *args, **kwargs) is not None:
            raise ValueError("buffer_callback callback must not return any values.")
        return results

    return callback.emit_python_callback(
        ctx, call, None, operands, ctx.avals_in, outputs, has_side_effect=has_side_effect
    )[0]
