"""A queue of operations, each of which runs as soon as its inputs exist: a dependency graph.

Invariants:
  * Submitting never waits and never runs anything. Operations run in `run`, which any thread may
    call and which may block for as long as XLA likes. Whoever makes one runnable calls it then.
  * Ordered operations run one at a time, first in, first out. Others overtake them freely.
  * An operation whose input failed does not run, and takes on that failure.
  * A program ends without waiting for the client to run its posted callbacks. Until its
    `confirmation` says that they went well, other programs may use its results, but nothing reads
    them or what was made from them.
  * A finished operation holds nothing but its error, so memory goes with its last user.
"""

import collections
import threading
from collections.abc import Callable, Collection

from pathways_plugin.common import threads
from pathways_plugin.common.errors import Code, StatusError, as_status
from pathways_plugin.compat import profiler

OnEnd = Callable[[StatusError | None], None]

SESSION_ENDED = StatusError(Code.CANCELLED, "The session has ended.")


class Operation:
    """`action` returns true if it has arranged to call `OperationQueue.finish` later."""

    __slots__ = (
        *("action", "confirmation", "cost", "dependents", "error", "inputs", "missing", "on_end"),
        *("ordered", "runs_ahead"),
    )

    def __init__(self, cost: int = 0, ordered: bool = False, runs_ahead: bool = False) -> None:
        # Whether it runs without waiting for its inputs' confirmations, and inherits them instead.
        self.runs_ahead = runs_ahead
        self.confirmation: Operation | None = None
        self.action: Callable[[], bool | None] | None = None
        self.on_end: OnEnd | None = None
        self.cost = cost  # What it adds to the queue's backlog until it finishes.
        self.ordered = ordered
        self.inputs: Collection[Operation] = ()
        self.missing = 0  # How many earlier operations it is still waiting for.
        self.dependents: list[Operation] | None = []  # None once finished.
        self.error: StatusError | None = None

    @property
    def is_finished(self) -> bool:
        return self.dependents is None

    @property
    def is_good(self) -> bool:
        confirmation = self.confirmation
        is_confirmed = not confirmation or confirmation.is_good
        return self.dependents is None and not self.error and is_confirmed


class OperationQueue:
    def __init__(
        self,
        backlog_limit: int,
        before_ordered: Callable[[], None],
        after_run: Callable[[], None] | None = None,
    ) -> None:
        self._backlog_limit = backlog_limit
        self._before_ordered, self._after_run = before_ordered, after_run
        self._lock = threading.Lock()
        self._ordered: collections.deque[Operation] = collections.deque()
        self._runnable: collections.deque[Operation] = collections.deque()
        self._ordered_is_running = False
        self._backlog = 0
        self._waiting_for_room: list[Callable[[], None]] = []
        self._closed = False
        self._idling: object = None  # A profiler span: ordered operations wait, and none runs.

    def submit(
        self, operation: Operation, inputs: Collection[Operation], after: Collection[Operation] = ()
    ) -> None:
        """`operation` also waits for the operations in `after`, whether or not they succeed."""
        operation.inputs = inputs
        with self._lock:
            self._backlog += operation.cost
            for earlier in (*inputs, *after) if after else inputs:
                if earlier.dependents is not None:
                    earlier.dependents.append(operation)
                    operation.missing += 1
            if operation.ordered:
                self._ordered.append(operation)
                self._note_idling()
            elif not operation.missing:
                self._runnable.append(operation)

    def finish(self, operation: Operation, error: StatusError | None = None) -> None:
        on_end = operation.on_end
        operation.error, operation.inputs = error, ()
        operation.action = operation.on_end = None
        with self._lock:
            self._backlog -= operation.cost
            for dependent in operation.dependents or ():
                dependent.missing -= 1
                if not dependent.missing and not dependent.ordered:
                    self._runnable.append(dependent)
            operation.dependents = None
            if operation.ordered:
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
                    operation = self._runnable.popleft()
                elif self._ordered and not (self._ordered_is_running or self._ordered[0].missing):
                    operation = self._ordered.popleft()
                    self._ordered_is_running, self._idling = True, None
                    self._before_ordered()
                else:
                    break
            self._perform(operation)
        if self._after_run:
            self._after_run()

    def add_confirmation(self, operation: Operation, confirmation: Operation) -> None:
        """For an operation that is running."""
        if (earlier := operation.confirmation) and earlier is not confirmation:
            self.submit(both := Operation(), [earlier, confirmation])
            confirmation = both
        operation.confirmation = confirmation

    def is_idle(self) -> bool:
        return not self._backlog

    def count_ordered(self) -> int:
        """How many ordered operations have not started."""
        return len(self._ordered)

    def has_ordered_work(self) -> bool:
        """Whether the next ordered operation could run at once. Only the running one may ask."""
        return bool(self._ordered) and not self._ordered[0].missing

    def _note_idling(self) -> None:
        if profiler.is_tracing() and self._ordered and not self._ordered_is_running:
            self._idling = self._idling or profiler.Span("pathways.queue")

    def _perform(self, operation: Operation) -> None:
        error = SESSION_ENDED if self._closed else None
        for source in operation.inputs:
            error = error or source.error
            if not (confirmation := source.confirmation):
                continue
            if confirmation.is_finished:
                error = error or confirmation.error
            elif operation.runs_ahead:
                self.add_confirmation(operation, confirmation)
            elif not error:
                with self._lock:
                    self._backlog -= operation.cost
                self.submit(operation, operation.inputs, [confirmation])
                return
        if error is None and operation.action:
            try:
                if operation.action():
                    return
            except Exception as failure:
                error = as_status(failure)
                failure.__traceback__ = None  # Its frames would keep the arguments' memory alive.
        self.finish(operation, error)

    def when_there_is_room(self, callback: Callable[[], None]) -> None:
        """Calls back, now or later, when the cost of unfinished operations is within the limit."""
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
        """Operations that have not started fail from now on, instead of running."""
        self._closed = True


def run_on(pool: threads.Pool, work: Callable[[], object], end: OnEnd) -> bool:
    """For an operation's action that has to block: does `work` on the pool, and then calls `end`
    with its error, if any. Gives true, which tells the queue that the operation is not over."""

    def run() -> None:
        failure = None
        try:
            work()
        except Exception as error:
            failure, error.__traceback__ = as_status(error), None
        end(failure)

    pool.submit(run)
    return True
