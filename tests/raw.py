"""Requests built by hand, for what jaxlib's client would never send."""

import jax
import numpy as np
from jax._src import compiler
from jax._src.interpreters import mlir
from jax._src.lib import _jax
from jax._src.lib.mlir.dialects import hlo

from pathways_plugin.common.specs import ArraySpec
from pathways_plugin.protocol import arrays, messages

FLOAT = np.dtype(np.float32)
VERSION = {"protocol_version": 25, "ifrt_serdes_version_number": 3}


def request(op_id, kind, context=0, **fields):
    metadata = {"op_id": op_id, "user_context_id": context}
    return messages.Request(request_metadata=metadata, **{f"{kind}_request": fields})


def session_metadata(token):
    data = {"attributes": {"token": {"string_value": token.encode()}}}
    return messages.SessionMetadata(version=VERSION, initialization_data=data).SerializeToString()


def spec(shape, devices=(0,), dtype=FLOAT, tiling=b"", memory_kind="device"):
    """The three fields that describe an array."""
    described = ArraySpec(dtype, shape, shape, devices, memory_kind, tiling)
    return {
        "dtype": messages.DType(kind=arrays.dtype_kind(dtype)).SerializeToString(),
        "shape": messages.Shape(dims=shape).SerializeToString(),
        "sharding": arrays.sharding_message(described).SerializeToString(),
    }


def tiles(*counts):
    order = {"iota_reshape_dims": [int(np.prod(counts))], "iota_transpose_perm": [0]}
    return messages.OpSharding(
        type=3, tile_assignment_dimensions=counts, **order
    ).SerializeToString()


def compile_fields(function, *shapes, donate=()):
    """For a program on device 0."""
    arguments = [jax.ShapeDtypeStruct(shape, FLOAT) for shape in shapes]
    traced = jax.jit(function, donate_argnums=donate).trace(*arguments)
    module = mlir.module_to_bytecode(traced.lower(lowering_platforms=("cpu",)).compiler_ir())
    artifact = _jax.mlir.serialize_portable_artifact(module, hlo.get_current_version(), True)
    options = messages.CompileOptions.FromString(
        compiler.get_compile_options(1, 1).SerializeAsString()
    )
    return {
        "program": {"type_name": "xla::ifrt::XlaProgram", "data": artifact},
        "compile_options": {
            "type_name": "xla::ifrt::XlaCompileOptions",
            "data": messages.XlaCompileOptions(compile_options=options).SerializeToString(),
        },
    }
