"""Streamed transfers in a cluster, which never put a whole large shard in the head.

The shard's bytes are staged in a worker's host memory, and the head writes or reads them there a
chunk at a time. `StagingArea` is the worker's side, and the rest is the head's.
"""

import collections
import dataclasses
import pickle
from collections.abc import Callable, Iterator

import numpy as np

from pathways_plugin.cluster import messages
from pathways_plugin.cluster.head.layout import Ranks
from pathways_plugin.cluster.head.sequencer import Answers, Work
from pathways_plugin.cluster.head.workers import Remote, Workers
from pathways_plugin.common import threads
from pathways_plugin.common.errors import Code, StatusError, as_status
from pathways_plugin.common.specs import ArraySpec, HostArray, aligned_bytes
from pathways_plugin.transfers.wire_format import CHUNK_BYTES

_CHUNKS_AHEAD = 2  # Of each download. It is small, as jaxlib's client keeps 64 of those going.


@dataclasses.dataclass
class Staging:
    """One session's, in the head."""

    workers: Workers
    session: int
    pool: threads.Pool

    def suits(self, spec: ArraySpec) -> bool:
        return spec.shard_bytes > CHUNK_BYTES and not spec.dtype.hasobject

    def allocate(self, devices: tuple[int, ...], size: int) -> "StagedBytes":
        staged = StagedBytes(self, ranks := self.workers.layout.ranks(devices), size)
        message = messages.AllocateStaged(self.session, staged.id, size)
        staged.sequencer.submit(Work([(ranks, message)], ranks, staged.epoch))
        return staged


class StagedBytes(Remote):
    def __init__(self, staging: Staging, ranks: Ranks, size: int) -> None:
        sequencer = staging.workers.sequencer
        super().__init__(sequencer, staging.session, ranks, sequencer.epoch)
        self._size, self._pool = size, staging.pool
        # Kept for `Driver.put`, as a worker that missed one chunk may be up again for the last.
        self.failure: StatusError | None = None

    def __len__(self) -> int:
        return self._size

    def write(self, offset: int, data: memoryview, then: Callable[[], None]) -> None:
        def end(failure: BaseException | None) -> None:
            if failure:
                self.failure = as_status(failure)
            self._pool.submit(then)

        message = messages.WriteStaged(self.session, self.id, offset, pickle.PickleBuffer(data))
        try:
            written = self.ask(self.ranks, message)
        except StatusError as error:
            end(error)
        else:
            written.add_done_callback(lambda done: end(done.exception()))

    def chunks(self) -> Iterator[memoryview]:
        (rank,), asked = self.ranks, collections.deque[Answers[HostArray]]()
        for start in range(0, self._size, CHUNK_BYTES):
            message = messages.ReadStaged(self.session, self.id, start, start + CHUNK_BYTES)
            asked.append(self.ask(self.ranks, message))
            if len(asked) > _CHUNKS_AHEAD:
                yield asked.popleft().result()[rank].data
        while asked:
            yield asked.popleft().result()[rank].data


@dataclasses.dataclass
class Block:
    data: HostArray
    unwritten: int


class StagingArea:
    """One session's staged bytes on a worker, by id."""

    def __init__(self) -> None:
        self.blocks: dict[int, Block | StatusError] = {}

    def allocate(self, id: int, size: int) -> None:
        try:
            self.blocks[id] = Block(np.frombuffer(aligned_bytes(size), np.uint8), size)
        except (MemoryError, ValueError):
            message = f"A worker has no host memory for an upload of {size} bytes."
            self.blocks[id] = StatusError(Code.RESOURCE_EXHAUSTED, message)

    def keep(self, id: int, shard: HostArray) -> None:
        self.blocks[id] = Block(shard.ravel().view(np.uint8), 0)

    def write(self, id: int, offset: int, data: bytes | memoryview) -> None:
        if isinstance(block := self.blocks.get(id), Block):  # If not, `get` raises later.
            block.data[offset : offset + len(data)] = np.frombuffer(data, np.uint8)
            block.unwritten -= len(data)

    def get(self, id: int) -> HostArray:
        block = self.blocks.get(id)
        if isinstance(block, StatusError):
            raise as_status(block)
        if block is None or block.unwritten:
            raise StatusError(Code.DATA_LOSS, "A transfer was cut short as the cluster re-formed.")
        return block.data

    def as_shard(self, id: int, spec: ArraySpec) -> HostArray:
        return np.ndarray(spec.shard_shape, spec.dtype, self.get(id))
