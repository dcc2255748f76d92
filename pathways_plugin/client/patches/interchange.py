"""DLPack and the buffer protocol, by copying, and clear errors for what needs a pointer."""

import sys
from typing import Any

import jax
import numpy as np
from jax._src.array import ArrayImpl
from jax._src.lib import _jax, xla_client
from jax._src.typing import DLDeviceType

from pathways_plugin.client.patches import is_proxy, is_proxy_array, wrap
from pathways_plugin.client.patches.platforms import local_cpu

_ELSEWHERE = "The array lives in the Pathways server's process"
_BUFFER_ERROR = "_pathways_buffer_error"


def install_dlpack_export() -> None:
    @wrap(ArrayImpl, "__dlpack_device__")
    def device_of(original: Any, self: Any) -> Any:
        return (DLDeviceType.kDLCPU, 0) if _is_exportable(self) else original(self)

    @wrap(ArrayImpl, "__dlpack__")
    def export(original: Any, self: Any, **options: Any) -> Any:
        if not _is_exportable(self):
            return original(self, **options)
        if options.get("copy") is False:
            raise BufferError(f"{_ELSEWHERE}, so DLPack has to copy it. Leave out copy=False.")
        if (options.get("dl_device") or (DLDeviceType.kDLCPU,))[0] != DLDeviceType.kDLCPU:
            raise BufferError(f"{_ELSEWHERE}, and DLPack can bring it only to this one's CPU.")
        with jax.enable_x64(True):  # A private copy, as the consumer may write to it.
            copy = jax.device_put(np.array(self), local_cpu())
        return original(copy, max_version=options.get("max_version"))


def install_dlpack_import() -> None:
    """Patches what `from_dlpack` calls. As a program's first JAX call, that function itself is
    already running by the time that we are installed."""

    @wrap(_jax.Client, "device_from_local_hardware_id")
    def device_numbered(original: Any, self: Any, number: int) -> Any:
        return self.devices()[number] if is_proxy(self) else original(self, number)

    @wrap(_jax.Device, "get_stream_for_external_ready_events")
    def stream_of(original: Any, self: Any) -> Any:
        if not is_proxy(self.client):
            return original(self)
        if self.platform != "cpu":
            raise BufferError(
                f"DLPack cannot hand this process's {self.platform} memory to the Pathways server. "
                "Copy the tensor to the CPU first."
            )
        return None

    @wrap(_jax, "dlpack_managed_tensor_to_buffer")
    def adopt(original: Any, capsule: Any, device: Any, stream: Any, copy: Any, *rest: Any) -> Any:
        if not is_proxy(device.client):
            return original(capsule, device, stream, copy, *rest)
        if copy is False:
            raise ValueError(
                "Sending an array to the Pathways server copies it. Leave out copy=False."
            )
        local = original(capsule, local_cpu(), stream, copy, *rest)
        with jax.enable_x64(True):
            return jax.device_put(np.array(local), device)


def _is_exportable(array: Any) -> bool:
    return array.sharding.num_devices == 1 and is_proxy_array(array)


def install_buffer_protocol() -> None:
    """`memoryview(x)` on a CPU server, as on plain JAX's CPU. Only C can offer it before 3.12.

    numpy tries this protocol first, and swallows whatever it raises, even a KeyboardInterrupt. The
    next thing that it tries is `__array_struct__`, so the error is saved and raised again there.
    """
    if sys.version_info < (3, 12):
        return

    stock_buffer = ArrayImpl.__buffer__

    def buffer(self: Any, flags: int) -> Any:
        self.__dict__.pop(_BUFFER_ERROR, None)  # Left by a caller other than numpy.
        try:
            if is_proxy_array(self):
                return _buffer(self, flags)
        except BufferError:
            raise
        except BaseException as error:
            self.__dict__[_BUFFER_ERROR] = error
            raise
        return stock_buffer(self, flags)

    def raise_saved_error(self: Any) -> Any:
        raise self.__dict__.pop(_BUFFER_ERROR, None) or AttributeError("__array_struct__")

    ArrayImpl.__buffer__, ArrayImpl.__array_struct__ = buffer, property(raise_saved_error)


def _buffer(array: Any, flags: int) -> Any:
    array._check_if_deleted()
    if array.platform() != "cpu" or array.sharding.num_devices > 1:
        raise BufferError("The buffer protocol is only for arrays on a single CPU device.")
    if array.dtype.isbuiltin != 1 or array.dtype.hasobject:
        # Every np.asarray of such an array passes here, so this has to be cheap.
        name = _xla_name(array.dtype)
        raise BufferError(
            f"Buffers of type {name} are not supported by the Python buffer protocol."
        )
    return array._value.__buffer__(flags)


def _xla_name(dtype: Any) -> str:
    if dtype.hasobject:
        return "STRING"
    return str(xla_client.Shape.scalar_shape(dtype)).removesuffix("[]").upper()


def install_pointer_errors() -> None:
    @wrap(ArrayImpl, "unsafe_buffer_pointer")
    def pointer(original: Any, self: Any) -> Any:
        if is_proxy_array(self):
            raise NotImplementedError(
                f"{_ELSEWHERE}, so it has no address in this one. Use np.asarray(x) or DLPack for "
                "a copy, or jax.ffi with `pathways serve --preload` to run native code on it."
            )
        return original(self)

    cuda_interface = ArrayImpl.__cuda_array_interface__

    def cuda_interface_of(self: Any) -> Any:
        if is_proxy_array(self):  # Libraries probe for it with hasattr.
            raise AttributeError(f"{_ELSEWHERE}, so it has no __cuda_array_interface__.")
        return cuda_interface.__get__(self)

    ArrayImpl.__cuda_array_interface__ = property(cuda_interface_of)
