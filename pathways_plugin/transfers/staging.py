"""Streamed transfers in a cluster, which never put a whole large shard in the head.

The shard's bytes are staged in a worker's host memory, and the head writes or reads them there a
chunk at a time. `StagingArea` is the worker's side, and the rest is the head's.
"""

import collections
import dataclasses
import os
import pickle
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from pathways_plugin.cluster import messages
from pathways_plugin.cluster.head.layout import Ranks
from pathways_plugin.cluster.head.sequencer import Answers, Work
from pathways_plugin.cluster.head.workers import Remote, Workers
from pathways_plugin.common import threads
from pathways_plugin.common.errors import Code, StatusError, as_status
from pathways_plugin.common.specs import ArraySpec, HostArray, aligned_bytes
from pathways_plugin.transfers import shared_memory
from pathways_plugin.transfers.wire_format import CHUNK_BYTES

_MIN_COPIED_BYTES = 2**18  # Below this, the socket is quicker than waiting for an answer.
_CHUNKS_AHEAD = 2  # Of each download. It is small, as jaxlib's client keeps 64 of those going.


@dataclasses.dataclass
class Staging:
    """One session's, in the head."""

    workers: Workers
    session: int
    pool: threads.Pool

    def suits(self, spec: ArraySpec) -> bool:
        return spec.shard_bytes > CHUNK_BYTES and not spec.dtype.hasobject

    def by_memory(self, device: int, shard: HostArray) -> "StagedBytes | HostArray":
        """Has a worker on this machine copy a large shard. Any other is given back as it is."""
        is_plain = shard.flags.c_contiguous and not shard.dtype.hasobject
        is_near = self.workers.layout.rank_of[device] not in self.workers.distant
        if not (is_near and is_plain and shard.nbytes >= _MIN_COPIED_BYTES):
            return shard
        staged = self.allocate((device,), shard.nbytes)
        if staged.copy_from(os.getpid(), shard.ctypes.data):
            return staged
        self.workers.distant.update(staged.ranks)
        return shard

    def allocate(self, devices: tuple[int, ...], size: int) -> "StagedBytes":
        staged = StagedBytes(self, ranks := self.workers.layout.ranks(devices), size)
        message = messages.AllocateStaged(self.session, staged.id, size)
        staged.sequencer.submit(Work([(ranks, message)], ranks, staged.epoch))
        return staged


class StagedBytes(Remote):
    def __init__(self, staging: Staging, ranks: Ranks, size: int) -> None:
        sequencer = staging.workers.sequencer
        super().__init__(sequencer, staging.session, ranks, sequencer.epoch)
        self._size, self._pool, self._distant = size, staging.pool, staging.workers.distant
        # Kept for `Driver.put`, as a worker that missed one chunk may be up again for the last.
        self.failure: StatusError | None = None
        self.where = "", 0  # Of a fetched shard: its worker's challenge, and its address there.

    def __len__(self) -> int:
        return self._size

    def write(self, offset: int, data: memoryview, then: Callable[[], None]) -> None:
        is_near = self._distant.isdisjoint(self.ranks)

        def end(answers: Answers[Any]) -> None:
            if failure := answers.exception():
                self.failure = as_status(failure)
            elif is_near and not all(answers.result().values()):
                self._distant.update(self.ranks)
                self.write(offset, data, then)
                return
            self._pool.submit(then)

        message: messages.Call[Any] = (
            self._copying(os.getpid(), shared_memory.address_of(data), offset, len(data))
            if is_near
            else messages.WriteStaged(self.session, self.id, offset, pickle.PickleBuffer(data))
        )
        try:
            written = self.ask(self.ranks, message)
        except StatusError as error:
            (written := Answers[Any]()).set_exception(error)
        written.add_done_callback(end)

    def _copying(self, pid: int, address: int, offset: int, size: int) -> messages.CopyStaged:
        head = shared_memory.challenge()
        return messages.CopyStaged(self.session, self.id, head, pid, address, offset, size)

    def copy_from(self, pid: int, address: int) -> bool:
        message = self._copying(pid, address, 0, self._size)
        try:
            return all(self.ask(self.ranks, message).result().values())
        except StatusError as error:
            self.failure = error
            return True

    def find_in_memory(self) -> tuple[int, int] | None:
        challenge, address = self.where
        pid = shared_memory.readable(challenge)
        return (pid, address) if pid and shared_memory.is_descendant(pid, os.getpid()) else None

    def chunks(self) -> Iterator[memoryview]:
        (rank,), asked = self.ranks, collections.deque[Answers[HostArray]]()
        found = self.find_in_memory()
        for start in range(0, self._size, CHUNK_BYTES):
            if found:
                chunk = aligned_bytes(min(CHUNK_BYTES, self._size - start))
                try:
                    shared_memory.read(found[0], found[1] + start, chunk)
                    yield chunk
                    continue
                except OSError:  # That process has ended. The next may have the bytes.
                    found = None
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

    def keep(self, id: int, shard: HostArray) -> tuple[str, int]:
        self.blocks[id] = block = Block(shard.ravel().view(np.uint8), 0)
        return shared_memory.challenge(), block.data.ctypes.data

    def copy(self, message: messages.CopyStaged) -> bool:
        if not shared_memory.readable(message.head):  # Then the client's id means nothing here.
            return False
        if isinstance(block := self.blocks.get(message.staged), Block):  # If not, `get` raises.
            try:
                into = block.data.data[message.offset :][: message.size]
                shared_memory.read(message.pid, message.address, into)
            except OSError:
                return False
            block.unwritten = max(block.unwritten - message.size, 0)
        return True

    def write(self, id: int, offset: int, data: bytes | memoryview) -> None:
        if isinstance(block := self.blocks.get(id), Block):  # If not, `get` raises later.
            block.data[offset : offset + len(data)] = np.frombuffer(data, np.uint8)
            block.unwritten = max(block.unwritten - len(data), 0)

    def get(self, id: int) -> HostArray:
        block = self.blocks.get(id)
        if isinstance(block, StatusError):
            raise as_status(block)
        if block is None or block.unwritten:
            raise StatusError(Code.DATA_LOSS, "A transfer was cut short as the cluster re-formed.")
        return block.data

    def as_shard(self, id: int, spec: ArraySpec) -> HostArray:
        return np.ndarray(spec.shard_shape, spec.dtype, self.get(id))
