"""Programs that are not XLA's: text that a client "compiles" and runs to ask us for something.

They travel on the session's own stream, so each sees the effect of every earlier request.
"""

import dataclasses
from collections.abc import Callable, Sequence

from pathways_plugin.common.errors import invalid
from pathways_plugin.common.specs import ArraySpec, Attributes
from pathways_plugin.runtime.dispatcher import Array

# The outputs, and the arrays that are ready when the work has ended.
Outcome = tuple[Sequence[Array], Sequence[Array]]
# Takes the handles of the arguments and the client's execution stream. It must not wait.
Run = Callable[[list[int], int], Outcome]


@dataclasses.dataclass
class Plugin:
    # The client insists that each argument has this many shards. With none, it drops our errors.
    devices: tuple[int, ...] = (0,)
    run: Run = lambda handles, stream: ((), ())
    figures: Attributes = dataclasses.field(default_factory=dict)  # Its cost analysis.
    donated: tuple[int, ...] | None = ()  # None makes the client ask what is still alive.
    on_destruct: Callable[[], None] = lambda: None  # Or when the session ends.
    has_run: bool = False


@dataclasses.dataclass
class Snapshot:
    """Arrays' values in host memory, waiting to be saved."""

    arrays: Sequence[Array]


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
