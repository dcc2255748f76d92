"""The bytes of one session's large transfers, which the head writes and reads piece by piece."""

import numpy as np

from pathways_plugin.errors import Code, StatusError, as_status
from pathways_plugin.specs import ArraySpec, HostArray, aligned_bytes


class StagedBytes:
    def __init__(self) -> None:
        self.held: dict[int, HostArray | StatusError] = {}

    def make_room(self, id: int, size: int) -> None:
        try:
            self.held[id] = np.frombuffer(aligned_bytes(size), np.uint8)
        except (MemoryError, ValueError):
            message = f"A worker has no host memory for an upload of {size} bytes."
            self.held[id] = StatusError(Code.RESOURCE_EXHAUSTED, message)

    def keep(self, id: int, shard: HostArray) -> None:
        self.held[id] = shard.ravel().view(np.uint8)

    def write(self, id: int, offset: int, data: bytes | memoryview) -> None:
        if isinstance(held := self.held.get(id), np.ndarray):  # Or using it fails.
            held[offset : offset + len(data)] = np.frombuffer(data, np.uint8)

    def get(self, id: int) -> HostArray:
        held = self.held.get(id)
        if held is None:
            raise StatusError(Code.DATA_LOSS, "A transfer was cut short as the cluster regrouped.")
        if isinstance(held, StatusError):
            raise as_status(held)
        return held

    def as_shard(self, id: int, spec: ArraySpec) -> HostArray:
        return np.ndarray(spec.shard_shape, spec.dtype, self.get(id))
