"""Tells the server what a colocated function needs of the Python that runs it.

Upstream limits: the program is a bare pickle, and loading one from another Python version crashes.
Objects are numbered from Python's global generator, so after `random.seed` a new one would be taken
for an old one.
"""

import random
import secrets
import sys
import types
from collections.abc import Callable
from typing import Any

from jax._src.lib import _jax

from pathways_plugin.compat import imports
from pathways_plugin.compat.patches import wrap

_OBJECTS = "jax.experimental.colocated_python.obj"


def install(suffix_for: Callable[[Any], str | None]) -> None:
    @wrap(_jax.ifrt_programs, "make_colocated_python_program")
    def make(original: Any, name: str, pickled: bytes, devices: Any, *specs: Any) -> Any:
        return original(name + (suffix_for(devices[0].client) or ""), pickled, devices, *specs)

    imports.when_imported(_OBJECTS, _number_objects_apart)


def _number_objects_apart() -> None:
    def bits(count: int) -> int:
        # The program's generator has to advance as it does on plain JAX.
        return random.getrandbits(count) ^ secrets.randbits(count)

    sys.modules[_OBJECTS].random = types.SimpleNamespace(getrandbits=bits)  # type: ignore[attr-defined]
