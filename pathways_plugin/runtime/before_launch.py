"""What a program with collectives does first, so that no device is left waiting in one."""

from collections.abc import Sequence
from typing import Any

from pathways_plugin.common import sizes
from pathways_plugin.common.errors import Code, StatusError
from pathways_plugin.common.specs import Signature
from pathways_plugin.compat import collectives, devices

_OUTPUT_BLOCKS = 8
_SURELY_FITS = 2**-10  # This part of an allocator's free memory fits, however that is broken up.


class GlooGroups:
    """Connects each group of CPU devices as a program starts, when all its workers are there.

    Gloo would connect at the group's first collective, and fail for good if a member were 30 s late
    to that. Every worker launches the same programs on those devices, so all connect or none does.
    """

    def __init__(self) -> None:
        self._connected: set[tuple[tuple[int, ...], str]] = set()

    def connect(self, devices: Sequence[Any], groupings: Sequence[str]) -> None:
        ids = tuple([device.id for device in devices])
        for grouping in groupings:
            if (ids, grouping) not in self._connected:
                collectives.connect(devices, grouping)
                self._connected.add((ids, grouping))


def check_room(gpus: dict[int, Any], signature: Signature) -> None:
    """Raises unless each of this process's GPUs, given by id, has room for the program.

    XLA allocates on each by itself. A full one would fail, and the others would wait for it for
    ever. The allocator's figures cannot tell: its limit may count memory that other processes have,
    and what is free may be in small pieces. So this tries the allocation.
    """
    stats: dict[str, Any] = dict(signature.memory_stats or {})
    temporary, outputs, reused = (
        stats.get(f"{what}_size_in_bytes", 0) for what in ("temp", "output", "alias")
    )
    needed = temporary + outputs - reused
    blocks = temporary, *[(outputs - reused) // _OUTPUT_BLOCKS] * _OUTPUT_BLOCKS
    for id, gpu in gpus.items():
        if needed > _surely_free(gpu) and not devices.can_allocate(gpu, blocks):
            raise StatusError(
                Code.RESOURCE_EXHAUSTED,
                f"Out of memory: {signature.name} needs {sizes.show(needed)} more on each device, "
                f"of which {sizes.show(temporary)} in one piece, and device {id} has no room for "
                "that. It was not started. Delete arrays on that device, or spread them evenly.",
            )


def _surely_free(gpu: Any) -> float:
    stats = gpu.memory_stats() or {}
    in_pool = stats.get("pool_bytes", 0) - stats.get("bytes_in_use", 0)
    return float(max(stats.get("largest_free_block_bytes", 0), in_pool * _SURELY_FITS))
