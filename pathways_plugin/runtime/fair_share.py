"""A fair-share scheduler: sessions that use the same devices take weighted turns on them.

The technique is that of Linux's CFS. A session's virtual time is how long it has held devices that
another session wanted, divided by its weight, and the lowest virtual time goes next.

Invariants:
  * A device has at most one holder, and a session that waits holds no device.
  * A holder has few programs in flight, so that its turn can end soon after another session asks.
  * Virtual time is counted from that of the lowest competitor, so an idle session earns no credit.
"""

import collections
import contextlib
import dataclasses
import itertools
import math
import threading
import time
from collections.abc import Callable, Hashable
from typing import Any

from pathways_plugin.common import threads
from pathways_plugin.common.errors import StatusError, as_status
from pathways_plugin.runtime.operations import SESSION_ENDED

# A change of holder leaves the devices idle for a moment, so a turn lasts at least this long.
TIME_SLICE_SECONDS = 0.1
# A holder that reads each result before it sends the next step keeps its turn across this gap.
_GRACE_SECONDS = 0.002
# Others' programs can run beside a long one: on a CPU, and on a GPU if they are in another process.
PATIENCE_SECONDS = 0.5
_MAX_IN_FLIGHT = 2  # One program that runs, and one queued behind it.
# Programs count as short while this many fit in a time slice.
_SHORT_PROGRAMS_PER_SLICE = 12

# To wait for a program in another process takes a round trip, which is longer than a tiny program.
# So while nobody else wants the devices, a batch of tiny programs counts as one in flight.
_BATCH_SIZE = 16
_TINY_SECONDS = TIME_SLICE_SECONDS / (_MAX_IN_FLIGHT * _BATCH_SIZE)
_REMEMBERED_PROGRAMS = 4096

Devices = frozenset[int]


@dataclasses.dataclass(slots=True)
class _Batch:
    """Launches in a row, of which only the last is waited for. The other fields describe it."""

    size: int
    program: Hashable
    completion: Any
    launched: float


class Scheduler:
    """The state that all shares have in common. It has no thread: waiting shares do the work."""

    def __init__(self, patience: float = math.inf) -> None:
        """A holder loses its turn when one program takes longer than `patience` seconds."""
        self.patience = patience
        self.changed = threading.Condition()  # Guards this object and all of its shares.
        self.shares: set[Share] = set()
        self.arrivals = itertools.count()  # Their order breaks ties in virtual time.
        self._charged_until = time.monotonic()

    def charge_holders(self) -> float:
        """Brings virtual times up to now, which it returns. Call it before competitors change."""
        now = time.monotonic()
        elapsed, self._charged_until = now - self._charged_until, now
        contests = [
            (share, share._competitors(share._holds)) for share in self.shares if share._holds
        ]
        for holder, competitors in contests:
            if competitors:
                holder._virtual_time += elapsed / holder._weight
        for holder, competitors in contests:
            lowest = min(share._virtual_time for share in (holder, *competitors))
            for share in (holder, *competitors):
                share._virtual_time -= lowest
        return now


