"""The queue for devices: events in, instructions out. It does no I/O, and is told the time.

Invariants:
  * A device has one exclusive holder, or any number of shared ones. Each keeps it until its device
    process is known to be gone.
  * Nobody overtakes a claim that waits for devices, so a large one does not starve. Only one that
    waits for its user's own limit, for host memory or for a lost worker is passed by.
  * A program's child process never waits for it, as the program may be waiting for the child. It
    joins its allotment, or goes to the front of the line, or is refused.
  * A claim on a number of devices to itself gets none that is in use outside the server.
  * An idle allotment gives way only if that lets another start.
  * A machine's free memory has to cover all the starts and the spills that are under way on it.
"""

import collections
import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from pathways_plugin.allotments import placement
from pathways_plugin.allotments.claim import Claim, Request, Spillage, State
from pathways_plugin.allotments.placement import Slot, Slots
from pathways_plugin.common import config, sizes

_USABLE_MEMORY = 0.9  # Of what a machine has free.
# A worker's figure for its free memory may not show a process that is younger than this.
_SETTLING_SECONDS = 2.0
_BEHIND_ITS_PARENT = (
    "It would have to wait for devices that its parent process holds, as it asks for another count "
    f"or other XLA_FLAGS. To use its parent's devices, unset {config.DEVICES} and XLA_FLAGS."
)


class Room(NamedTuple):
    """A worker's host memory."""

    machine: str  # Workers on one machine have the same memory.
    free_bytes: int
    process_bytes: int  # What a new device process takes.


@dataclasses.dataclass(frozen=True)
class Start:
    """Start its processes, on its `held` devices. `started` follows."""

    claim: Claim


@dataclasses.dataclass(frozen=True)
class Ask:
    """Find out whether it can give way. `would_spill` or `stays` follows."""

    claim: Claim


@dataclasses.dataclass(frozen=True)
class GiveWay:
    """Move its arrays to host memory, and end its processes. `vacated` follows."""

    claim: Claim


@dataclasses.dataclass(frozen=True)
class Refuse:
    request: Request
    reason: str


Instruction = Start | Ask | GiveWay | Refuse


