"""Sends `np.asarray(x)`, `float(x)` and their kin down a lane.

Upstream limit: the proxy client's read is three calls, two of them on threads of their own.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax._src import util
from jax._src.array import ArrayImpl

from pathways_plugin.common.errors import StatusError
from pathways_plugin.compat.patches import wrap
from pathways_plugin.compat.plugin_executable import PluginExecutable, client_of, device_ids

_PREFETCHED = "_pathways_prefetched"


def install(lanes_of: Callable[[Any], Any]) -> None:
    stock_value = ArrayImpl._value.fget

    @util.cache(trace_context_in_key=False)
    def program(client: Any, lane: Any, devices: tuple[int, ...]) -> PluginExecutable:
        return PluginExecutable(client, lane.read_program(devices))

    def value(self: Any) -> Any:
        if self._npy_value is None:
            client = client_of(self.sharding)
            if (lanes := lanes_of(client)) and _suits_us(self, client):
                self._check_if_deleted()
                result = np.empty(self.shape, self.dtype)
                try:
                    with lanes.borrow() as lane:
                        read = program(client, lane, device_ids(self.sharding))
                        lane.read(result, lambda: read.start(self))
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


def _suits_us(array: Any, client: Any) -> bool:
    """jaxlib keeps what it has begun, reads the tiles of a split array at once, and has the
    transfer guard, which plain JAX does not apply on CPU."""
    guarded = jax.config.jax_transfer_guard_device_to_host not in (None, "allow")
    return bool(
        array.is_fully_replicated
        and _PREFETCHED not in array.__dict__
        and not array.dtype.hasobject
        and array.nbytes
        and not (guarded and client.platform != "cpu")
    )
