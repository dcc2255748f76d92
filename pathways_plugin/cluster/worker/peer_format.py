"""The bytes between two workers. They are not encrypted, so they hold no secret and no pickle.

The listener sends a random challenge. The caller answers with its rank and an HMAC under the job's
secret. Messages then go one way. Each is a header's size, that header in JSON, and then an array's
dense bytes if the header gives a dtype and a shape.
"""

import hmac
import json
import math
from collections.abc import Hashable
from typing import Any, BinaryIO

import numpy as np

from pathways_plugin.common.errors import Code, StatusError
from pathways_plugin.common.specs import STRING, HostArray, aligned_bytes
from pathways_plugin.protocol import arrays

Value = HostArray | StatusError | None

CHALLENGE_BYTES = 16
_NUMBER_BYTES, _DIGEST_BYTES = 4, 32
ANSWER_BYTES = _NUMBER_BYTES + _DIGEST_BYTES


def answer(secret: bytes, challenge: bytes, caller: int, listener: int) -> bytes:
    ranks = caller.to_bytes(_NUMBER_BYTES) + listener.to_bytes(_NUMBER_BYTES)
    return ranks[:_NUMBER_BYTES] + hmac.digest(secret, challenge + ranks, "sha256")


def caller_of(given: bytes, secret: bytes, challenge: bytes, listener: int) -> int | None:
    """None unless that is the right answer."""
    caller = int.from_bytes(given[:_NUMBER_BYTES])
    return (
        caller if hmac.compare_digest(given, answer(secret, challenge, caller, listener)) else None
    )


def encode(key: Hashable, value: Value) -> list[bytes | memoryview]:
    """`key` is a tuple of numbers and strings."""
    header: dict[str, Any] = {"key": key}
    data: bytes | memoryview = b""
    if isinstance(value, StatusError):
        header |= {"code": value.code, "message": value.message}
    elif value is not None and value.dtype.hasobject:
        header |= {"strings": value.ravel().tolist(), "shape": value.shape}
    elif value is not None:
        header |= {"dtype": value.dtype.name, "shape": value.shape}
        data = np.ascontiguousarray(value).reshape(-1).view(np.uint8).data
    text = json.dumps(header).encode()
    return [len(text).to_bytes(_NUMBER_BYTES) + text, data]


def read(stream: BinaryIO) -> tuple[Hashable, Value] | None:
    """None at the stream's end. Raises OSError for anything but a whole message."""
    if not (size := stream.read(_NUMBER_BYTES)):
        return None
    try:
        header = json.loads(stream.read(int.from_bytes(size)))
        hash(key := tuple(header["key"]))
        return key, _value(header, stream)
    except (ValueError, TypeError, LookupError, RecursionError, MemoryError, StatusError) as error:
        raise OSError(f"it sent a damaged message ({error!r:.100})") from None


def _value(header: dict[str, Any], stream: Any) -> Value:
    if "code" in header:
        return StatusError(Code(header["code"]), str(header["message"]))
    if "shape" not in header:
        return None
    shape = arrays.checked_shape(header["shape"])
    if "strings" in header:
        return np.array(header["strings"], STRING).reshape(shape)
    if (dtype := arrays.dtype_with_name(header["dtype"])).hasobject:  # Its bytes would be pointers.
        raise TypeError(dtype)
    data = aligned_bytes(math.prod(shape) * dtype.itemsize)
    if stream.readinto(data) != len(data):
        raise OSError("its connection closed in the middle of an array")
    return np.ndarray(shape, dtype, data)
