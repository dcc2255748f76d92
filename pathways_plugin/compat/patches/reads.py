"""Sends `np.asarray(x)`, `float(x)` and their kin down our faster path.

Upstream limit: the proxy client's read is three calls, two of them on threads of their own.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax._src import util
from jax._src.array import ArrayImpl

from pathways_plugin.compat import proxy
from pathways_plugin.compat.patches import wrap
from pathways_plugin.errors import StatusError

_PREFETCHED = "_pathways_prefetched"


def install(reads_of: Callable[[Any], Any]) -> None:
    stock_value = ArrayImpl._value.fget
    compiled = util.cache(trace_context_in_key=False)(proxy.compile_plugin_program)

    def value(self: Any) -> Any:
        if self._npy_value is None:
            devices = self.sharding._device_assignment
            client = devices[0].client
            if (reads := reads_of(client)) and _suits_us(self, client):
                self._check_if_deleted()
                try:
                    result = reads.read(
                        self,
                        [device.id for device in devices],
                        lambda text: compiled(client, text).execute_sharded([self]),
                    )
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
        and array.dtype.kind != "T"
        and array.nbytes
        and not (guarded and client.platform != "cpu")
    )
