"""Weighted turns on the devices, for sessions that share them.

Invariants:
  * A seat that waits holds no device. A device has one holder, or as many as it has room for if
    the pace of each is known.
  * A holder has few programs in flight, so that its turn can end soon after somebody asks.
  * A seat's debt is the time that it has used while it had rivals, over its weight, less that of
    the least indebted of them. The least indebted goes next, so idling earns no credit.
"""

import collections
import contextlib
import itertools
import math
import threading
import time
from collections.abc import Callable
from typing import Any

from pathways_plugin.common.errors import Code, StatusError
from pathways_plugin.runtime.pace import Pace

# A change of holder leaves the devices idle for a moment, so a turn lasts at least this long.
QUANTUM_SECONDS = 0.1
# A holder that reads each result before it sends the next step keeps its turn across this gap.
_GRACE_SECONDS = 0.002
# A CPU can run others' programs beside a long one, and an accelerator cannot.
CPU_PATIENCE_SECONDS = 1.0
_IN_FLIGHT = 2  # One that runs, and one behind it.
# Programs are short while this many fit in a quantum. The next turn may begin behind short ones.
_MANY_LAUNCHES = 12
# A holder that runs beside others pauses when it is a quantum ahead of its share, and then looks
# this often. Waking it at each of the others' gaps would take their cores' time.
_PAUSE_SECONDS = 0.04
# Programs change, so each seat has a turn to itself again after this many quanta for every seat.
_QUANTA_BETWEEN_TIMINGS = 10

Devices = frozenset[int]


class Scheduler:
    def __init__(self, patience: float = math.inf, room: int = 1) -> None:
        """A holder loses its turn when one program takes longer than `patience`. A device can run
        `room` programs side by side."""
        self.patience, self.room = patience, room
        self.changed = threading.Condition()
        self.seats: set[Share] = set()
        self.tickets = itertools.count()
        self._settled = time.monotonic()

    def settle(self) -> float:
        """Charges the holders up to now, which it returns. Precedes any change of rivals."""
        now = time.monotonic()
        elapsed, self._settled = now - self._settled, now
        contests = [(seat, seat._rivals(seat._holds)) for seat in self.seats if seat._holds]
        for holder, rivals in contests:
            if rivals:
                used = holder._pace.pay(elapsed) if holder._neighbours() else elapsed
                holder._debt += used / holder._weight
        for holder, rivals in contests:
            least = min(seat._debt for seat in (holder, *rivals))
            for seat in (holder, *rivals):
                seat._debt -= least
        return now

    def has_room_for(self, seats: set["Share"], now: float) -> bool:
        moment = now - _QUANTA_BETWEEN_TIMINGS * QUANTUM_SECONDS * len(self.seats)
        # Programs on several devices use several cores already, and may have to run in order.
        return len(seats) <= self.room and all(
            len(seat._holds or seat._wants) == 1 and seat._pace.is_known_since(moment)
            for seat in seats
        )


class Share:
    """One session's place. One thread at a time calls `launch`."""

    def __init__(self, turns: Scheduler, weight: float) -> None:
        self._turns, self._weight = turns, weight
        self._debt, self._ticket, self._pace = 0.0, 0, Pace()
        self._launch_times: collections.deque[float] = collections.deque(maxlen=_MANY_LAUNCHES)
        self._holds: Devices = frozenset()
        self._wants: Devices = frozenset()
        self._in_flight: dict[Devices, collections.deque[Any]] = {}
        self._is_launching = self._is_observed = self._is_pausing = False
        self._began = self._active = 0.0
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
            self._note_step()
            values = start()
            with changed:
                self._in_flight.setdefault(devices, earlier).append(values[-1])
            return values
        finally:
            with changed:
                self._is_launching, self._active = False, time.monotonic()
                rivals = self._rivals(devices)
                if any(seat._wants and not seat._is_pausing for seat in rivals) and not has_more():
                    changed.notify_all()

    def leave(self) -> None:
        with self._turns.changed:
            self._turns.settle()
            self._turns.seats.discard(self)
            self._in_flight.clear()
            self._turns.changed.notify_all()

    def _take(self, devices: Devices) -> None:
        changed = self._turns.changed
        with changed:
            self._active = now = self._turns.settle()
            if self._holds and not self._owes_turn(now) and not self._rivals(devices - self._holds):
                self._holds |= devices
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

    def _note_step(self) -> None:
        with self._turns.changed:
            self._launch_times.append(now := time.monotonic())
            if self._neighbours():
                self._pace.step_beside_others()
            elif self._rivals(self._holds):
                self._pace.step_alone(now)
            else:  # Nobody would end its turn if it idled, so this may not be a step's time.
                self._pace.restart()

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
        now, rivals = self._turns.settle(), self._rivals(self._wants)
        place, self._is_pausing = (self._debt, self._ticket), False
        if any(rival._wants and (rival._debt, rival._ticket) < place for rival in rivals):
            return 10 * QUANTUM_SECONDS
        holders = [rival for rival in rivals if rival._holds]
        self._is_pausing = self._turns.has_room_for({self, *holders}, now)
        if self._is_pausing and all(self._debt <= holder._debt for holder in holders):
            return None
        waits = [wait for holder in holders if (wait := holder._give_way(now)) is not None]
        if waits and self._is_pausing:
            waits.append(_PAUSE_SECONDS)
        return min(waits, default=None)

    def _give_way(self, now: float) -> float | None:
        """Ends this holder's turn for another, or else says when to ask again."""
        quiet = now - self._active
        if quiet < self._turns.patience:
            if self._is_launching or self._is_observed:
                return QUANTUM_SECONDS
            if quiet < _GRACE_SECONDS and not self._owes_turn(now):
                return _GRACE_SECONDS
            if unfinished := self._take_in_flight():
                threading.Thread(target=self._observe, args=[unfinished], daemon=True).start()
                self._is_observed = True
                return QUANTUM_SECONDS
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
        if now - self._began < QUANTUM_SECONDS:
            return False
        holders = {self, *self._neighbours()}
        for rival in self._rivals(self._holds):
            lead = self._debt - rival._debt
            is_far_ahead = lead * min(self._weight, rival._weight) >= QUANTUM_SECONDS
            if is_far_ahead or (lead >= 0 and not self._turns.has_room_for(holders | {rival}, now)):
                return True
        return False

    def _begin_turn(self, devices: Devices) -> None:
        self._holds = devices
        self._launch_times.clear()
        self._pace.restart()
        self._began = self._active = time.monotonic()
        self._turns.changed.notify_all()  # Another is first in line now.

    def _release(self) -> None:
        self._turns.settle()
        if self._rivals(self._holds):
            self._turns.changed.notify_all()
        self._holds = frozenset()

    def _rivals(self, devices: Devices) -> list["Share"]:
        """The others that hold or want any of those."""
        others = (seat for seat in self._turns.seats if seat is not self)
        return [seat for seat in others if not devices.isdisjoint(seat._holds or seat._wants)]

    def _neighbours(self) -> list["Share"]:
        """The others that hold our devices."""
        return [rival for rival in self._rivals(self._holds) if rival._holds]

    def _take_in_flight(self) -> list[Any]:
        completions = [one for queue in self._in_flight.values() for one in queue]
        for queue in self._in_flight.values():
            queue.clear()
        return completions


def _wait_for(completion: Any) -> None:
    with contextlib.suppress(RuntimeError, StatusError):  # Its results report that.
        completion.block_until_ready()
