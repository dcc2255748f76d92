"""The programs that copy shards from some devices to others, with a replica on each device."""

from collections.abc import Iterable

import jax
import numpy as np
from jax._src.lib import _jax, xla_client

from pathways_plugin.common.specs import DType, Shape


def can_carry(dtype: DType) -> bool:
    """Integers and floats of whole bytes."""
    is_real = any(jax.dtypes.issubdtype(dtype, kind) for kind in (np.integer, np.floating))
    return is_real and jax.dtypes.itemsize_bits(dtype) == 8 * dtype.itemsize


def permute(dtype: DType, shape: Shape, pairs: Iterable[tuple[int, int]]) -> bytes:
    """Each pair is the replica that sends its argument, and the one that gives it as its result.
    The data travels as integers, as XLA may convert floats and so change a NaN's bits."""
    own, bits = _type(dtype, shape), _type(np.dtype(f"u{dtype.itemsize}"), shape)
    listed = ",".join(f"{{{sender},{receiver}}}" for sender, receiver in pairs)
    return _module(f"""
        HloModule pathways_copy
        ENTRY main {{
          shard = {own} parameter(0)
          sent = {bits} bitcast-convert(shard)
          received = {bits} collective-permute(sent), source_target_pairs={{{listed}}}
          ROOT result = {own} bitcast-convert(received)
        }}""")


def zeros(dtype: DType, shape: Shape) -> bytes:
    return _module(f"""
        HloModule pathways_zeros
        ENTRY main {{
          zero = {_type(dtype, ())} constant(0)
          ROOT result = {_type(dtype, shape)} broadcast(zero), dimensions={{}}
        }}""")


def options(defaults: bytes, replicas: int) -> bytes:
    parsed = _jax.CompileOptions.ParseFromString(defaults)
    parsed.num_replicas = replicas
    return bytes(parsed.SerializeAsString())


def _type(dtype: DType, shape: Shape) -> str:
    return str(xla_client.Shape.array_shape(dtype, shape))


def _module(text: str) -> bytes:
    proto = xla_client.hlo.hlo_module_from_text(text).as_serialized_hlo_module_proto()
    return str(_jax.mlir.xla_computation_to_mlir_module(xla_client.XlaComputation(proto))).encode()
