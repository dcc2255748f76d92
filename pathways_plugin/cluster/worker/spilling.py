"""Carries a worker's arrays and programs from one device process to the next.

The spill file is in host memory, and belongs to the supervisor. It is a series of frames, each with
one of the records below or one of the head's own messages, which the next process replays.
"""

import dataclasses
import functools
import os
import time
from collections.abc import Iterator
from typing import Any

from pathways_plugin.cluster import messages, wire_format
from pathways_plugin.cluster.worker.executor import Executor
from pathways_plugin.common.errors import Code, StatusError, as_status
from pathways_plugin.common.specs import ArraySpec
from pathways_plugin.runtime.dispatcher import COMPLETION, Array
from pathways_plugin.runtime.operations import Operation
from pathways_plugin.runtime.tasks import Done
from pathways_plugin.transfers.staging import Block

_STUCK_PATIENCE_SECONDS = 1.0  # Work behind a stuck program may never end.
_POLL_SECONDS = 0.01
_READ_BYTES = 2**20


@dataclasses.dataclass
class _DeviceArray:
    put: messages.Put
    layout: Any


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
    block: Block | StatusError


_Record = _DeviceArray | _HostValue | _Staged | messages.ToWorker


class SpillWriter:
    """Make it on the executor's thread, and call `write` on another."""

    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self._outcomes: dict[int, StatusError | None] = {}  # Of the arrays that have been computed.
        self._sessions = {id: s for id, s in executor.sessions.items() if not s.is_closed}
        for session_id, session in self._sessions.items():
            for id in session.arrays:
                note = functools.partial(self._outcomes.__setitem__, id)
                executor.session(session_id).wait([id], note)

    def write(self, descriptor: int) -> None:
        """Waits for the work that is under way. Arrays whose work never ends are kept as errors."""
        executor, abandoned = self._executor, self._wait_for_work()
        if abandoned:  # Other workers may be waiting for our votes and pieces.
            lost = messages.Lost((executor.network.rank,), abandoned)
            executor.tell_head(messages.NeedsNewJob(lost))
        executor.has_spilled = True
        os.ftruncate(descriptor, 0)
        with open(descriptor, "wb", closefd=False) as file:
            file.seek(0)
            for record in self._records(abandoned):
                file.writelines(wire_format.frame(record))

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
                    f"{messages.SPILL_SECONDS:g} s, while the cluster had to form again.",
                )
            time.sleep(_POLL_SECONDS)

    def _records(self, abandoned: StatusError | None) -> Iterator[_Record]:
        for id, program in self._executor.programs.copy().items():
            yield messages.LoadProgram(id, program.source, program.facts)
        for session_id, session in self._sessions.items():
            for id, (source, _) in session.functions.items():
                yield messages.LoadFunction(session_id, id, source)
            for id, block in session.staging.blocks.copy().items():
                yield _Staged(session_id, id, block)
            for id, array in session.arrays.items():
                if error := self._outcomes.get(id, abandoned):
                    yield messages.Fail(session_id, [id], error)
                else:
                    yield self._record_of(session_id, id, array)

    def _record_of(self, session: int, id: int, array: Array) -> _Record:
        if isinstance(array.value, Done):
            return _HostValue(session, id, array.spec, array.value)
        if array.spec is COMPLETION:
            return _HostValue(session, id, array.spec, Done())
        shards = self._executor.machine.shards
        try:
            data = [shards.fetch(shard) for shard in shards.split(array.value)]
            put = messages.Put(session, id, array.spec, data)
            return _DeviceArray(put, shards.custom_layout(array.value))
        except Exception as error:  # It was donated.
            return messages.Fail(session, [id], as_status(error))


def restore(executor: Executor, descriptor: int) -> None:
    """Leaves the spill file as it is: the next process needs it if this job fails to form."""

    def replay(record: _Record) -> None:
        match record:
            case _DeviceArray(put, layout):
                (session := executor.session(put.session)).put(put, layout)
                session.dispatcher.queue.run()  # Now, so that host copies do not pile up.
            case _HostValue(session_id, id, spec, value):
                session = executor.session(session_id)
                array = session.arrays[id] = Array(spec, Operation())
                array.value = value
                session.dispatcher.queue.finish(array.operation)
            case _Staged(session_id, id, block):
                executor.session(session_id).staging.blocks[id] = block
            case _:
                executor.handle([record])

    frames, offset = wire_format.FrameReader(replay), 0
    while data := os.pread(descriptor, _READ_BYTES, offset):
        frames.feed(data)
        offset += len(data)
