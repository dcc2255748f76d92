"""One client's work, run as soon as its inputs exist.

Invariants:
  * Submitting never waits and never runs anything. Work runs in `run`, which any thread may call
    and which may block for as long as XLA likes. Whoever makes work runnable calls it afterwards.
  * Ordered jobs run one at a time, first in, first out. Other jobs overtake them freely.
  * A job whose input failed does not run, and takes on that failure.
  * A finished job holds nothing but its error, so memory goes as soon as its last user does.
"""

import collections
import threading
from collections.abc import Callable, Collection

from pathways_plugin.compat import profiler
from pathways_plugin.errors import Code, StatusError, as_status

_CLOSED = StatusError(Code.CANCELLED, "The session has ended.")


class Job:
    """`action` returns true if it has arranged to call `JobQueue.finish` later."""

    __slots__ = ("action", "cost", "dependents", "error", "inputs", "missing", "on_end", "ordered")

    def __init__(self, cost: int = 0, ordered: bool = False) -> None:
        self.action: Callable[[], bool | None] | None = None
        self.on_end: Callable[[StatusError | None], None] | None = None
        self.cost = cost
        self.ordered = ordered
        self.inputs: Collection[Job] = ()
        self.missing = 0
        self.dependents: list[Job] | None = []  # None once finished.
        self.error: StatusError | None = None

    @property
    def is_finished(self) -> bool:
        return self.dependents is None


class JobQueue:
    def __init__(self, backlog_limit: int, before_ordered: Callable[[], None]) -> None:
        self._backlog_limit = backlog_limit
        self._before_ordered = before_ordered
        self._lock = threading.Lock()
        self._ordered: collections.deque[Job] = collections.deque()
        self._runnable: collections.deque[Job] = collections.deque()
        self._ordered_is_running = False
        self._backlog = 0
        self._waiting_for_room: list[Callable[[], None]] = []
        self._closed = False
        self._idling: object = None  # A profile's span, while ordered jobs wait and none runs.

    def submit(self, job: Job, inputs: Collection[Job], after: Collection[Job] = ()) -> None:
        """`job` also waits for the jobs in `after`, whether or not they succeed."""
        job.inputs = inputs
        with self._lock:
            self._backlog += job.cost
            for earlier in (*inputs, *after) if after else inputs:
                if earlier.dependents is not None:
                    earlier.dependents.append(job)
                    job.missing += 1
            if job.ordered:
                self._ordered.append(job)
                self._note_idling()
            elif not job.missing:
                self._runnable.append(job)

    def finish(self, job: Job, error: StatusError | None = None) -> None:
        on_end = job.on_end
        job.error, job.action, job.on_end, job.inputs = error, None, None, ()
        with self._lock:
            self._backlog -= job.cost
            for dependent in job.dependents or ():
                dependent.missing -= 1
                if not dependent.missing and not dependent.ordered:
                    self._runnable.append(dependent)
            job.dependents = None
            if job.ordered:
                self._ordered_is_running = False
                self._note_idling()
        if on_end:
            on_end(error)
        if self._waiting_for_room and self._backlog <= self._backlog_limit:
            self.make_room()

    def run(self) -> None:
        while self._runnable or self._ordered:
            with self._lock:
                if self._runnable:
                    job = self._runnable.popleft()
                elif self._ordered and not (self._ordered_is_running or self._ordered[0].missing):
                    job = self._ordered.popleft()
                    self._ordered_is_running, self._idling = True, None
                    self._before_ordered()
                else:
                    return
            self._perform(job)

    def is_idle(self) -> bool:
        return not self._backlog

    def count_ordered(self) -> int:
        """Those that have not started."""
        return len(self._ordered)

    def has_ordered_work(self) -> bool:
        """Whether another ordered job could run at once. Only the one that is running may ask."""
        return bool(self._ordered) and not self._ordered[0].missing

    def _note_idling(self) -> None:
        if profiler.is_tracing() and self._ordered and not self._ordered_is_running:
            self._idling = self._idling or profiler.Span("pathways.queue")

    def _perform(self, job: Job) -> None:
        error = _CLOSED if self._closed else None
        for source in job.inputs:
            error = error or source.error
        if error is None and job.action:
            try:
                if job.action():
                    return
            except Exception as failure:
                error = as_status(failure)
                failure.__traceback__ = None  # A frame that names it would keep its arrays alive.
        self.finish(job, error)

    def when_there_is_room(self, callback: Callable[[], None]) -> None:
        """Calls back, now or later, when the cost of the unfinished jobs is within the limit."""
        with self._lock:
            if self._backlog > self._backlog_limit:
                self._waiting_for_room.append(callback)
                return
        callback()

    def make_room(self) -> None:
        """Lets everyone through who is waiting for room, whatever the backlog."""
        with self._lock:
            callbacks, self._waiting_for_room = self._waiting_for_room, []
        for callback in callbacks:
            callback()

    def close(self) -> None:
        """Jobs that have not started fail from now on, instead of running."""
        self._closed = True
