"""Fetches default layouts for the arrays that jaxlib makes from others' shards.

compat/default_layouts.py says why. The patches that make arrays themselves do the same.
"""

import sys
from typing import Any

from jax._src.array import ArrayImpl
from jax._src.lib import xla_client

from pathways_plugin.client.patches import wrap
from pathways_plugin.compat import default_layouts


@default_layouts.fetched_for_results
def _call(original: Any, *args: Any, **kwargs: Any) -> Any:
    return original(*args, **kwargs)


def install() -> None:
    if default_layouts.ARE_NEEDED:
        wrap(xla_client, "reorder_shards")(_call)
        shards = ArrayImpl._arrays  # jaxlib's cache has an entry for each slice.
        ArrayImpl._arrays = property(default_layouts.fetched_for_results(shards.fget), shards.fset)


def install_for_pathwaysutils() -> None:
    if default_layouts.ARE_NEEDED:
        for name in ("split_by_mesh_axis", "concatenate_by_mesh_axis", "transfer_to_shardings"):
            wrap(sys.modules["pathwaysutils.jax"], name)(_call)
