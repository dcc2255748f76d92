"""Programs that are not XLA's: text that a client "compiles" and runs to ask us for something.

They travel on the session's own stream, so each sees the effect of every earlier request.
"""

import dataclasses
from collections.abc import Callable, Sequence

from pathways_plugin.errors import invalid
from pathways_plugin.runtime.arrays import Array
from pathways_plugin.specs import ArraySpec, Attributes

# Takes the handles of the arguments and the client's execution stream. Gives the outputs, and an
# array that is ready when the work has ended, unless it has already. It must not wait.
Run = Callable[[list[int], int], tuple[Sequence[Array], Array | None]]


@dataclasses.dataclass
class Plugin:
    devices: tuple[int, ...] = ()  # The client insists that each argument has this many shards.
    run: Run = lambda handles, stream: ((), None)
    figures: Attributes = dataclasses.field(default_factory=dict)  # Its cost analysis.
    donated: tuple[int, ...] | None = ()  # None makes the client ask what is still alive.
    has_run: bool = False


def check_arguments(name: str, arguments: Sequence[Array], wanted: Sequence[ArraySpec]) -> None:
    if len(arguments) != len(wanted):
        raise invalid(f"{name} takes {len(wanted)} arrays, not {len(arguments)}.")
    for array, spec in zip(arguments, wanted, strict=True):
        got = array.spec
        if (got.shape, got.shard_shape, got.devices) != (
            spec.shape,
            spec.shard_shape,
            spec.devices,
        ):
            raise invalid(
                f"{name} takes the shape {list(spec.shape)} in shards of {list(spec.shard_shape)} "
                f"on the devices {list(spec.devices)}, but got {got}."
            )
