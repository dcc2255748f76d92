"""What a program with collectives does first, so that no device is left waiting in one."""

import time
from collections.abc import Sequence
from typing import Any

from pathways_plugin.common import sizes
from pathways_plugin.common.errors import Code, StatusError
from pathways_plugin.common.specs import Signature
from pathways_plugin.compat import collectives

_ROOM_SECONDS = 10.0  # As long as XLA's allocator waits for memory to be freed.
_POLL_SECONDS = 0.001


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


def wait_for_room(gpus: dict[int, Any], signature: Signature) -> None:
    """Raises if some of this process's GPUs, given by id, have room for the program and some not.

    XLA allocates on each by itself. The full one would fail, and the others would wait for it for
    ever with the launch never returning. If all are full, XLA's own error says more than ours.
    """
    stats: dict[str, Any] = dict(signature.memory_stats or {})
    temporary, outputs, reused = (
        stats.get(f"{what}_size_in_bytes", 0) for what in ("temp", "output", "alias")
    )
    needed, deadline = temporary + outputs - reused, time.monotonic() + _ROOM_SECONDS
    while True:
        full = {id: free for id, gpu in gpus.items() if (free := _free_bytes(gpu)) < needed}
        if len(full) in (0, len(gpus)):
            return
        if time.monotonic() > deadline:
            id, free = min(full.items())
            raise StatusError(
                Code.RESOURCE_EXHAUSTED,
                f"Out of memory: {signature.name} needs {sizes.show(needed)} more on each device, "
                f"and device {id} has {sizes.show(int(free))} free. It was not started. Delete "
                "arrays on that device, or spread them evenly.",
            )
        time.sleep(_POLL_SECONDS)


def _free_bytes(gpu: Any) -> float:
    stats = gpu.memory_stats() or {}
    has_limit = "pool_bytes" in stats and stats.get("bytes_limit")  # Only the default allocator.
    return stats["bytes_limit"] - stats["bytes_in_use"] if has_limit else float("inf")
