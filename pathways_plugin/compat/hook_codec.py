"""The arguments and results of compiler hooks, as JSON, because nothing is ever unpickled."""

import base64
import json
from typing import Any

from jax._src.lib import xla_client

from pathways_plugin.common.specs import dtype_named

INSPECT, PROPAGATE, PARTITION, INFER = "inspect", "propagate", "partition", "infer"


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
