"""Traces every device process of an allotment."""

import dataclasses
import threading
import time
from collections.abc import Collection

from pathways_plugin.cluster import messages
from pathways_plugin.cluster.head.jobs import Endings, Jobs
from pathways_plugin.cluster.head.sequencer import Answers
from pathways_plugin.cluster.head.workers import Workers
from pathways_plugin.common.errors import Code, StatusError, as_status
from pathways_plugin.profiling import tracer
from pathways_plugin.profiling.traces import Trace

_Stopped = Answers[tuple[int, list[Trace]]]


class ClusterTracer:
    def __init__(self, workers: Workers, jobs: Jobs) -> None:
        self._workers, self._jobs, self._lock = workers, jobs, threading.Lock()
        self._endings: Endings = {}  # Of the job in which the trace began.
        self._ranks: Collection[int] = ()
        self._owner: object = None
        self._stopped_early: tuple[int, _Stopped] | None = None

    @property
    def is_tracing(self) -> bool:
        return self._owner is not None

    def start(self, owner: object, options: tracer.TraceOptions) -> None:
        with self._lock:
            if self._owner is not None:
                raise as_status(tracer.ALREADY_TRACING)
            ranks = self._workers.ranks_that_are_up()
            self._ranks = self._workers.ask(ranks, messages.StartTrace(options)).result().keys()
            self._owner, self._endings = owner, self._jobs.endings

    def stop_early(self) -> list[_Stopped]:
        """As the allotment ends. It does not wait, and `stop` gives the traces later."""
        if not self.is_tracing:
            return []
        self._stopped_early = self._ask_to_stop()
        return [self._stopped_early[1]]

    def stop(self, owner: object) -> list[Trace]:
        with self._lock:
            if self._owner is not owner:
                return []
            self._owner = None
            now, stopped = self._stopped_early or self._ask_to_stop()
            answers = stopped.result()
            for rank in self._ranks:
                if (cause := self._endings.get(rank)) and not answers.get(rank, (0, []))[1]:
                    raise StatusError(
                        Code.DATA_LOSS,
                        f"The trace of worker {rank} went with its device process: {cause}.",
                    )
        return [  # Shifted from each worker's clock to the head's.
            dataclasses.replace(trace, started_ns=trace.started_ns + now - their_now)
            for _, (their_now, captured) in sorted(answers.items())
            for trace in captured
        ]

    def _ask_to_stop(self) -> tuple[int, _Stopped]:
        ranks = self._workers.ranks_that_are_up()
        return time.time_ns(), self._workers.ask(ranks, messages.StopTrace())
