"""The bytes of one session's large transfers, which the head writes and reads piece by piece."""

import dataclasses

import numpy as np

from pathways_plugin.common.errors import Code, StatusError, as_status
from pathways_plugin.common.specs import ArraySpec, HostArray, aligned_bytes


@dataclasses.dataclass
class _Block:
    data: HostArray
    unwritten: int


class StagedBytes:
    def __init__(self) -> None:
        self.held: dict[int, _Block | StatusError] = {}

    def make_room(self, id: int, size: int) -> None:
        try:
            self.held[id] = _Block(np.frombuffer(aligned_bytes(size), np.uint8), size)
        except (MemoryError, ValueError):
            message = f"A worker has no host memory for an upload of {size} bytes."
            self.held[id] = StatusError(Code.RESOURCE_EXHAUSTED, message)

    def keep(self, id: int, shard: HostArray) -> None:
        self.held[id] = _Block(shard.ravel().view(np.uint8), 0)

    def write(self, id: int, offset: int, data: bytes | memoryview) -> None:
        if isinstance(block := self.held.get(id), _Block):  # Or using it fails.
            block.data[offset : offset + len(data)] = np.frombuffer(data, np.uint8)
            block.unwritten -= len(data)

    def get(self, id: int) -> HostArray:
        block = self.held.get(id)
        if isinstance(block, StatusError):
            raise as_status(block)
        if block is None or block.unwritten:
            raise StatusError(Code.DATA_LOSS, "A transfer was cut short as the cluster regrouped.")
        return block.data

    def as_shard(self, id: int, spec: ArraySpec) -> HostArray:
        return np.ndarray(spec.shard_shape, spec.dtype, self.get(id))
