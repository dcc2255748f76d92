"""Watches one allotment's device processes, and turns what they do into the queue's events."""

import collections
from collections.abc import Callable, Sequence
from typing import Any

from pathways_plugin.allotments.claim import Claim, Spillage, State
from pathways_plugin.allotments.line import Line
from pathways_plugin.cluster import messages
from pathways_plugin.cluster.head.cluster import Cluster
from pathways_plugin.cluster.head.jobs import LocalDevices
from pathways_plugin.cluster.head.sequencer import Answers
from pathways_plugin.common.errors import StatusError
from pathways_plugin.server.allotment import Allotment

_START_SECONDS = 300.0
_ANSWER_SECONDS = _FINISH_SECONDS = 5.0


class Processes:
    """Only the manager uses it, with its lock held."""

    def __init__(self, cluster: Cluster, number: int, on_change: Callable[[], None]) -> None:
        self.cluster, self.allotment = cluster, Allotment(cluster, number)
        self.failure = ""  # Why its sessions had to end.
        self._uses, self._on_change = cluster.uses, on_change
        self._activity: Answers[messages.Activity] | None = None
        self._finishing: list[Answers[Any]] | None = None
        self._asked_at = self._kill_at = 0.0
        cluster.jobs.on_change, cluster.jobs.on_failure = on_change, self._fail

    @property
    def is_ready(self) -> bool:
        """Whether sessions may begin. With every slice down they may, to wait for a worker."""
        return self.cluster.ready.is_set() or self.cluster.jobs.is_down

    def start(self, ids: Sequence[int], devices: LocalDevices) -> None:
        self.allotment.server_ids = ids
        self.cluster.jobs.resume(devices)

    def tell_news(self, line: Line, claim: Claim) -> None:
        jobs = self.cluster.jobs
        if self._uses != (uses := self.cluster.uses):
            self._uses = uses
            line.used(claim)
        if claim.state is State.STARTING:
            if jobs.is_open or jobs.is_down:
                line.started(claim)
            elif line.now - claim.since > _START_SECONDS:
                self._fail(f"its processes were not ready after {_START_SECONDS:g} s")
        if self.failure:
            line.end(claim)
            self._end_sessions()  # One may have begun since the failure.
        if claim.state is State.ENDING:
            self._stop(line.now)
        if claim.state in (State.SPILLING, State.ENDING) and not jobs.has_processes():
            line.vacated(claim)
        if self._activity and self._activity.done():
            self._answer(line, claim, self._activity)
            self._activity = None
        elif self._activity and line.now - self._asked_at > _ANSWER_SECONDS:
            line.stays(claim, "its device process does not answer")  # So that another is asked.
            self._activity = None

    def ask_to_give_way(self, line: Line, claim: Claim) -> None:
        self._activity, self._asked_at = None, line.now
        try:
            if self.cluster.jobs.is_down:
                line.would_spill(claim, Spillage({}, {}))
            else:
                self._activity = self.cluster.ask_activity()
                self._activity.add_done_callback(lambda _: self._on_change())
        except StatusError:  # A worker has just been lost.
            line.stays(claim, "")

    def _stop(self, now: float) -> None:
        if self._finishing is None:
            self._finishing, self._kill_at = self.cluster.finish(), now + _FINISH_SECONDS
        if now > self._kill_at or all(answers.done() for answers in self._finishing):
            self.cluster.jobs.stop()

    def _answer(self, line: Line, claim: Claim, answers: Answers[messages.Activity]) -> None:
        if answers.exception() or any(worker.is_busy for worker in answers.result().values()):
            line.stays(claim, "")
        elif self.cluster.has_python_state:
            line.stays(claim, "its colocated objects and globals cannot be moved")
        elif self.cluster.tracer.is_tracing:
            line.stays(claim, "it is being profiled")
        else:
            needed, free = collections.Counter[str](), dict[str, int]()
            for worker in answers.result().values():
                needed[worker.host] += worker.spill_bytes
                free[worker.host] = worker.free_bytes
            line.would_spill(claim, Spillage(needed, free))

    def _fail(self, reason: str) -> None:
        """Without the manager's lock, so that the sessions end before their work's errors show."""
        self.failure = self.failure or f"{reason[:1].lower()}{reason[1:]}"
        self._end_sessions()
        self._on_change()

    def _end_sessions(self) -> None:
        what = "This session has lost its devices and its arrays"
        what = what if self.cluster.ready.is_set() else "This session's devices did not start"
        for tenant in self.allotment.tenants.copy():
            tenant.end(f"{what}: {self.failure}. The server's log may say more.")
