"""Opens and describes the server's own JAX backend."""

import contextlib
import functools
import os
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax._src import compiler, lib
from jax._src.lib import _jax, xla_client
from jax._src.lib import version as jaxlib_version

from pathways_plugin.common import config
from pathways_plugin.common.errors import SetupError
from pathways_plugin.common.specs import Attributes, Device, DType, Platform, Shape
from pathways_plugin.compat import gpu_flags, plugin_failures, proxy, settings
from pathways_plugin.protocol import extensions

JAXLIB_VERSION: str = jax.lib.__version__

# What JAX reads from a client to decide how to lower, and from a device to lay out a mesh.
_CLIENT_ATTRIBUTES = ("xla_version", "stablehlo_current_version", "pjrt_c_api_major_version",
                      "pjrt_c_api_minor_version", "serialize_with_sdy")  # fmt: skip
_DEVICE_ATTRIBUTES = ("compute_capability", "coords", "core_on_chip", "core_count", "num_cores",
                      "device_vendor", "device_memory_bytes_limit",
                      "shared_memory_per_block_optin")  # fmt: skip


def open_backend(platform: str | None, cpu_devices: int | None, as_plain_jax: bool = False) -> Any:
    """Starts the backend that plain JAX would pick. But where that would be the CPU because an
    accelerator has failed, it raises."""
    configure(platform, cpu_devices)
    wanted = jax.config.jax_platforms or ""
    try:
        with gpu_flags.while_opening(wanted), plugin_failures.recorded() as failures:
            backend = jax.devices()[0].client
    except (RuntimeError, AssertionError) as error:
        failures.append(str(error) or "this machine has none")
    else:
        is_chosen = as_plain_jax or wanted.startswith("cpu") or backend.platform != "cpu"
        if is_chosen or not failures:
            return backend
    advice = "" if as_plain_jax else " To serve CPU devices instead, give --platform cpu."
    raise SetupError(
        f"Cannot start the {repr(platform) if platform else 'default'} devices: "
        f"{'; '.join(failures).rstrip('.')}.{advice}"
    )


def configure(platform: str | None, cpu_devices: int | None) -> None:
    """Sets JAX up for a server, undoing any client's settings that this process inherited."""
    inherited = jax.config.jax_platforms or ""
    jax.config.update("jax_platforms", platform or (None if "proxy" in inherited else inherited))
    if platform or jax.config.read("jax_platform_name") == "proxy":
        jax.config.update("jax_platform_name", "")
    jax.config.update("jax_backend_target", "")
    if cpu_devices is not None:
        jax.config.update("jax_num_cpu_devices", cpu_devices)
    settings.reset_for_a_server()
    proxy.is_server = True
    _jax.set_tracebacks_enabled(False)


def show_only_first(count: int) -> None:
    """Hides all but the first of the GPUs that JAX would open. Call it before `open_backend`."""
    for name in ("jax_cuda_visible_devices", "jax_rocm_visible_devices"):
        visible = settings.value(name)
        ids = range(count) if visible == "all" else visible.split(",")[:count]
        jax.config.update(name, ",".join(map(str, ids)))


def show_all() -> None:
    """Clears JAX's choice of GPUs, once the driver's variable has chosen and renumbered them."""
    for name in ("jax_cuda_visible_devices", "jax_rocm_visible_devices"):
        jax.config.update(name, "all")


def colocated_cpus(backend: Any) -> list[Any]:
    """A CPU device for each accelerator. Without them, colocated Python would run in the client."""
    if backend.platform == "cpu":
        return []
    return list(xla_client.make_cpu_client(num_devices=backend.local_device_count()).devices())


def describe(backend: Any, cpus: Sequence[Any]) -> Platform:
    devices = tuple(_describe_device(d, i, i) for i, d in enumerate(backend.local_devices()))
    colocated = tuple(_describe_device(d, len(devices) + i, i) for i, d in enumerate(cpus))
    attributes = {
        **_attributes(backend, _CLIENT_ATTRIBUTES),
        "supports_executable_serialization": False,  # Turns JAX's own compile cache off.
    }
    if backend._raw_platform == "cuda" and lib.cuda_versions:
        attributes[extensions.CUSOLVER_ATTRIBUTE] = lib.cuda_versions.cusolver_get_version()
    return Platform(backend._raw_platform, backend.platform_version, devices, attributes, colocated)


