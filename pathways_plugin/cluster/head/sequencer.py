"""The one order in which every worker hears of work.

Invariants:
  * Sending never waits. One thread takes what has gathered, and pickles it once for all the workers
    that get the same.
  * The clock counts losses. Work and values are stamped with it, and one that is older than a loss
    of a worker that it needs is lost, even after that worker is replaced.
  * Work that needs a lost worker either was sent before the survivors were told, or is never sent.
"""

import concurrent.futures
import contextlib
import dataclasses
import itertools
import queue
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from pathways_plugin.cluster import frames
from pathways_plugin.cluster.frames import Bytes, Message
from pathways_plugin.cluster.head.layout import Ranks
from pathways_plugin.common.errors import Code, StatusError, as_status
from pathways_plugin.common.threads import call_later, carry_on

Answers = concurrent.futures.Future[dict[int, Any]]  # By rank.
Sends = Sequence[tuple[Ranks, Message]]

_MAX_BATCH = 4096


class Link(Protocol):
    """To one device process. Neither method waits."""

    def send(self, parts: Sequence[Bytes]) -> None: ...

    def hang_up(self) -> None: ...


class Order(NamedTuple):
    sends: Sends
    needs: Ranks = ()
    stamp: int = 0
    # If it cannot be sent, these fail on the workers that are left: their ranks, session and ids.
    results: tuple[Ranks, int, Sequence[int]] = (), 0, ()
    call: int = 0


@dataclasses.dataclass
class _Call:
    waiting_for: set[int]
    future: Answers = dataclasses.field(default_factory=Answers)
    answers: dict[int, Any] = dataclasses.field(default_factory=dict)
    job: int | None = None  # The one that it was sent to.


class Sequencer:
    def __init__(self) -> None:
        self.clock = 0
        self.ids = itertools.count(1)  # Of everything: sessions, values, programs and calls.
        self._queue: queue.SimpleQueue[Order | Callable[[], None]] = queue.SimpleQueue()
        self.send = self._queue.put  # A finalizer may call this.
        self._lock = threading.Lock()
        self._losses: dict[int, tuple[int, StatusError]] = {}  # Each worker's last, and when.
        self._down: frozenset[int] = frozenset()
        self._calls: dict[int, _Call] = {}
        self._regrouping = threading.Condition()
        self._calling_back = 0
        self._park: Callable[[], None] | None = None  # While it is put off.
        # Only the thread touches these.
        self._links: dict[int, Link] = {}
        self._job = 0
        self._held: list[Order] | None = []
        self._batch: list[Message] = []
        self._batch_ranks: Ranks = ()
        threading.Thread(target=self._run, name="sequencer", daemon=True).start()

    def loss(self, ranks: Ranks, stamp: int) -> StatusError | None:
        if stamp < self.clock or self._down:
            for rank, (when, error) in self._losses.items():
                if rank in ranks and (stamp < when or rank in self._down):
                    return as_status(error)
        return None

    def check(self, ranks: Ranks, stamp: int) -> None:
        if error := self.loss(ranks, stamp):
            raise as_status(error)  # One that this frame named would keep its callers' alive.

    def ask(self, needs: Ranks, stamp: int, make: Callable[[int], Sends]) -> Answers:
        """`make` takes the call's id. All of `needs` answer, and one error fails the whole."""
        call_id, call = next(self.ids), _Call(set(needs))
        with self._lock:
            self.check(needs, stamp)
            self._calls[call_id] = call
        self.send(Order(make(call_id), needs, stamp, call=call_id))
        return call.future

    def answer(self, rank: int, call_id: int, answer: Any, error: StatusError | None) -> None:
        with self._lock:
            if (call := self._calls.get(call_id)) is None:
                return
            call.answers[rank] = answer
            call.waiting_for.discard(rank)
            if call.waiting_for and not error:
                return
            del self._calls[call_id]
        if error:
            call.future.set_exception(error)
        else:
            call.future.set_result(call.answers)

    def lose(self, ranks: Ranks, error: StatusError) -> None:
        with self._lock:
            self._losses = self._losses | dict.fromkeys(ranks, (self.clock + 1, error))
            self._down = self._down.union(ranks)
            self.clock += 1
        for rank in ranks:
            self._fail_calls(rank, None, error)
        self.interrupt(("lost", ranks, error))

    def link_closed(self, rank: int, job: int, name: str) -> None:
        error = StatusError(Code.DATA_LOSS, f"{name} stopped before it had done this.")
        self._fail_calls(rank, job, error)

    def interrupt(self, message: Message, ranks: Ranks | None = None) -> None:
        """Reaches workers even while they are parking."""
        self.send(lambda: self._add(ranks or tuple(self._links), message))

    @contextlib.contextmanager
    def putting_off_parking(self) -> Iterator[None]:
        """For a program with callbacks, which may need work of their own to get through."""
        with self._regrouping:
            self._regrouping.wait_for(lambda: self._park is None)
            self._calling_back += 1
        try:
            yield
        finally:
            with self._regrouping:
                self._calling_back -= 1
                if not self._calling_back:
                    self._park_now(self._park)

    def park(self, ranks: Ranks) -> None:
        def hold() -> None:
            self._add(ranks, ("park",))
            self._held = []

        with self._regrouping:
            self._park = hold
            if not self._calling_back:
                self._park_now(hold)
                return
        call_later(frames.PARKING_SECONDS, lambda: self._park_now(hold), carry_on)

    def _park_now(self, hold: Callable[[], None] | None) -> None:
        with self._regrouping:
            if hold and self._park is hold:
                self.send(hold)
                self._park = None
                self._regrouping.notify_all()

    def open(self, job: int, links: Mapping[int, Link]) -> None:
        def release() -> None:
            self._flush()
            held, self._held, self._links, self._job = self._held, None, dict(links), job
            self._add(tuple(links), ("open",))
            for order in held or ():
                self._dispatch(order)

        self._park_now(self._park)  # If every worker that had to park was lost first.
        with self._lock:
            self.send(release)
            self._down = self._down.difference(links)

    def _fail_calls(self, rank: int, job: int | None, error: StatusError) -> None:
        for call_id, call in self._calls.copy().items():
            if rank in call.waiting_for and job in (None, call.job):
                self.answer(rank, call_id, None, as_status(error))

    def _run(self) -> None:
        while True:
            self._take(self._queue.get())
            for _ in range(min(self._queue.qsize(), _MAX_BATCH)):
                self._take(self._queue.get())
            self._flush()

    def _take(self, item: Order | Callable[[], None]) -> None:
        if not isinstance(item, Order):
            item()
        elif self._held is None:
            self._dispatch(item)
        else:
            self._held.append(item)

    def _dispatch(self, order: Order) -> None:
        if error := self.loss(order.needs, order.stamp):
            ranks, session, ids = order.results
            self._add(ranks, ("fail", session, ids, error))
            self.answer(-1, order.call, None, error)
            return
        if call := self._calls.get(order.call):
            call.job = self._job
        for ranks, message in order.sends:
            self._add(ranks, message)

    def _add(self, ranks: Ranks, message: Message) -> None:
        if ranks is not self._batch_ranks and ranks != self._batch_ranks:
            self._flush()
            self._batch_ranks = ranks
        self._batch.append(message)

    def _flush(self) -> None:
        if self._batch:
            parts, self._batch = frames.frame(self._batch), []
            for rank in self._batch_ranks:
                if link := self._links.get(rank):
                    link.send(parts)
