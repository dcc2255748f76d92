"""Puts an allotment's work in the one order in which all its device processes hear of it.

Invariants:
  * Submitting never waits. One thread at a time takes what has gathered, and pickles it once for
    all the workers that get the same: whichever calls `flush` or, soon after, the one in `run`.
  * The epoch counts the losses of workers. Work and arrays carry the epoch in which they were
    made, and are lost if a worker that they need has been lost since, even once it is replaced.
  * Work that needs a lost worker either was sent before the survivors were told, or is never sent.
  * From `spill` until `open` there is no job, and work is held back in order. So it is after a
    loss, until the survivors have said whether they can go on.
"""

import collections
import concurrent.futures
import contextlib
import dataclasses
import itertools
import queue
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

from pathways_plugin.cluster import messages, wire_format
from pathways_plugin.cluster.head.layout import Ranks
from pathways_plugin.cluster.messages import ToWorker
from pathways_plugin.common import threads
from pathways_plugin.common.errors import Code, StatusError, as_status

T = TypeVar("T")
Answers = concurrent.futures.Future[dict[int, T]]  # By rank.
Sends = Sequence[tuple[Ranks, ToWorker]]

_NO_JOB = 0
_MAX_BATCH = 4096
_LINGER_SECONDS = 0.005  # How long work that nobody flushes, such as a `Free`, waits for company.


class Outbox(Protocol):
    """To one device process. Neither method waits."""

    def send(self, frame: Sequence[wire_format.Bytes]) -> None: ...

    def hang_up(self) -> None: ...


class Work(NamedTuple):
    """Messages that are all sent or, if a worker in `needs` was lost after `epoch`, none."""

    sends: Sends
    needs: Ranks = ()
    epoch: int = 0
    # If it is not sent, these fail on the workers that are left: their ranks, session and ids.
    results: tuple[Ranks, int, Sequence[int]] = (), 0, ()
    call: int = 0
    is_use: bool = True  # False for housekeeping, which does not keep an idle session's devices.


@dataclasses.dataclass
class _PendingCall:
    waiting_for: set[int]
    future: Answers[Any] = dataclasses.field(default_factory=concurrent.futures.Future)
    answers: dict[int, Any] = dataclasses.field(default_factory=dict)
    root: int | None = None  # If the workers gather their answers, the one that gives them.
    job: int | None = None  # The one that it was sent to, once it has been.