def _describe_device(device: Any, index: int, colocation_id: int) -> Device:
    default = device.default_memory().kind
    others = [memory.kind for memory in device.addressable_memories() if memory.kind != default]
    return Device(
        id=index,
        platform=device.client._raw_platform,
        kind=device.device_kind,
        text=str(device),
        # Orbax and Tunix read a device's host from its repr, in exactly this spelling.
        description=f"{repr(device).removesuffix(')')},logical_task=0,slice_index=0)",
        memory_kinds=(default, *others),
        attributes={
            **_attributes(device, _DEVICE_ATTRIBUTES),
            "slice_index": 0,
            "virtual_task_index": 0,
            "colocation_id": colocation_id,
        },
        bytes_limit=(device.memory_stats() or {}).get("bytes_limit"),
    )


def _attributes(owner: Any, names: Sequence[str]) -> Attributes:
    return {name: getattr(owner, name) for name in names if hasattr(owner, name)}


def launches_can_starve(platform: str) -> bool:
    """Whether queueing programs on several devices can deadlock, and then abort, the process.

    Before 0.12, the CPU backend waits for room in a device's queue on the very threads that the
    queued programs need for their collectives.
    """
    return bool(platform == "cpu" and jaxlib_version < (0, 12))


def default_compile_options() -> bytes:
    """Compile options that carry this process's XLA flags and paths, and none of JAX's other
    settings: those are each client's own."""
    options, untouched = compiler.get_compile_options(1, 1), _jax.CompileOptions()
    ours, stock = (o.executable_build_options.debug_options for o in (options, untouched))
    for name in settings.debug_options_set_by_jax(options):
        setattr(ours, name, getattr(stock, name))
    return bytes(options.SerializeAsString())


def still_work() -> bool:
    """Whether a number can go to each local device and back. A full device counts as working."""
    try:
        for device in jax.local_devices():
            np.asarray(jax.device_put(np.int32(0), device))
    except (RuntimeError, ValueError) as error:
        return "RESOURCE_EXHAUSTED" in str(error)
    return True


def can_allocate(device: Any, sizes: tuple[int, ...]) -> bool:
    """Whether its allocator has blocks of those sizes now. This does not wait for the device."""
    try:
        for block in _allocating(device, sizes)():
            if block.is_ready():  # A block that has failed is ready at once.
                block.block_until_ready()
    except (RuntimeError, ValueError) as error:
        if "RESOURCE_EXHAUSTED" in str(error):
            return False
        raise
    return True


@functools.lru_cache(1024)
def _allocating(device: Any, sizes: tuple[int, ...]) -> Any:
    def allocate() -> list[Any]:
        return [jax.lax.empty((size // 256, 256), np.uint8) for size in sizes]

    return jax.jit(allocate, out_shardings=jax.sharding.make_single_device_sharding(device))


def default_layout(device: Any, dtype: DType, shape: Shape) -> str:
    return str(device.client.get_default_layout(dtype, shape, device))


def compiler_identity(backend: Any) -> bytes:
    """Everything about this machine and its libraries that shapes compiled code."""
    try:
        topology = xla_client.get_topology_for_devices(backend.local_devices())
        hardware = topology.fingerprint()
    except jax.errors.JaxRuntimeError:
        hardware = [device.device_kind for device in backend.local_devices()]
    flags = config.xla_flags_text(), os.environ.get("LIBTPU_INIT_ARGS")
    libraries = jax.lib.__version__, backend.platform_version
    return repr((libraries, hardware, _cpu_features(), flags)).encode()


def _cpu_features() -> str:
    """An accelerator's topology leaves them out, though programs also run on the CPUs beside it."""
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as lines:
        return next((line for line in lines if line.startswith(("flags", "Features"))), "")
    return os.uname().machine


# Programs launched with one id run in order on CPU, where the default id is the thread's.
set_launch_order_id = _jax.set_execution_stream_id

# jaxlib defers freeing a deleted array's host memory until its next call, or this one.
release_host_memory = _jax.collect_garbage
