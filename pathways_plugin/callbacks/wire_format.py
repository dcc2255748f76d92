"""The arguments and results of host callbacks."""

from collections.abc import Sequence
from typing import Any

from pathways_plugin.common.specs import TOKEN, HostArray
from pathways_plugin.protocol import arrays, host_data, messages


def dump_values(values: Sequence[HostArray | None]) -> list[Any]:
    """None stands for a token."""
    return [
        messages.HostValue(dtype_kind=arrays.dtype_kind(TOKEN))
        if value is None
        else messages.HostValue(
            dtype_kind=arrays.dtype_kind(value.dtype),
            dims=value.shape,
            data=bytes(host_data.to_buffer(value)),
        )
        for value in values
    ]


def load_values(values: Sequence[Any]) -> list[HostArray | None]:
    def load(value: Any) -> HostArray | None:
        dtype = arrays.dtype_of_kind(value.dtype_kind)
        if dtype == TOKEN:
            return None
        return host_data.from_buffer(value.data, dtype, arrays.checked_shape(value.dims))

    return [load(value) for value in values]