class Sequencer:
    def __init__(self) -> None:
        """Nothing is sent until a thread calls `run`, or `drain`."""
        self.epoch = 0
        self.uses = 0  # Counts the work that `is_use`, whether it was sent or held back.
        self._is_closed = False
        self.ids = itertools.count(1)  # Of everything: sessions, arrays, programs and calls.
        # A function in the queue is called in its turn, even while work is held back.
        self._queue = collections.deque[Work | Callable[[], None]]()
        self._alarm, self._has_alarm = queue.SimpleQueue[None](), False
        self._drains = 0
        self._is_running, self._sending = False, threading.Lock()
        self._lock = threading.Lock()
        self._losses: dict[int, tuple[int, StatusError]] = {}  # Each worker's last, with its epoch.
        self._down: frozenset[int] = frozenset()
        self._calls: dict[int, _PendingCall] = {}
        self._spilling = threading.Condition()  # Guards the next two.
        self._delaying_spill = 0
        self._delayed_spill: Callable[[], None] | None = None
        # Only the thread that holds `_sending` touches these.
        self._outboxes: dict[int, Outbox] = {}
        self._job = 0
        self._holds = {_NO_JOB}  # The reasons to hold work back: that, and `Settle` calls.
        self._held: list[Work] = []
        self._batches: dict[Ranks, list[ToWorker]] = {}  # No worker is in two of them.
        self._batched_ranks: set[int] = set()

    def submit(self, item: Work | Callable[[], None]) -> None:
        """It takes no lock, so it is safe in a finalizer."""
        self._queue.append(item)
        if not self._has_alarm:
            self._has_alarm = True
            self._alarm.put(None)

    def flush(self) -> None:
        if self._is_running:
            self.drain()

    def loss(self, ranks: Ranks, epoch: int) -> StatusError | None:
        """The error of any of those workers that is down, or was lost after that epoch."""
        if epoch < self.epoch or self._down:
            for rank, (when, error) in self._losses.items():
                if rank in ranks and (epoch < when or rank in self._down):
                    return as_status(error)
        return None

    def check(self, ranks: Ranks, epoch: int) -> None:
        if error := self.loss(ranks, epoch):
            # A copy: `error` would be in its own traceback, a cycle that keeps arrays alive.
            raise as_status(error)

    def ask(
        self, sends: Sequence[tuple[Ranks, messages.Call[T]]], epoch: int, is_use: bool = True
    ) -> Answers[T]:
        """Every worker that gets a message answers, and one error fails the whole."""
        needs = tuple(rank for ranks, _ in sends for rank in ranks)
        number, call = next(self.ids), _PendingCall(set(needs))
        for _, message in sends:
            message.call = number
            if isinstance(message, messages.Wait) and message.ranks:
                call.root = message.ranks[0]
        with self._lock:
            self.check(needs, epoch)
            self._calls[number] = call
        self.submit(Work(sends, needs, epoch, call=number, is_use=is_use))  # type: ignore[arg-type]
        self.flush()
        return call.future

    def take_answer(self, rank: int, answer: messages.Answer) -> None:
        with self._lock:
            if (call := self._calls.get(answer.call)) is None:
                return
            call.answers[rank] = answer.value
            call.waiting_for.discard(rank)
            if call.waiting_for and not (answer.error or answer.for_all):
                return
            del self._calls[answer.call]
        if answer.error:
            call.future.set_exception(answer.error)
        else:
            call.future.set_result(call.answers)

    def lose(self, ranks: Ranks, error: StatusError) -> None:
        """New work for those workers fails until they are back."""
        with self._lock:
            self._losses = self._losses | dict.fromkeys(ranks, (self.epoch + 1, error))
            self._down = self._down.union(ranks)
            self.epoch += 1
        for rank in ranks:
            self._fail_calls(rank, None, error)
        self.send_urgent(messages.Lost(ranks, error))

    @contextlib.contextmanager
    def settling(self, survivors: Ranks) -> Iterator[None]:
        """Around a `lose` that the job may outlast. Work sent to a stuck worker would be lost."""
        number, call = next(self.ids), _PendingCall(set(survivors))

        def ask() -> None:
            call.job = self._job
            self._add(survivors, messages.Settle(call=number))

        self.submit(lambda: self._holds.add(number))
        self._calls[number] = call
        call.future.add_done_callback(lambda _: self.submit(lambda: self._release(number)))
        yield
        self.submit(ask)

    def process_ended(self, rank: int, job: int, name: str) -> None:
        """Fails the calls that this job's device process had got and not answered."""
        error = StatusError(Code.DATA_LOSS, f"{name} stopped before it had done this.")
        self._fail_calls(rank, job, error)

    def send_urgent(self, message: ToWorker, ranks: Ranks | None = None) -> None:
        """To those workers or all of the job's, even while work is held back."""
        self.submit(lambda: self._add(ranks or tuple(self._outboxes), message))

    @contextlib.contextmanager
    def delaying_spill(self) -> Iterator[None]:
        """Held while a program with host callbacks runs. A callback may send work and wait for it,
        so holding work back would keep the program from ending."""
        with self._spilling:
            self._spilling.wait_for(lambda: self._delayed_spill is None)
            self._delaying_spill += 1
        try:
            yield
        finally:
            with self._spilling:
                self._delaying_spill -= 1
                if not self._delaying_spill:
                    self._stop_delaying(self._delayed_spill)

    def spill(self, ranks: Ranks) -> None:
        """Tells those workers that their job is over, and holds all later work back."""

        def spill() -> None:
            self._add(ranks, messages.Spill())
            self._holds.add(_NO_JOB)

        with self._spilling:
            self._delayed_spill = spill
            if not self._delaying_spill:
                self._stop_delaying(spill)
                return
        threads.call_later(
            messages.SPILL_SECONDS, lambda: self._stop_delaying(spill), threads.exit_process
        )

    def open(self, job: int, outboxes: Mapping[int, Outbox]) -> None:
        """A new job has formed. Its workers get the work that was held back."""

        def release() -> None:
            self._send_batches()
            self._outboxes, self._job, self._holds = dict(outboxes), job, {_NO_JOB}
            self._add(tuple(outboxes), messages.JobOpened())
            self._release(_NO_JOB)

        self._stop_delaying(self._delayed_spill)  # All who had to spill may have been lost first.
        with self._lock:
            self.submit(release)
            self._down = self._down.difference(outboxes)

    def run(self) -> None:
        self._is_running = True
        while not self._is_closed:
            self._alarm.get()
            drains = None
            while drains != (drains := self._drains):  # Others are flushing, so leave it to them.
                time.sleep(_LINGER_SECONDS)
            self._has_alarm = False
            self.drain()

    def close(self) -> None:
        self._is_closed = True
        self.submit(lambda: None)

    def drain(self) -> None:
        """Sends what has gathered, in batches. If another thread is at it, that one does."""
        while self._queue and self._sending.acquire(blocking=False):
            try:
                for _ in range(min(len(self._queue), _MAX_BATCH)):
                    self._take(self._queue.popleft())
                self._send_batches()
            finally:
                self._drains += 1
                self._sending.release()

    def _stop_delaying(self, spill: Callable[[], None] | None) -> None:
        with self._spilling:
            if spill and self._delayed_spill is spill:
                self.submit(spill)
                self._delayed_spill = None
                self._spilling.notify_all()

    def _fail_calls(self, rank: int, job: int | None, error: StatusError) -> None:
        for number, call in self._calls.copy().items():
            has_ended_early = job == call.job and call.root in (None, rank)
            if rank in call.waiting_for and (job is None or has_ended_early):
                self.take_answer(rank, messages.Answer(number, error=as_status(error)))

    def _take(self, item: Work | Callable[[], None]) -> None:
        if not isinstance(item, Work):
            item()
            return
        self.uses += item.is_use
        if not self._holds:
            self._dispatch(item)
        else:
            self._held.append(item)

    def _release(self, hold: int) -> None:
        self._holds.discard(hold)
        if not self._holds:
            held, self._held = self._held, []
            for work in held:
                self._dispatch(work)

    def _dispatch(self, work: Work) -> None:
        if error := self.loss(work.needs, work.epoch):
            ranks, session, ids = work.results
            if ids:
                self._add(ranks, messages.Fail(session, ids, error))
            self.take_answer(-1, messages.Answer(work.call, error=error))
            return
        if call := self._calls.get(work.call):
            call.job = self._job
        for ranks, message in work.sends:
            self._add(ranks, message)

    def _add(self, ranks: Ranks, message: ToWorker) -> None:
        if ranks in self._batches:
            self._batches[ranks].append(message)
        elif isinstance(message, messages.Free) and all((r,) in self._batches for r in ranks):
            for rank in ranks:  # Copies of so small a message cost less than ending the batches.
                self._batches[rank,].append(message)
        else:
            if not self._batched_ranks.isdisjoint(ranks):
                self._send_batches()
            self._batches[ranks] = [message]
            self._batched_ranks.update(ranks)

    def _send_batches(self) -> None:
        batches, self._batches = self._batches, {}
        self._batched_ranks.clear()
        for ranks, batch in batches.items():
            frame = wire_format.frame(batch)
            for rank in ranks:
                if outbox := self._outboxes.get(rank):
                    outbox.send(frame)
