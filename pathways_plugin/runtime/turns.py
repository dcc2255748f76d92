"""Weighted turns on the devices, for sessions that share them.

Invariants:
  * A device has at most one holder, and a seat that waits holds none.
  * A holder has few programs in flight, so that its turn can end soon after somebody asks.
  * A seat's debt is the time for which it has kept others waiting, over its weight, less that of
    the least indebted of its rivals. The least indebted goes next, so idling earns no credit.
"""

import collections
import contextlib
import itertools
import math
import threading
import time
from collections.abc import Callable
from typing import Any

from pathways_plugin.errors import Code, StatusError

# A change of holder leaves the devices idle for a moment, so a turn lasts at least this long.
QUANTUM_SECONDS = 0.1
# A holder that reads each result before it sends the next step keeps its turn across this gap.
_GRACE_SECONDS = 0.002
# A CPU can run others' programs beside a long one, and an accelerator cannot.
CPU_PATIENCE_SECONDS = 1.0
_IN_FLIGHT = 2  # One that runs, and one behind it.
# Programs are short while this many fit in a quantum. The next turn may begin behind short ones.
_MANY_LAUNCHES = 12

Devices = frozenset[int]


class Turns:
    def __init__(self, patience: float = math.inf) -> None:
        """A holder loses its turn when one program takes longer than `patience`."""
        self.patience = patience
        self.changed = threading.Condition()
        self.seats: set[Seat] = set()
        self.tickets = itertools.count()


class Seat:
    """One session's place. One thread at a time calls `launch`."""

    def __init__(self, turns: Turns, weight: float) -> None:
        self._turns, self._weight = turns, weight
        self._debt, self._ticket = 0.0, 0
        self._launch_times: collections.deque[float] = collections.deque(maxlen=_MANY_LAUNCHES)
        self._holds: Devices = frozenset()
        self._wants: Devices = frozenset()
        self._in_flight: dict[Devices, collections.deque[Any]] = {}
        self._is_launching = self._is_observed = False
        self._began = self._active = 0.0
        self._contended_since: float | None = None
        with turns.changed:
            turns.seats.add(self)

    @property
    def has_company(self) -> bool:
        return len(self._turns.seats) > 1

    def launch(
        self, devices: Devices, start: Callable[[], list[Any]], has_more: Callable[[], bool]
    ) -> list[Any]:
        """Calls `start` in its turn. The last value that it gives is ready when the work ends."""
        changed = self._turns.changed
        with changed:
            self._is_launching = True
            earlier = self._in_flight.setdefault(devices, collections.deque())
            oldest = earlier.popleft() if len(earlier) >= _IN_FLIGHT else None
        try:
            if oldest is not None:
                _wait_for(oldest)
            self._take(devices)
            self._launch_times.append(time.monotonic())
            values = start()
            with changed:
                self._in_flight.setdefault(devices, earlier).append(values[-1])
            return values
        finally:
            with changed:
                self._is_launching, self._active = False, time.monotonic()
                if self._contended_since is not None and not has_more():
                    changed.notify_all()

    def leave(self) -> None:
        with self._turns.changed:
            self._turns.seats.discard(self)
            self._in_flight.clear()
            for seat in self._turns.seats:
                if not seat._rivals(seat._holds):  # It keeps nobody waiting any more.
                    seat._contended_since = None
            self._turns.changed.notify_all()

    def _take(self, devices: Devices) -> None:
        changed = self._turns.changed
        with changed:
            self._active = now = time.monotonic()
            if self._holds and not self._owes_turn(now):
                if more := devices - self._holds:
                    if not any(more & (seat._holds | seat._wants) for seat in self._turns.seats):
                        self._holds |= more
                        return
                else:
                    return
            step = self._short_step(now)
            unfinished = self._take_in_flight() if self._holds and step is None else []
            if self._holds and step is not None:  # That last program is paid for in advance.
                self._debt += step / self._weight
        for completion in unfinished:
            _wait_for(completion)
        with changed:
            self._release()
            self._wants, self._ticket = devices, next(self._turns.tickets)
            try:
                while (seconds := self._seconds_to_wait()) is not None:
                    changed.wait(seconds)
            finally:
                self._wants = frozenset()
            self._begin_turn(devices)

    def _short_step(self, now: float) -> float | None:
        """The seconds that each of this turn's latest programs took, if they were short."""
        times = self._launch_times
        if len(times) == _MANY_LAUNCHES and now - times[0] < QUANTUM_SECONDS:
            return (now - times[0]) / _MANY_LAUNCHES
        return None

    def _seconds_to_wait(self) -> float | None:
        """None if it is our turn. Ends the turns of holders that are not using theirs."""
        if self not in self._turns.seats:
            raise StatusError(Code.CANCELLED, "The session has ended.")
        now, place = time.monotonic(), (self._debt, self._ticket)
        holders = [seat for seat in self._turns.seats if seat._holds & self._wants]
        for holder in holders:
            holder._contended_since = holder._contended_since or now
        if any((rival._debt, rival._ticket) < place for rival in self._rivals(self._wants)):
            return 10 * QUANTUM_SECONDS
        waits = [wait for holder in holders if (wait := holder._give_way(now)) is not None]
        return min(waits, default=None)

    def _give_way(self, now: float) -> float | None:
        """Ends this holder's turn for another, or else says when to ask again."""
        quiet = now - self._active
        if quiet < self._turns.patience:
            if self._is_launching or self._is_observed:
                return QUANTUM_SECONDS
            if unfinished := self._take_in_flight():
                threading.Thread(target=self._observe, args=[unfinished], daemon=True).start()
                self._is_observed = True
                return QUANTUM_SECONDS
            if quiet < _GRACE_SECONDS and not self._owes_turn(now):
                return _GRACE_SECONDS
        self._release()
        return None

    def _observe(self, completions: list[Any]) -> None:
        """jaxlib can only wait for a program by blocking, which a waiter must not risk."""
        for completion in completions:
            _wait_for(completion)
        with self._turns.changed:
            self._is_observed, self._active = False, time.monotonic()
            self._turns.changed.notify_all()

    def _owes_turn(self, now: float) -> bool:
        if self._contended_since is None or now - self._began < QUANTUM_SECONDS:
            return False
        debt = self._debt + (now - self._contended_since) / self._weight
        return any(rival._debt <= debt for rival in self._rivals(self._holds))

    def _begin_turn(self, devices: Devices) -> None:
        rivals = self._rivals(devices)
        for rival in rivals:
            rival._debt = max(rival._debt - self._debt, 0)
        self._holds, self._debt = devices, 0.0
        self._launch_times.clear()
        self._began = self._active = time.monotonic()
        self._contended_since = self._began if rivals else None
        self._turns.changed.notify_all()  # Another is first in line now.

    def _release(self) -> None:
        if self._contended_since is not None:
            self._debt += (time.monotonic() - self._contended_since) / self._weight
            self._turns.changed.notify_all()
        self._holds, self._contended_since = frozenset(), None

    def _rivals(self, devices: Devices) -> list["Seat"]:
        return [seat for seat in self._turns.seats if seat._wants & devices and seat is not self]

    def _take_in_flight(self) -> list[Any]:
        completions = [one for queue in self._in_flight.values() for one in queue]
        for queue in self._in_flight.values():
            queue.clear()
        return completions


def _wait_for(completion: Any) -> None:
    with contextlib.suppress(RuntimeError, StatusError):  # Its results report that.
        completion.block_until_ready()
