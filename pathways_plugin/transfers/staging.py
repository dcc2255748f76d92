"""A head's handle on a shard's bytes in a device process, which it writes or reads there in chunks.

So a transfer stream needs no room in the head for a whole large shard. On one machine only an
address travels, and the process that needs the bytes copies them from there.
"""

import collections
import concurrent.futures
import math
import os
import pickle
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

from pathways_plugin.cluster import messages
from pathways_plugin.cluster.head.layout import Ranks
from pathways_plugin.cluster.head.sequencer import Answers
from pathways_plugin.cluster.head.workers import Remote, Workers
from pathways_plugin.common.errors import StatusError, as_status
from pathways_plugin.common.specs import ArraySpec, HostArray, aligned_bytes
from pathways_plugin.transfers import shared_memory
from pathways_plugin.transfers.wire_format import CHUNK_BYTES, MIN_SHARED_BYTES

_CHUNKS_AHEAD = 2  # Of each download. It is small, as jaxlib's client keeps 64 of those going.
# A copy from memory is cut in up to so many parts of at least this size, each for a thread.
_COPYING_THREADS, _MIN_COPIED_BYTES = 4, 2**23
_MAX_OFFERS = 16

_Uploaded: TypeAlias = "HostArray | StagedBytes"


class ClusterStaging:
    """One session's `Staging`."""

    def __init__(self, workers: Workers, session: int) -> None:
        self.workers, self.session = workers, session
        # Each offer keeps a thread until the worker answers, which may be after a wait in line.
        self._waiters = threading.Semaphore(_MAX_OFFERS)

    def suits(self, spec: ArraySpec) -> bool:
        return spec.shard_bytes >= MIN_SHARED_BYTES and not spec.dtype.hasobject

    def allocate(self, devices: tuple[int, ...], size: int) -> "StagedBytes":
        return StagedBytes(self, self.workers.layout.ranks(devices), size)

    def offer(self, devices: Sequence[int], shards: Sequence[_Uploaded]) -> list[_Uploaded]:
        """Stages the large shards that jaxlib has uploaded, if their workers can copy them from
        here. Replicas on one worker share one copy."""
        ranks = [self.workers.layout.rank_of[device] for device in devices]
        distinct = {(rank, id(shard)): shard for rank, shard in zip(ranks, shards, strict=True)}
        staged = {key: self._offer(key[0], shard) for key, shard in distinct.items()}
        return [staged[key] for key in zip(ranks, map(id, shards), strict=True)]

    def _offer(self, rank: int, shard: _Uploaded) -> _Uploaded:
        if isinstance(shard, StagedBytes) or rank in self.workers.distant:
            return shard
        if shard.nbytes < MIN_SHARED_BYTES or shard.dtype.hasobject or not shard.flags.c_contiguous:
            return shard
        if not self._waiters.acquire(blocking=False):
            return shard
        try:
            staged = StagedBytes(self, (rank,), shard.nbytes)
            if staged.copy_from(os.getpid(), shard.ctypes.data):
                return staged
        finally:
            self._waiters.release()
        self.workers.distant.add(rank)
        return shard


class StagedBytes(Remote):
    def __init__(self, staging: ClusterStaging, ranks: Ranks, size: int) -> None:
        sequencer = staging.workers.sequencer
        super().__init__(sequencer, staging.session, ranks, sequencer.epoch)
        self._size, self._writes = size, list[Answers[bool]]()
        self.where = "", 0  # Of a fetched shard: its process's challenge, and its address there.

    def __len__(self) -> int:
        return self._size

    def write(self, offset: int, data: memoryview, then: Callable[[], None]) -> None:
        self._write(offset, pickle.PickleBuffer(data)).add_done_callback(lambda _: then())

    def copy_from(self, pid: int, address: int) -> bool:
        head = shared_memory.challenge()
        step = max(math.ceil(self._size / _COPYING_THREADS), _MIN_COPIED_BYTES)
        for at in range(0, self._size, step):
            self._write(at, messages.InMemory(head, pid, address + at, min(step, self._size - at)))
        concurrent.futures.wait(self._writes)
        return all(done.exception() or all(done.result().values()) for done in self._writes)

    def wait(self) -> None:
        """Until every write has ended. It raises if one has failed."""
        for write in self._writes:
            if failure := write.exception():
                raise as_status(failure)

    def locate(self) -> tuple[int, int] | None:
        challenge, address = self.where
        pid = shared_memory.readable(challenge)
        return (pid, address) if pid and shared_memory.is_descendant(pid, os.getpid()) else None

    def chunks(self) -> Iterator[memoryview]:
        (rank,), asked = self.ranks, collections.deque[Answers[memoryview]]()
        found = self.locate()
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
                yield asked.popleft().result()[rank]
        while asked:
            yield asked.popleft().result()[rank]

    def _write(self, offset: int, source: messages.InMemory | pickle.PickleBuffer) -> Answers[bool]:
        message = messages.WriteStaged(self.session, self.id, self._size, offset, source)
        try:
            written = self.ask(self.ranks, message)
        except StatusError as error:
            (written := Answers[bool]()).set_exception(as_status(error))
        self._writes.append(written)
        return written
