"""Plugin programs: JSON that a client "compiles" and runs, to ask for what no request can.

They travel with the session's other requests, so each sees the effect of every earlier one.
plugin_table.py lists them.
"""

import dataclasses
from collections.abc import Callable, Sequence

from pathways_plugin.common.errors import invalid
from pathways_plugin.common.specs import ArraySpec, Attributes
from pathways_plugin.runtime.dispatcher import Array

# The outputs, and the arrays that are ready when the work has ended.
Outcome = tuple[Sequence[Array], Sequence[Array]]
# Takes the handles of the arguments and the id of the client's thread. It must not wait.
Run = Callable[[list[int], int], Outcome]


@dataclasses.dataclass
class PluginProgram:
    # jaxlib's client wants each argument to have a shard for each of these devices. It drops the
    # errors of a program that has none.
    devices: tuple[int, ...] = (0,)
    run: Run = lambda handles, stream: ((), ())
    figures: Callable[[], Attributes] = dict  # Sent as its cost analysis. It may wait.
    donated: tuple[int, ...] | None = ()  # With None, the client asks what is still alive.
    on_destruct: Callable[[], None] = lambda: None  # Also called when the session ends.
    # If these are given, a link's near end replies to the first run early.
    outputs: Sequence[ArraySpec] | None = None
    has_run: bool = False


def check_arguments(name: str, arguments: Sequence[Array], wanted: Sequence[ArraySpec]) -> None:
    if len(arguments) != len(wanted):
        raise invalid(f"{name} takes {len(wanted)} arrays, not {len(arguments)}.")
    for array, spec in zip(arguments, wanted, strict=True):
        got = array.spec
        same_shapes = (got.shape, got.shard_shape) == (spec.shape, spec.shard_shape)
        if not same_shapes or got.devices != spec.devices:
            raise invalid(
                f"{name} takes the shape {list(spec.shape)} in shards of {list(spec.shard_shape)} "
                f"on the devices {list(spec.devices)}, but got {got}."
            )
