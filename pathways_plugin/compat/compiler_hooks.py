"""Calls of compiler hooks: the client's functions that XLA needs while it partitions a program.

They come from `custom_partitioning` and `inspect_array_sharding`. Their arguments and results
travel as JSON, since a pickle would let either side run code in the other.
"""

import base64
import json
import weakref
from collections.abc import Callable
from typing import Any

from jax._src.lib import xla_client

from pathways_plugin.common.specs import dtype_named

INSPECT, PROPAGATE, PARTITION, INFER = "inspect", "propagate", "partition", "infer"

# The client's `inspect_array_sharding` functions, by the address that the program names them by.
inspectors = weakref.WeakValueDictionary[bytes, Callable[..., Any]]()


def run(name: str, data: bytes) -> bytes:
    """Runs a hook in the client, when the server asks."""
    from jax._src import custom_partitioning

    *arguments, key = load(data)
    if name == INSPECT:
        inspectors[key](*arguments)
        return dump(None)
    hook = {
        PROPAGATE: custom_partitioning._custom_partitioning_propagate_user_sharding,
        PARTITION: custom_partitioning._custom_partitioning_partition,
        INFER: custom_partitioning._custom_partitioning_infer_sharding_from_operands,
    }[name]
    return dump(hook(*arguments, key))


def dump(value: Any) -> bytes:
    return json.dumps(value, default=_to_json).encode()


def load(data: bytes) -> Any:
    return json.loads(data, object_hook=_from_json)


def _to_json(value: Any) -> dict[str, Any]:
    if isinstance(value, bytes):
        return {"bytes": base64.b64encode(value).decode()}
    if isinstance(value, xla_client.HloSharding):
        return {"sharding": value.to_proto().SerializeToString()}
    if value.is_tuple():
        return {"tuple_shape": value.tuple_shapes()}
    return {"array_shape": [value.numpy_dtype().name, value.dimensions()]}


def _from_json(tagged: dict[str, Any]) -> Any:
    ((tag, value),) = tagged.items()
    if tag == "bytes":
        return base64.b64decode(value)
    if tag == "sharding":
        proto = xla_client.OpSharding()
        proto.ParseFromString(value)
        return xla_client.HloSharding.from_proto(proto)
    if tag == "tuple_shape":
        return xla_client.Shape.tuple_shape(value)
    return xla_client.Shape.array_shape(dtype_named(value[0]), value[1])
