"""Carries a worker's arrays and programs from one device process to the next.

Each frame of the spill file has one of the records below, or one of the head's own messages, which
the next process replays. Every buffer is written once, under an id of its own, and the arrays are
then put together from those. So arrays that shared memory still do.
"""

import dataclasses
import functools
import itertools
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from pathways_plugin.cluster import messages
from pathways_plugin.cluster.worker import spill_file
from pathways_plugin.cluster.worker.executor import Executor
from pathways_plugin.common import sizes
from pathways_plugin.common.errors import Code, StatusError, as_status
from pathways_plugin.common.specs import TOKEN, ArraySpec, DType, HostArray, Shape
from pathways_plugin.compat.shards import NO_DATA
from pathways_plugin.runtime.dispatcher import COMPLETION, Array, Buffer
from pathways_plugin.runtime.operations import Operation
from pathways_plugin.runtime.tasks import Done

_STUCK_PATIENCE_SECONDS = 1.0  # Work behind a stuck program may never end.
_POLL_SECONDS = 0.01


@dataclasses.dataclass
class _Memory:
    """The contents of one or more buffers. On CPU, replicas may be views of the same memory."""

    session: int
    buffers: list[tuple[int, ArraySpec]]
    dtype: DType
    shape: Shape
    data: HostArray  # As bytes, if it is dense: numpy would copy some dtypes to pickle them.


@dataclasses.dataclass
class _Source:
    """What a `_Memory` is made from."""

    session: int
    shard: Any
    start: int  # Its range of addresses, if it has one.
    stop: int
    buffers: list[tuple[int, ArraySpec]] = dataclasses.field(default_factory=list)


@dataclasses.dataclass
class _HostValue:
    """An array that is not on the devices: a completion, or a checkpoint's snapshot."""

    session: int
    id: int
    spec: ArraySpec
    value: Done


@dataclasses.dataclass
class _Staged:
    session: int
    id: int
    block: HostArray  # Of bytes.


_Record = _Memory | _HostValue | _Staged | messages.ToWorker