class Line:
    def __init__(self, slots: Sequence[Slot], max_devices: int | None, idle_timeout: float) -> None:
        self.slots = slots  # By device id.
        self.claims: list[Claim] = []
        self.waiting: list[Claim] = []
        self.claim_of: dict[Request, Claim] = {}
        self.rooms: Mapping[int, Room] = {}  # Of the workers that are there, by rank.
        self.used_outside: Mapping[Slot, str] = {}  # By whom. It counts for devices with no holder.
        self.now = 0.0
        self._max_devices, self._idle_timeout = max_devices, idle_timeout

    def add(self, request: Request, count: int, is_shared: bool, has_session: bool = False) -> None:
        """A request that `has_session` cannot wait to hear which allotment it is in."""
        self.claim_of[request] = claim = Claim(request, count, is_shared, self.now, [request])
        self.claims.append(claim)
        self.waiting.append(claim)
        if has_session:
            claim.slots = frozenset(self.slots)
            self._join_relative(claim)

    def remove(self, request: Request) -> None:
        if claim := self.claim_of.pop(request, None):
            claim.requests.remove(request)
            if not claim.requests:
                self.end(claim)

    def end(self, claim: Claim) -> None:
        """Its processes have to be killed. `vacated` follows."""
        claim.state = State.ENDING
        if claim in self.waiting:
            self.waiting.remove(claim)

    def started(self, claim: Claim) -> None:
        claim.state = State.RUNNING
        self.used(claim)

    def used(self, claim: Claim) -> None:
        """A session has sent it work."""
        self.stays(claim, "")
        if claim.state in (State.SPILLING, State.SPILLED) and claim not in self.waiting:
            claim.since = self.now
            self.waiting.append(claim)

    def would_spill(self, claim: Claim, spillage: Spillage) -> None:
        claim.spillage = spillage if claim.is_asked else None

    def stays(self, claim: Claim, reason: str) -> None:
        """It does not give way now, and counts as idle again only after another idle timeout."""
        claim.last_used, claim.stays_because = self.now, reason
        claim.is_asked, claim.spillage = False, None

    def vacated(self, claim: Claim) -> None:
        """Its processes are gone."""
        claim.held = frozenset()
        if claim.state is State.SPILLING:
            claim.state, claim.since = State.SPILLED, self.now
        elif not claim.requests:
            self.claims.remove(claim)

    def is_open_to(self, is_shared: bool) -> bool:
        """Whether a program that asks for all the devices would start at once."""
        claim = Claim(Request(), 0, is_shared, self.now)
        slots = self._place(claim, ())
        return not self.waiting and slots is not None and not self._lack_of_memory(slots)

    def is_wanted(self, claim: Claim) -> bool:
        """Whether somebody waits who might start if that ended."""
        return any(not c.waits_because or c.owner == claim.owner for c in self.waiting)

    def busy(self) -> Slots:
        """The devices that have no holder, and are in use outside the server."""
        return frozenset(self.used_outside).difference(*(claim.held for claim in self.claims))

    def decide(self) -> list[Instruction]:
        instructions: list[Instruction] = []
        for claim in [claim for claim in self.waiting if not claim.slots]:
            if not self._join_relative(claim) and self._is_behind_parent(claim):
                instructions += [Refuse(request, _BEHIND_ITS_PARENT) for request in claim.requests]
                self.end(claim)
        self.waiting.sort(key=lambda claim: not claim.goes_first)
        asked, busy = list[Claim](), self.busy()
        for claim in list(self.waiting):
            claim.waits_because = ""
            if not self._fits(claim, self.claims):
                claim.waits_because = "A worker is down."
            elif not self._is_within_limit(claim, ()):
                claim.waits_because = f"One user may hold {self._max_devices} at most."
                asked += self._choose(functools.partial(self._is_within_limit, claim), instructions)
            elif claim.held or not (slots := self._place(claim, (), busy)):
                fits = functools.partial(self._fits, claim, busy=busy)
                asked += self._choose(fits, instructions)
                break
            # One that has spilled is let back in any case, as its arrays may be what fills memory.
            elif claim.state is State.WAITING and (lack := self._lack_of_memory(slots)):
                claim.waits_because = lack
            else:
                self.waiting.remove(claim)
                claim.state, claim.slots, claim.held = State.STARTING, slots, slots
                claim.since = self.now
                instructions.append(Start(claim))
        for claim in self.claims:
            if claim not in asked:  # An answer must not be acted on long after it was given.
                claim.is_asked, claim.spillage = False, None
        return instructions

    def _parents(self, claim: Claim) -> list[Claim]:
        return [c for c in self._others(claim) if any(map(claim.maker.descends_from, c.requests))]

    def _others(self, claim: Claim) -> list[Claim]:
        return [c for c in self.claims if c is not claim and c.state is not State.ENDING]

    def _join_relative(self, claim: Claim) -> bool:
        related = self._parents(claim)
        if not (related or self._can_start(claim, ())):  # A loader's workers may start first.
            related = [c for c in self._others(claim) if c.maker.descends_from(claim.maker)]
        # A session has to be told its devices now, and a relative that waits may not know its own.
        related = [c for c in related if c.slots or not claim.slots]
        if not (other := next((c for c in related if c.suits(claim.maker)), None)):
            return False
        other.requests += claim.requests
        self.claim_of |= dict.fromkeys(claim.requests, other)
        self.stays(other, "")
        self.claims.remove(claim)
        self.waiting.remove(claim)
        return True

    def _is_behind_parent(self, claim: Claim) -> bool:
        parents = self._parents(claim)
        claim.goes_first = bool(parents)
        strangers = [other for other in self.claims if other not in parents]
        return bool(parents) and not self._can_start(claim, strangers)

    def _can_start(self, claim: Claim, gone: Collection[Claim]) -> bool:
        return self._fits(claim, gone) and self._is_within_limit(claim, gone)

    def _is_within_limit(self, claim: Claim, gone: Collection[Claim]) -> bool:
        if not (claim.count and self._max_devices):
            return True
        own = (c for c in self.claims if c.count and c.owner == claim.owner and c not in gone)
        return claim.count + sum(len(c.held) for c in own if c is not claim) <= self._max_devices

    def _fits(self, claim: Claim, gone: Collection[Claim], busy: Slots = frozenset()) -> bool:
        return self._place(claim, gone, busy) is not None

    def _place(
        self, claim: Claim, gone: Collection[Claim], busy: Slots = frozenset()
    ) -> Slots | None:
        """Where it would go if the claims in `gone` held nothing: on the least used devices."""
        holders = [c for c in self.claims if c not in gone and c is not claim]
        closed = [c.held for c in holders if not (c.is_shared and claim.is_shared)]
        usable = frozenset(self.slots).difference(*closed)
        if not claim.count:  # A lost worker's too: the program may be able to go on without it.
            return usable if len(usable) == len(self.slots) else None
        load = collections.Counter(slot for holder in holders for slot in holder.held)
        load.update(busy)
        usable -= frozenset() if claim.is_shared else busy
        for most in sorted({load[slot] for slot in usable}):
            free = frozenset(slot for slot in usable if load[slot] <= most)
            if claim.slots:  # Its arrays are in those hosts' memory.
                found = placement.like(claim.slots, free)
            else:
                present = frozenset(slot for slot in free if slot.host in self.rooms)
                found = placement.on_fewest_hosts(claim.count, present)
            if found:
                return found
        return None

    def _choose(
        self, is_enough: Callable[[Collection[Claim]], bool], instructions: list[Instruction]
    ) -> list[Claim]:
        """Picks the idle allotments that are to give way, and takes the next step with them."""
        leaving = [c for c in self.claims if c.state in (State.SPILLING, State.ENDING)]
        idle = sorted(filter(self._is_idle, self.claims), key=lambda claim: claim.last_used)
        chosen = placement.fewest_to_leave(idle, lambda some: is_enough([*leaving, *some]))
        instructions += [Ask(claim) for claim in chosen if not claim.is_asked]
        for claim in chosen:
            claim.is_asked = True
        if all(claim.spillage for claim in chosen) and self._have_room(chosen):
            for claim in chosen:
                assert claim.spillage
                claim.state, claim.promised = State.SPILLING, claim.spillage.needed
                instructions.append(GiveWay(claim))
        return chosen

    def _is_idle(self, claim: Claim) -> bool:
        return claim.state is State.RUNNING and self.now - claim.last_used >= self._idle_timeout

    def _have_room(self, chosen: Sequence[Claim]) -> bool:
        """Whether host memory can hold all their spills. If not, one is told to stay."""
        promised = self._promised()
        for claim in chosen:
            assert claim.spillage
            for machine, needed in claim.spillage.needed.items():
                free = max(claim.spillage.free[machine] - promised[machine], 0)
                if needed > free * _USABLE_MEMORY:
                    reason = f"its {sizes.show(needed)} of arrays do not fit in the "
                    reason += f"{sizes.show(free)} of host memory that {machine} has free"
                    self.stays(claim, reason)
                    return False
                promised[machine] += needed
        return True

    def _lack_of_memory(self, slots: Slots) -> str:
        promised = self._promised()
        for room in filter(None, map(self.rooms.get, placement.by_host(slots))):
            free = max(room.free_bytes - promised[room.machine], 0)
            if room.process_bytes > free * _USABLE_MEMORY:
                size = sizes.show(room.process_bytes)
                return f"It needs {size} of host memory, and {room.machine} has less to spare."
            promised[room.machine] += room.process_bytes
        return ""

    def _promised(self) -> collections.Counter[str]:
        """The memory that the starts and the spills under way may yet take, by machine."""
        promised = collections.Counter[str]()
        for claim in self.claims:
            if claim.state is State.SPILLING:
                promised.update(claim.promised)
            elif claim.state is State.STARTING or self.now - claim.since < _SETTLING_SECONDS:
                for room in filter(None, map(self.rooms.get, claim.hosts)):
                    promised[room.machine] += room.process_bytes
        return promised
