"""Tells the server the state of the program at each call of a colocated function.

Upstream limits: the program is a bare pickle, and loading one from another Python version crashes.
A call carries nothing but arrays. Objects are numbered from Python's global generator, so after
`random.seed` a new one would be taken for an old one.
"""

import dataclasses
import enum
import functools
import random
import re
import secrets
import sys
import types
from collections.abc import Callable
from typing import Any

from jax._src import config, mesh
from jax._src.lib import _jax

from pathways_plugin.compat import imports
from pathways_plugin.compat.patches import wrap

_OBJECTS = "jax.experimental.colocated_python.obj"
# These describe a process's own backend, files and peers, so the server keeps its own.
_OF_THE_PROCESS = re.compile(
    "jax_(platforms|platform_name|xla_backend|backend_target|pjrt_client_create_options"
    "|num_cpu_devices|.*_visible_devices|mock_.*|mtls_.*|default_device|compilation_cache_dir"
    "|share_binary_between_hosts|thread_guard)"
)
_PLAIN_TYPES = {bool, int, float, str, type(None)}

# Compiles the function with this text after its name.
Compile = Callable[[str], Any]


@dataclasses.dataclass
class _Program:
    name: str
    rest: tuple[Any, ...]


def install(is_ours: Callable[[Any], object], executable: Callable[[Any, Compile], Any]) -> None:
    """`executable` gets a client, and gives what JAX will call `execute_sharded` on."""
    make_program = _jax.ifrt_programs.make_colocated_python_program

    @wrap(_jax.ifrt_programs, "make_colocated_python_program")
    def make(original: Any, name: str, pickled: bytes, devices: Any, *specs: Any) -> Any:
        if is_ours(devices[0].client):
            return _Program(name, (pickled, devices, *specs))
        return original(name, pickled, devices, *specs)

    @wrap(_jax.Client, "compile_ifrt_program")
    def compile_program(original: Any, client: Any, program: Any, options: Any) -> Any:
        if not isinstance(program, _Program):
            return original(client, program, options)

        def compile_with(suffix: str) -> Any:
            options = _jax.ifrt_programs.make_colocated_python_compile_options()
            return original(client, make_program(program.name + suffix, *program.rest), options)

        return executable(client, compile_with)

    imports.when_imported(_OBJECTS, _number_objects_apart)


def settings() -> tuple[dict[str, Any], dict[str, Any]]:
    """All of JAX's settings, and then those that context managers have changed in this thread."""
    everywhere, in_this_thread = {}, {}
    for name, holder, has_context in _holders(len(config.config._value_holders)):
        value = holder.value
        shared = holder.get_global() if has_context else value
        everywhere[name] = shared if type(shared) in _PLAIN_TYPES else _plain(shared)
        if value is not shared:
            in_this_thread[name] = _plain(value)
    return everywhere, in_this_thread


@functools.lru_cache(1)
def _holders(count: int) -> list[tuple[str, Any, bool]]:
    """`count` grows as parts of JAX are imported and define more."""
    return [
        (name, holder, isinstance(holder, config.State))
        for name, holder in config.config._value_holders.copy().items()
        if isinstance(holder.value, (*_PLAIN_TYPES, enum.Enum))
        and not _OF_THE_PROCESS.fullmatch(name)
    ]


def _plain(value: Any) -> Any:
    return value.name if isinstance(value, enum.Enum) else value


def placement(client: Any) -> dict[str, Any]:
    """The default device and the current meshes, if they are that client's."""
    told: dict[str, Any] = {}
    if getattr(default := config.default_device.value, "client", None) is client:
        told["default_device"] = [default.id]
    legacy = mesh.thread_resources.env.physical_mesh
    for kind, current in {"mesh": mesh.get_concrete_mesh(), "legacy_mesh": legacy}.items():
        if (
            not current.empty
            and current.devices.flat[0].client is client
            and all(isinstance(name, str) for name in current.axis_names)
        ):
            told[kind] = {
                "devices": current.device_ids.ravel().tolist(),
                "shape": current.devices.shape,
                "names": current.axis_names,
                "types": [axis.name for axis in current.axis_types],
            }
    return told


def _number_objects_apart() -> None:
    def bits(count: int) -> int:
        # The program's generator has to advance as it does on plain JAX.
        return random.getrandbits(count) ^ secrets.randbits(count)

    sys.modules[_OBJECTS].random = types.SimpleNamespace(getrandbits=bits)  # type: ignore[attr-defined]
