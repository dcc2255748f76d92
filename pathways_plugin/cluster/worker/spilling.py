"""Carries a worker's arrays and programs from one device process to the next, in shared memory."""

import functools
import os
import time
from typing import Any

from pathways_plugin.cluster import frames as cluster
from pathways_plugin.cluster.worker.executor import Executor
from pathways_plugin.common.errors import Code, StatusError, as_status
from pathways_plugin.runtime.dispatcher import COMPLETION, Array
from pathways_plugin.runtime.operations import Operation
from pathways_plugin.runtime.tasks import Done

_JAMMED_PATIENCE_SECONDS = 1.0  # Work behind a jammed program may never end.
_POLL_SECONDS = 0.01
_READ_BYTES = 2**20


class Parking:
    """Make it on the executor's thread, and call `finish` on another."""

    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self._outcomes: dict[int, StatusError | None] = {}
        self._sessions = {s: work for s, work in executor.sessions.items() if not work.is_closed}
        for session, work in self._sessions.items():
            for id in work.arrays:
                executor.work(session).wait([id], functools.partial(self._outcomes.__setitem__, id))

    def finish(self, descriptor: int) -> None:
        executor, cut_short = self._executor, self._wait_for_work()
        if cut_short:
            executor.tell_head(("gave_up", cut_short))
        executor.is_parked = True
        os.ftruncate(descriptor, 0)
        with open(descriptor, "wb", closefd=False) as file:
            file.seek(0)
            for id, program in executor.programs.copy().items():
                file.writelines(cluster.frame(("program", id, program.source, program.facts)))
            for session, work in self._sessions.items():
                for id, (source, _) in work.functions.items():
                    file.writelines(cluster.frame(("function", session, id, source)))
                for id, data in work.staged.held.copy().items():
                    file.writelines(cluster.frame(("staged", session, id, data)))
                for id, array in work.arrays.items():
                    contents = self._outcomes.get(id, cut_short) or self._contents(array)
                    file.writelines(cluster.frame(("array", session, id, array.spec, contents)))

    def _wait_for_work(self) -> StatusError | None:
        executor, started = self._executor, time.monotonic()
        while True:
            waited, jammed = time.monotonic() - started, executor.gangs.jammed.copy()
            busy = [work for work in self._sessions.values() if not work.dispatcher.queue.is_idle()]
            if not (busy or executor.busy or not executor.gangs.is_idle()):
                return None
            blocked = executor.machine.devices_held_up_by(jammed)
            hopeless = jammed and not executor.busy and all(w.devices & blocked for w in busy)
            if hopeless and waited > _JAMMED_PATIENCE_SECONDS:
                return next(iter(jammed.values()))
            if waited > cluster.PARKING_SECONDS:
                return StatusError(
                    Code.DATA_LOSS,
                    f"This was still running on worker {executor.gangs.peers.rank} after "
                    f"{cluster.PARKING_SECONDS:g} s, while the cluster had to form again.",
                )
            time.sleep(_POLL_SECONDS)

    def _contents(self, array: Array) -> Any:
        if isinstance(array.value, Done):
            return array.value
        shards = self._executor.machine.shards
        if array.spec is COMPLETION:
            return Done()
        try:
            parts = [shards.fetch(shard) for shard in shards.split(array.value)]
            return parts, shards.custom_layout(array.value)
        except Exception as error:  # It was donated.
            return as_status(error)


def restore(executor: Executor, descriptor: int) -> None:
    """Leaves it parked, in case this job never opens."""

    def take(record: Any) -> None:
        match record:
            case "program", id, source, facts:
                executor.load(id, source, facts)
            case "function", session, id, source:
                executor.work(session).load_function(id, source)
            case "staged", session, id, data:
                executor.work(session).staged.held[id] = data
            case "array", session, id, _, StatusError() as error:
                executor.work(session).fail([id], error)
            case "array", session, id, spec, (list(parts), layout):
                (work := executor.work(session)).put(id, spec, parts, layout)
                work.dispatcher.queue.run()
            case "array", session, id, spec, value:
                array = (work := executor.work(session)).arrays[id] = Array(spec, Operation())
                array.value = value
                work.dispatcher.queue.finish(array.operation)

    frames, offset = cluster.FrameReader(take), 0
    while data := os.pread(descriptor, _READ_BYTES, offset):
        frames.feed(data)
        offset += len(data)
