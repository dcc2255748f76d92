"""Reads arrays for `np.asarray(x)`, `float(x)` and the like on a transfer stream."""

from typing import Any

import jax
import numpy as np
from jax._src.array import ArrayImpl

from pathways_plugin.client import servers
from pathways_plugin.common.errors import StatusError
from pathways_plugin.compat.patches import wrap
from pathways_plugin.compat.plugin_executable import (
    PluginExecutable,
    cache_programs,
    client_of,
    device_ids,
)
from pathways_plugin.transfers.client import TransferStream

_PREFETCHED = "_pathways_prefetched"


def install() -> None:
    stock_value = ArrayImpl._value.fget

    def value(self: Any) -> Any:
        if self._npy_value is None:
            client = client_of(self.sharding)
            if (server := servers.of(client)) and _suits_a_stream(self, client):
                self._check_if_deleted()
                result = np.empty(self.shape, self.dtype)
                try:
                    with server.streams.borrow() as stream:
                        program = _read_program(client, stream, device_ids(self.sharding))
                        stream.read(result, lambda: program.start(self))
                except StatusError as error:
                    raise jax.errors.JaxRuntimeError(str(error)) from None
                result.flags.writeable = False
                self._npy_value = result
        return stock_value(self)

    @wrap(ArrayImpl, "copy_to_host_async")
    def copy_to_host_async(original: Any, self: Any) -> Any:
        self.__dict__[_PREFETCHED] = True
        return original(self)

    ArrayImpl._value = property(value)


@cache_programs
def _read_program(
    client: Any, stream: TransferStream, devices: tuple[int, ...]
) -> PluginExecutable:
    return PluginExecutable(client, stream.read_program(devices))


def _suits_a_stream(array: Any, client: Any) -> bool:
    # jaxlib enforces the transfer guard. Plain JAX does not apply it to reads from a CPU.
    guarded = jax.config.jax_transfer_guard_device_to_host not in (None, "allow")
    return bool(
        array.is_fully_replicated  # jaxlib reads a split array's tiles in parallel.
        and _PREFETCHED not in array.__dict__  # jaxlib is reading it already.
        and not array.dtype.hasobject
        and array.nbytes
        and not (guarded and client.platform != "cpu")
    )
