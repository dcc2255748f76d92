"""Tells the server what a colocated function needs of the Python that runs it.

Upstream limit: the program is a bare pickle, and loading one from another Python version crashes.
"""

from collections.abc import Callable
from typing import Any

from jax._src.lib import _jax

from pathways_plugin.compat.patches import wrap


def install(suffix_for: Callable[[Any], str | None]) -> None:
    @wrap(_jax.ifrt_programs, "make_colocated_python_program")
    def make(original: Any, name: str, pickled: bytes, devices: Any, *specs: Any) -> Any:
        return original(name + (suffix_for(devices[0].client) or ""), pickled, devices, *specs)
