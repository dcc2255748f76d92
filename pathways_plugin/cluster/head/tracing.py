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
        self._asking = threading.Lock()
        self._stopping: tuple[int, _Stopped] | None = None  # When it was asked to, and the answer.

    @property
    def is_tracing(self) -> bool:
        return self._owner is not None

    def start(self, owner: object, options: tracer.TraceOptions) -> None:
        with self._lock:
            if self._owner is not None:
                raise as_status(tracer.ALREADY_TRACING)
            ranks = self._workers.ranks_that_are_up()
            self._ranks = self._workers.ask(ranks, messages.StartTrace(options)).result().keys()
            self._stopping, self._endings, self._owner = None, self._jobs.endings, owner

    def stop_early(self) -> list[_Stopped]:
        """As the allotment ends. It does not wait, and `stop` gives the traces later."""
        return [self._ask_to_stop()[1]] if self.is_tracing else []

    def stop(self, owner: object) -> list[Trace]:
        with self._lock:
            if self._owner is not owner:
                return []
            try:
                now, stopped = self._ask_to_stop()
                answers = stopped.result()
            finally:
                self._owner = None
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
        """Only the first call for each trace asks."""
        with self._asking:
            ranks, stop = self._workers.ranks_that_are_up(), messages.StopTrace()
            self._stopping = self._stopping or (time.time_ns(), self._workers.ask(ranks, stop))
            return self._stopping
