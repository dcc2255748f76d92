"""Routes JAX's compiling of a colocated function to colocated/client.py."""

import dataclasses
import random
import secrets
import sys
import types
from typing import Any

from jax._src.lib import _jax

from pathways_plugin.client import servers
from pathways_plugin.client.patches import wrap
from pathways_plugin.colocated.client import ColocatedExecutable


@dataclasses.dataclass
class _Program:
    """The arguments of jaxlib's program, kept so that it can be made again under other names."""

    name: str
    rest: tuple[Any, ...]


def install() -> None:
    make_program = _jax.ifrt_programs.make_colocated_python_program

    @wrap(_jax.ifrt_programs, "make_colocated_python_program")
    def make(original: Any, name: str, pickled: bytes, devices: Any, *specs: Any) -> Any:
        if servers.of(devices[0].client):
            return _Program(name, (pickled, devices, *specs))
        return original(name, pickled, devices, *specs)

    @wrap(_jax.Client, "compile_ifrt_program")
    def compile_program(original: Any, client: Any, program: Any, options: Any) -> Any:
        if not isinstance(program, _Program):
            return original(client, program, options)

        def compile_with(suffix: str) -> Any:
            options = _jax.ifrt_programs.make_colocated_python_compile_options()
            return original(client, make_program(program.name + suffix, *program.rest), options)

        return ColocatedExecutable(client, compile_with)


def install_unique_numbers() -> None:
    def bits(count: int) -> int:
        # The program's own generator has to advance as it does on plain JAX.
        return random.getrandbits(count) ^ secrets.randbits(count)

    objects: Any = sys.modules["jax.experimental.colocated_python.obj"]
    objects.random = types.SimpleNamespace(getrandbits=bits)
