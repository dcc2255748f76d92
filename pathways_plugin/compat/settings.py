"""JAX's settings that act where the devices and the compiler are, and so not in the client.

All the others act while JAX traces and lowers a program, or travel in its compile options.
"""

import os
import re
from collections.abc import Mapping
from typing import Any

import jax
from jax._src import distributed
from jax._src.lib import _jax

CLIENT_OPTIONS = "jax_pjrt_client_create_options"
# What JAX reads as it opens devices, with its defaults. A test compares this with JAX's own flags.
DEVICE_DEFAULTS: dict[str, Any] = {
    "jax_num_cpu_devices": -1,
    "jax_cuda_visible_devices": "all",
    "jax_rocm_visible_devices": "all",
    "jax_oneapi_visible_devices": "all",
    CLIENT_OPTIONS: None,
    "jax_mock_gpu_topology": "",
    "mock_num_gpu_processes": 0,
}

# Guards and debugging aids that are meant for a program, and would stop a server that inherited
# them from the program's environment.
_SERVER_VALUES: dict[str, Any] = {
    "jax_enable_x64": True,  # Or 64-bit uploads would be narrowed.
    "jax_transfer_guard": "allow",
    "jax_array_garbage_collection_guard": "allow",
    **dict.fromkeys(("jax_debug_nans", "jax_debug_infs", "jax_enable_checks"), False),
    **dict.fromkeys(("jax_disable_jit", "jax_no_tracing", "jax_no_execution"), False),
    **dict.fromkeys(("jax_thread_guard", "jax_debug_leaked_clients_on_clear_backends"), False),
}

# XLA's options for paths and caches, which mean nothing on another machine.
_LOCAL_OPTION = re.compile("_(dir|file|cache_mode)$")


def value(name: str) -> Any:
    """None for a setting that this JAX does not have."""
    holder = jax.config._value_holders.get(name)
    return None if holder is None else holder.value


def for_devices() -> dict[str, Any]:
    return {name: value(name) for name in DEVICE_DEFAULTS if name in jax.config._value_holders}


def changed_for_devices() -> dict[str, Any]:
    return {name: now for name, now in for_devices().items() if now != DEVICE_DEFAULTS[name]}


def apply(values: Mapping[str, Any]) -> None:
    for name, wanted in values.items():
        if name in jax.config._value_holders:
            jax.config.update(name, wanted)


def reset_for_a_server() -> None:
    apply(_SERVER_VALUES)


def for_the_cache(with_location: bool) -> dict[str, Any]:
    """The settings of JAX's compilation cache as they are now, for `extensions.CACHE_OPTION`."""
    if not jax.config.jax_enable_compilation_cache:
        return {"is_enabled": False}
    found: dict[str, Any] = {}
    # A server keeps every program. JAX's default of a second is not taken as a wish for fewer.
    if (seconds := jax.config.jax_persistent_cache_min_compile_time_secs) > 1:
        found["min_seconds"] = seconds
    if (size := jax.config.jax_persistent_cache_min_entry_size_bytes) > 0:
        found["min_bytes"] = size
    if with_location and (place := os.fspath(jax.config.jax_compilation_cache_dir or "")):
        found["location"] = place if "://" in place else os.path.abspath(place)
        found["max_bytes"] = value("jax_compilation_cache_max_size")
    return found


def process_count() -> int:
    """The number of processes that `jax.distributed.initialize` was given."""
    return int(distributed.global_state.num_processes)


def debug_options_set_by_jax(options: Any) -> dict[str, Any]:
    """The debug options in which JAX's compile options differ from XLA's defaults and flags."""
    untouched = _jax.CompileOptions()
    ours, stock = (o.executable_build_options.debug_options for o in (options, untouched))
    names = [n for n in dir(type(ours)) if n.startswith("xla_") and not _LOCAL_OPTION.search(n)]
    return {n: getattr(ours, n) for n in names if getattr(ours, n) != getattr(stock, n)}
