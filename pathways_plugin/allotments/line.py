"""The queue for devices, and the rules by which it is served.

Invariants:
  * A device has at most one holder, which keeps it until its device process is known to be gone.
    The shared allotment holds all of them or none.
  * Nobody overtakes a request that waits for devices, so a large one does not starve. Only one that
    waits for its user's own limit or for a lost worker is passed by.
  * A program's child process never waits for it, as the program may be waiting for the child. It
    joins its allotment, or goes to the front of the line, or is refused.
  * An idle allotment gives way only if that lets a request start.
"""

import functools
import time
from collections.abc import Callable, Collection

from pathways_plugin.allotments import placement
from pathways_plugin.allotments.claim import Claim, State
from pathways_plugin.allotments.placement import Slot, Slots
from pathways_plugin.allotments.request import Request
from pathways_plugin.common import config
from pathways_plugin.common.errors import Code, StatusError
from pathways_plugin.server.limits import Limits

_BEHIND_ITS_PARENT = (
    "It would have to wait for devices that its parent process holds, as it asks for another count "
    f"or other XLA_FLAGS. To use its parent's devices, unset {config.DEVICES} and XLA_FLAGS."
)


class Line:
    """Only the manager uses it, with its lock held."""

    def __init__(
        self, claims: Collection[Claim], limits: Limits, present: Callable[[], Collection[int]]
    ) -> None:
        """`claims` is a live view. `present` gives the ranks of the workers that are there."""
        self.slots: list[Slot] = []  # By device id.
        self.waiting: list[Request] = []
        self.granted: list[Request] = []  # They have devices, and no session yet.
        self._claims, self._limits, self._present = claims, limits, present

    def serve(self, start: Callable[[Request, Slots], Claim]) -> None:
        """`start` makes a new allotment on those devices."""
        self._follow_spilled_allotments()
        for request in [request for request in self.waiting if request.client]:
            self._serve_relative(request)
        self.waiting.sort(key=lambda request: not request.goes_first)
        asked: list[Claim] = []
        for request in list(self.waiting):
            claim = request.claim
            if claim and claim.state is State.RUNNING:  # It joins the shared allotment.
                self._grant(request)
            elif not self._fits(request, self._claims):
                continue  # It needs a worker that is lost.
            elif not self.is_within_limit(request, ()):
                asked += self._make_way(functools.partial(self.is_within_limit, request))
            elif (slots := self._place(request, ())) and not (claim and claim.held):
                if claim:
                    claim.take(slots)
                request.claim = claim or start(request, slots)
                self._grant(request)
            else:
                asked += self._make_way(functools.partial(self._fits, request))
                break
        for claim in self._claims:
            claim.allotment.is_wanted = bool(self.waiting) and claim.state is State.RUNNING
            if claim not in asked:
                claim.forget_activity()

    def awaits_session(self, claim: Claim) -> bool:
        return any(request.claim is claim for request in self.granted)

    def is_within_limit(self, request: Request, gone: Collection[Claim]) -> bool:
        if not (request.count and self._limits.max_devices):
            return True
        own = (c for c in self._claims if c.owner == request.owner and c not in gone)
        return request.count + sum(len(claim.held) for claim in own) <= self._limits.max_devices

    def _serve_relative(self, request: Request) -> None:
        claims = [claim for claim in self._claims if claim.state is not State.ENDING]
        related = [claim for claim in claims if request.descends_from(claim)]
        if not (related or self._can_start(request, ())):  # A loader's workers may start first.
            related = [c for c in claims if request.is_ancestor_of(c) and request.suits(c)]
        if claim := next(filter(request.suits, related), None):
            request.claim, request.joins = claim, True
            self._grant(request)
        elif related and not self._can_start(
            request, [c for c in self._claims if c not in related]
        ):
            assert request.client
            self.waiting.remove(request)
            request.client.refuse(StatusError(Code.FAILED_PRECONDITION, _BEHIND_ITS_PARENT))
        request.goes_first = bool(related)

    def _can_start(self, request: Request, gone: Collection[Claim]) -> bool:
        return self._fits(request, gone) and self.is_within_limit(request, gone)

    def _follow_spilled_allotments(self) -> None:
        self.waiting = [r for r in self.waiting if r.client or (r.claim and r.claim.wants_devices)]
        in_line = {request.claim for request in self.waiting if not request.client}
        self.waiting += [
            Request.to_resume(c) for c in self._claims if c.wants_devices and c not in in_line
        ]

    def _grant(self, request: Request) -> None:
        self.waiting.remove(request)
        if request.client:
            request.since = time.monotonic()
            self.granted.append(request)

    def _place(self, request: Request, gone: Collection[Claim]) -> Slots | None:
        """On the devices that would be free without those allotments."""
        free = frozenset(self.slots).difference(*(c.held for c in self._claims if c not in gone))
        if request.claim:  # Its arrays are in those hosts' memory.
            return placement.like(request.claim.last_held, free)
        hosts = set(self._present())
        return placement.on_fewest_hosts(
            request.count, frozenset(s for s in free if s.host in hosts)
        )

    def _fits(self, request: Request, gone: Collection[Claim]) -> bool:
        return self._place(request, gone) is not None

    def _make_way(self, is_enough: Callable[[Collection[Claim]], bool]) -> list[Claim]:
        """Gives those that it has asked to."""
        running = [claim for claim in self._claims if claim.state is State.RUNNING]
        leaving = [claim for claim in self._claims if claim not in running]
        idle = sorted(filter(self._is_idle, running), key=lambda claim: claim.last_used)
        chosen = placement.fewest_to_leave(idle, lambda some: is_enough([*leaving, *some]))
        answers = [claim.can_give_way() for claim in chosen]  # All are asked at once.
        for claim in chosen if all(answers) else ():
            claim.give_way()
        return chosen

    def _is_idle(self, claim: Claim) -> bool:
        if self.awaits_session(claim):
            return False
        is_empty = not claim.allotment.tenants
        return is_empty or time.monotonic() - claim.last_used >= self._limits.idle_timeout