class Share:
    """One session's share of the devices. One thread at a time calls `launch`."""

    def __init__(
        self, scheduler: Scheduler, weight: float, server_id: Callable[[int], int] = int
    ) -> None:
        """`server_id` turns the session's own id for a device into the one that all agree on."""
        self.is_contended = False  # Whether other sessions exist. If not, skip `launch`.
        self._scheduler, self._weight, self._server_id = scheduler, weight, server_id
        self._virtual_time, self._arrival = 0.0, 0
        self._holds: Devices = frozenset()
        self._wants: Devices = frozenset()
        self._in_flight: dict[Devices, collections.deque[_Batch]] = {}
        self._tiny_programs: set[Hashable] = set()
        self._launch_times = collections.deque[float](maxlen=_SHORT_PROGRAMS_PER_SLICE)
        self._is_launching = self._is_draining = False
        self._turn_began = self._last_active = 0.0
        with scheduler.changed:
            scheduler.shares.add(self)
            self._update_contention()

    def launch(
        self,
        devices: Devices,
        program: Hashable,
        start: Callable[[], list[Any]],
        has_more: Callable[[], bool],
    ) -> list[Any]:
        """Waits for this session's turn on `devices`, then returns `start()`.

        `program` identifies what `start` launches. The last value that `start` returns must become
        ready when that ends. `has_more` tells whether the session has another program queued.
        """
        changed, devices = self._scheduler.changed, frozenset(map(self._server_id, devices))
        with changed:
            self._is_launching = True
            earlier = self._in_flight.setdefault(devices, collections.deque())
            joins = bool(earlier) and self._may_join(earlier[-1], program, devices)
            oldest = earlier.popleft() if len(earlier) >= _MAX_IN_FLIGHT and not joins else None
        try:
            if oldest is not None:
                _wait_for(oldest.completion)
                self._learn_length(oldest)
            self._acquire(devices)
            self._launch_times.append(now := time.monotonic())
            values = start()
            with changed:
                size = earlier.pop().size + 1 if joins and earlier else 1
                batch = _Batch(size, program, values[-1], now)
                self._in_flight.setdefault(devices, earlier).append(batch)
            return values
        finally:
            with changed:
                self._is_launching, self._last_active = False, time.monotonic()
                if any(share._wants for share in self._competitors(devices)) and not has_more():
                    changed.notify_all()

    def keeps_others_waiting(self) -> bool:
        with self._scheduler.changed:
            return any(share._wants for share in self._competitors(self._holds))

    def leave(self) -> None:
        """Frees the session's devices, and cancels a `launch` that is waiting."""
        with self._scheduler.changed:
            self._scheduler.charge_holders()
            self._scheduler.shares.discard(self)
            self._update_contention()
            self._in_flight.clear()
            self._scheduler.changed.notify_all()

    def _update_contention(self) -> None:
        shares = self._scheduler.shares
        for share in (self, *shares):
            share.is_contended = len(shares) > 1

    def _may_join(self, batch: _Batch, program: Hashable, devices: Devices) -> bool:
        are_tiny = {batch.program, program} <= self._tiny_programs
        return are_tiny and batch.size < _BATCH_SIZE and not self._competitors(devices)

    def _learn_length(self, ended: _Batch) -> None:
        at_most = time.monotonic() - ended.launched
        if at_most < _TINY_SECONDS:
            self._tiny_programs.add(ended.program)
        if at_most > TIME_SLICE_SECONDS:
            self._tiny_programs.discard(ended.program)
        if len(self._tiny_programs) > _REMEMBERED_PROGRAMS:
            self._tiny_programs.clear()

    def _acquire(self, devices: Devices) -> None:
        """Goes on with the current turn if it may. Otherwise ends it, and waits for the next."""
        changed = self._scheduler.changed
        with changed:
            self._last_active = now = self._scheduler.charge_holders()
            may_go_on = self._holds and not self._turn_is_over(now)
            if may_go_on and not self._competitors(devices - self._holds):
                self._holds |= devices
                return
            unfinished = []
            if self._holds and (step_seconds := self._short_step_seconds(now)) is not None:
                # The next holder may queue behind a short program, which keeps the devices busy.
                # So that program is charged now, and not waited for.
                self._virtual_time += step_seconds / self._weight
            elif self._holds:
                unfinished = self._take_in_flight()
        for completion in unfinished:
            _wait_for(completion)
        with changed:
            self._release()
            self._wants, self._arrival = devices, next(self._scheduler.arrivals)
            try:
                while (seconds := self._seconds_to_wait()) is not None:
                    changed.wait(seconds)
            finally:
                self._wants = frozenset()
            self._begin_turn(devices)

    def _short_step_seconds(self, now: float) -> float | None:
        """The mean time of this turn's latest programs, if they were short."""
        times = self._launch_times
        if len(times) == _SHORT_PROGRAMS_PER_SLICE and now - times[0] < TIME_SLICE_SECONDS:
            return (now - times[0]) / len(times)
        return None

    def _seconds_to_wait(self) -> float | None:
        """None if it is this session's turn. The first in line also preempts idle holders."""
        if self not in self._scheduler.shares:
            raise as_status(SESSION_ENDED)
        now, competitors = self._scheduler.charge_holders(), self._competitors(self._wants)
        place = (self._virtual_time, self._arrival)
        waiters = [share for share in competitors if share._wants]
        if any((waiter._virtual_time, waiter._arrival) < place for waiter in waiters):
            return 10 * TIME_SLICE_SECONDS  # Only a fallback: each new turn wakes the waiters.
        waits = [share._try_to_preempt(now) for share in competitors if share._holds]
        return min((wait for wait in waits if wait is not None), default=None)

    def _try_to_preempt(self, now: float) -> float | None:
        """A waiter calls this on a holder. Ends its turn, or returns the seconds until a retry."""
        quiet_seconds = now - self._last_active
        if quiet_seconds < self._scheduler.patience:
            if self._is_launching or self._is_draining:
                return TIME_SLICE_SECONDS
            if quiet_seconds < _GRACE_SECONDS and not self._turn_is_over(now):
                return _GRACE_SECONDS
            if unfinished := self._take_in_flight():
                threads.start("fair-share", self._drain, unfinished, on_failure=self._end_drain)
                self._is_draining = True
                return TIME_SLICE_SECONDS
        self._release()
        return None

    def _drain(self, completions: list[Any]) -> None:
        """Waits for a holder's last programs. jaxlib's wait has no timeout, hence the thread."""
        for completion in completions:
            _wait_for(completion)
        self._end_drain()

    def _end_drain(self) -> None:
        with self._scheduler.changed:
            self._is_draining, self._last_active = False, time.monotonic()
            self._scheduler.changed.notify_all()

    def _turn_is_over(self, now: float) -> bool:
        """Whether the time slice is used up, and a waiter's virtual time is no higher."""
        return now - self._turn_began >= TIME_SLICE_SECONDS and any(
            waiter._virtual_time <= self._virtual_time for waiter in self._competitors(self._holds)
        )

    def _begin_turn(self, devices: Devices) -> None:
        self._holds = devices
        self._launch_times.clear()
        self._turn_began = self._last_active = time.monotonic()
        self._scheduler.changed.notify_all()  # Another waiter is first in line now.

    def _release(self) -> None:
        self._scheduler.charge_holders()
        if self._competitors(self._holds):
            self._scheduler.changed.notify_all()
        self._holds = frozenset()

    def _competitors(self, devices: Devices) -> list["Share"]:
        """The other shares that hold or want any of `devices`."""
        others = (share for share in self._scheduler.shares if share is not self)
        return [share for share in others if not devices.isdisjoint(share._holds or share._wants)]

    def _take_in_flight(self) -> list[Any]:
        completions = [batch.completion for queue in self._in_flight.values() for batch in queue]
        for queue in self._in_flight.values():
            queue.clear()
        return completions


def _wait_for(completion: Any) -> None:
    with contextlib.suppress(RuntimeError, StatusError):  # A program's results report its error.
        completion.block_until_ready()