class SpillWriter:
    """Make it on the executor's thread, and call `write` on another."""

    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self._outcomes: dict[int, StatusError | None] = {}  # Of the arrays that have been computed.
        self._buffer_ids: dict[Buffer, int] = {}  # Negative, unlike any of the head's.
        self._sessions = {id: s for id, s in executor.sessions.items() if not s.is_closed}
        for session_id, session in self._sessions.items():
            for id in session.arrays:
                note = functools.partial(self._outcomes.__setitem__, id)
                executor.session(session_id).wait([id], note)

    def write(self, descriptor: int, finish_sending: Callable[[], None]) -> None:
        """Waits for the work that is under way. Arrays whose work never ends are kept as errors."""
        executor, abandoned = self._executor, self._wait_for_work()
        if abandoned:  # Other workers may be waiting for our votes and pieces.
            lost = messages.Lost((executor.network.rank,), abandoned)
            executor.tell_head(messages.NeedsNewJob("a worker had to abandon its work", lost))
        executor.has_spilled = True
        finish_sending()  # Pieces on their way to other workers may be views of the arrays.
        file, sources = spill_file.Writer(descriptor), dict[object, _Source]()
        records = list(self._records(abandoned, sources))
        records += _without_room(file, sources, executor.network.rank)
        for session in self._sessions.values():
            session.arrays.clear()  # So that each buffer goes as soon as it is written.
        for record in records:
            if not isinstance(record, messages.Rearrange):
                file.write(record)
        buffers = [(source.session, id) for source in sources.values() for id, _ in source.buffers]
        ordered = sorted(sources.values(), key=lambda source: source.start)
        sources.clear()
        self._write_memory(file, ordered, may_destroy=not abandoned)  # That work may still read it.
        for record in records:
            if isinstance(record, messages.Rearrange):
                file.write(record)
        for session_id, id in buffers:
            file.write(messages.Free(session_id, id))
        file.finish()

    def _wait_for_work(self) -> StatusError | None:
        """Gives the reason, if it has to abandon some."""
        executor, started = self._executor, time.monotonic()
        while True:
            waited, stuck = time.monotonic() - started, executor.launches.stuck.copy()
            busy = [s for s in self._sessions.values() if not s.dispatcher.queue.is_idle()]
            if not (busy or executor.calls_under_way):  # A closed session's work is abandoned.
                return None
            blocked = executor.machine.locks.needed_by(stuck)
            all_blocked = not executor.calls_under_way and all(s.devices & blocked for s in busy)
            if stuck and all_blocked and waited > _STUCK_PATIENCE_SECONDS:
                return next(iter(stuck.values()))
            if waited > messages.SPILL_SECONDS:
                return StatusError(
                    Code.DATA_LOSS,
                    f"This was still running on worker {executor.network.rank} after "
                    f"{messages.SPILL_SECONDS:g} s, while its process had to be replaced.",
                )
            time.sleep(_POLL_SECONDS)

    def _records(
        self, abandoned: StatusError | None, sources: dict[object, _Source]
    ) -> Iterator[_Record]:
        """All but the contents of buffers, which it lists in `sources`."""
        for id, program in self._executor.programs.copy().items():
            yield messages.LoadProgram(id, program.source, program.facts)
        for session_id, session in self._sessions.items():
            for id, (source, _) in session.functions.items():
                yield messages.LoadFunction(session_id, id, source)
            for id, block in session.staged.copy().items():
                yield _Staged(session_id, id, np.asarray(block))
            for id, array in session.arrays.items():
                if error := self._outcomes.get(id, abandoned):
                    yield messages.Fail(session_id, [id], error)
                else:
                    yield self._record_of(session_id, id, array, sources)

    def _record_of(
        self, session: int, id: int, array: Array, sources: dict[object, _Source]
    ) -> _Record:
        if isinstance(array.value, Done):
            return _HostValue(session, id, array.spec, array.value)
        if array.spec is COMPLETION:
            return _HostValue(session, id, array.spec, Done())
        shards, spec = self._executor.machine.shards, array.spec
        if spec.dtype == TOKEN:
            return messages.Put(session, id, spec, [NO_DATA] * len(spec.devices))
        try:
            found = [(shard, shards.address(shard)) for shard in shards.split(array.value)]
        except Exception as error:  # It was donated.
            return messages.Fail(session, [id], as_status(error))
        for index, buffer in enumerate(array.identify_buffers()):
            if buffer not in self._buffer_ids:
                self._buffer_ids[buffer] = -1 - len(self._buffer_ids)
                shard, start = found[index]
                start = start if shards.is_cpu(spec.devices[index]) else 0
                key = (session, start, spec.dtype, spec.shard_shape) if start else buffer
                source = _Source(session, shard, start, start and start + spec.shard_bytes)
                sources.setdefault(key, source).buffers.append(
                    (self._buffer_ids[buffer], spec.shard(index))
                )
        return messages.Rearrange(
            session, id, spec, [(self._buffer_ids[b], 0) for b in array.buffers]
        )

    def _write_memory(
        self, file: spill_file.Writer, sources: list[_Source], may_destroy: bool
    ) -> None:
        """From the highest address down, destroying each that no later one overlaps."""
        shards = self._executor.machine.shards
        # A client may be copying from staged bytes, which can be views of the devices' memory.
        sessions = self._executor.sessions.copy().values()
        blocks = [block for session in sessions for block in session.staged.copy().values()]
        staged = [np.lib.array_utils.byte_bounds(np.asarray(block)) for block in blocks]
        reaches = [0, *itertools.accumulate((source.stop for source in sources), max)]
        while sources:
            source = sources.pop()
            try:
                data = shards.fetch(source.shard)
            except Exception as error:
                file.write(
                    messages.Fail(
                        source.session, [id for id, _ in source.buffers], as_status(error)
                    )
                )
                continue
            is_dense = data.flags.c_contiguous and not data.dtype.hasobject
            contents = data.reshape(-1).view(np.uint8) if is_dense else data
            is_needed = reaches[len(sources)] > source.start or any(
                start < source.stop and source.start < stop for start, stop in staged
            )
            record = _Memory(source.session, source.buffers, data.dtype, data.shape, contents)
            file.write(
                record, data.ctypes.data if may_destroy and is_dense and not is_needed else 0
            )


def _without_room(
    file: spill_file.Writer, sources: dict[object, _Source], rank: int
) -> list[messages.Fail]:
    """Gives up the accelerators' buffers if host memory cannot hold them. A CPU's need no more,
    as each is given back while it is written."""
    elsewhere = {key: source for key, source in sources.items() if not source.start}
    if file.reserve(size := sum(s.buffers[0][1].shard_bytes for s in elsewhere.values())):
        return []
    error = StatusError(
        Code.DATA_LOSS,
        f"Worker {rank} had to restart its device process, and had no host memory to keep "
        f"{sizes.show(size)} of arrays in meanwhile.",
    )
    lost = [sources.pop(key) for key in elsewhere]
    return [messages.Fail(s.session, [id for id, _ in s.buffers], error) for s in lost]


def restore(executor: Executor, descriptor: int) -> None:
    def replay(record: _Record) -> None:
        match record:
            case _Memory():
                session, data = executor.session(record.session), record.data
                if data.shape != record.shape or data.dtype != record.dtype:
                    data = np.ndarray(record.shape, record.dtype, data)
                for id, spec in record.buffers:
                    session.put(messages.Put(record.session, id, spec, [data]))
                session.dispatcher.queue.run()  # Now, so that host copies do not pile up.
            case _HostValue(session_id, id, spec, value):
                session = executor.session(session_id)
                array = session.arrays[id] = Array(spec, Operation())
                array.value = value
                session.dispatcher.queue.finish(array.operation)
            case _Staged(session_id, id, block):
                executor.session(session_id).staged[id] = block.data
            case _:
                executor.handle([record])

    spill_file.consume(descriptor, replay)
