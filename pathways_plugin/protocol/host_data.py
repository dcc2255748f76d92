"""Array contents as host buffers: strided memory, or a list of strings."""

import math
from collections.abc import Sequence

import numpy as np

from pathways_plugin.common.errors import Code, StatusError, invalid
from pathways_plugin.common.specs import STRING, TOKEN, DType, HostArray, Shape, aligned_bytes
from pathways_plugin.protocol import messages

Bytes = bytes | memoryview

_SMALL_BYTES = 2**12  # Copying so few takes less time than aligning them.


def new_buffer(size: int) -> memoryview:
    try:
        return aligned_bytes(size) if size > _SMALL_BYTES else memoryview(bytearray(size))
    except (MemoryError, ValueError):
        message = f"The server has no host memory for an upload of {size} bytes."
        raise StatusError(Code.RESOURCE_EXHAUSTED, message) from None


def from_buffer(data: Bytes, dtype: DType, shape: Shape, strides: Sequence[int] = ()) -> HostArray:
    """A view of `data`. With strides it runs from the first element to the last, gaps included."""
    count = math.prod(shape)
    if dtype == TOKEN:
        return np.zeros(0, np.bool_)  # What JAX itself passes for a token.
    if dtype == STRING:
        strings = messages.StringArrayContents.FromString(bytes(data)).strings
        if len(strings) != count:
            raise invalid(f"The shape {list(shape)} needs {count} strings, got {len(strings)}.")
        return np.array([string.decode() for string in strings], STRING).reshape(shape)
    steps = _checked_strides(dtype, shape, strides) if strides and count else None
    if steps is None:
        size = count * dtype.itemsize
    else:
        size = dtype.itemsize + sum(step * (n - 1) for step, n in zip(steps, shape, strict=True))
    if len(data) != size:
        raise invalid(f"{dtype.name}{list(shape)} needs {size} bytes, but {len(data)} were sent.")
    return np.ndarray(shape, dtype, data, strides=steps)


def to_buffer(value: HostArray, strides: Sequence[int] = ()) -> Bytes:
    """The dense bytes of `value`, with its axes in the order that `strides` implies."""
    if value.dtype == STRING:
        strings = [string.encode() for string in value.flat]
        return bytes(messages.StringArrayContents(strings=strings).SerializeToString())
    if strides and value.size:
        steps = _checked_strides(value.dtype, value.shape, strides)
        axes = sorted(range(value.ndim), key=lambda axis: -steps[axis])
        value = np.ascontiguousarray(value.transpose(axes))
        wanted = zip(axes, value.shape, value.strides, strict=True)
        if any(n > 1 and steps[axis] != step for axis, n, step in wanted):
            raise StatusError(Code.UNIMPLEMENTED, f"A download cannot have gaps: {list(strides)}.")
    return value.ravel().view(np.uint8).data


def _checked_strides(dtype: DType, shape: Shape, strides: Sequence[int]) -> list[int]:
    if len(strides) == len(shape):
        # The stride of an axis of length 1 is never used, and clients send anything there.
        steps = [dtype.itemsize if n == 1 else s for s, n in zip(strides, shape, strict=True)]
        if all(step > 0 and step % dtype.itemsize == 0 for step in steps):
            return steps
    raise invalid(f"The strides {list(strides)} do not fit {dtype.name}{list(shape)}.")
