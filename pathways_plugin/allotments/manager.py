"""The resource manager: starts and ends allotments as line.py decides, and lets sessions in."""

import collections
import dataclasses
import itertools
import secrets
import threading
import time
from typing import Any

from absl import logging

from pathways_plugin.allotments import placement, reports
from pathways_plugin.allotments.claim import Claim, State
from pathways_plugin.allotments.line import Line
from pathways_plugin.allotments.placement import Slot, Slots
from pathways_plugin.allotments.request import Request
from pathways_plugin.cluster import membership_pb2 as pb
from pathways_plugin.cluster.head.cluster import Cluster
from pathways_plugin.cluster.head.members import Settings, Supervisor
from pathways_plugin.cluster.worker import gpus
from pathways_plugin.common import config, threads
from pathways_plugin.common.credentials import Caller
from pathways_plugin.common.errors import Code, StatusError
from pathways_plugin.server.allotment import SHARED, Allotment, Allotments, Tenant
from pathways_plugin.server.limits import Limits

# Sessions' work is noticed by polling, which keeps the manager off the hot path.
_TICK_SECONDS, _QUIET_TICK_SECONDS = 0.1, 1.0
_START_SECONDS = 300.0  # For an allotment's first processes.
_TICKET_SECONDS = 60.0


class Manager(Allotments):
    def __init__(self, settings: Settings, limits: Limits) -> None:
        self._settings, self._limits = settings, limits
        self._lock, self._has_changed = threading.RLock(), threading.Event()
        self.cluster = Cluster(settings)
        self._shared = Claim(self.cluster, SHARED, "", self._has_changed.set)
        super().__init__(self._shared.allotment)
        self.has_workers = settings.is_elastic
        self._claims = {SHARED: self._shared}
        self._line = Line(self._claims.values(), limits, self.cluster.membership.present)
        self._numbers = itertools.count(SHARED + 1)
        self._past_compilations = collections.Counter[str]()
        self._replacing = collections.deque[tuple[int, Supervisor]]()  # Hosts, and their spares.
        self.cluster.membership.on_replacing = lambda *pair: self._replacing.append(pair)

    def start(self) -> None:
        """Once the workers have said what devices they have."""
        devices = self.cluster.platform.devices
        each = len(devices) // self._settings.workers
        with self._lock:
            self._line.slots = [Slot(*divmod(device.id, each), device.kind) for device in devices]
            self._shared.take(frozenset(self._line.slots))
            if self._limits.default_devices:  # Then the first client need not wait for this.
                self._shared.give_way()
        threads.start("allotments", self._run, on_failure=threads.exit_process)

    def stop(self) -> None:
        """As the server exits, so that the end of its device processes is not taken for a crash."""
        with self._lock:
            for claim in self._claims.values():
                if not (claim.is_shared and self._settings.is_elastic):
                    claim.cluster.membership.stop()

    def cluster_of(self, number: int) -> Cluster:
        with self._lock:
            if not (claim := self._claims.get(number)):
                raise StatusError(Code.FAILED_PRECONDITION, "That allotment is over.")
            return claim.cluster

    def must_queue(self, devices: int) -> bool:
        with self._lock:
            is_open = self._shared.state is State.RUNNING and not self._line.waiting
        return self.count_for(devices) > 0 or not is_open

    def count_for(self, devices: int) -> int:
        """How many a client gets that asks for so many, or for none. Raises if it never could."""
        count = devices or self._limits.default_devices or 0
        if problem := self.why_impossible(count):
            raise StatusError(
                Code.RESOURCE_EXHAUSTED,
                f"The program asks for {count} devices, and {problem}. Change {config.DEVICES}.",
            )
        return count

    def why_impossible(self, count: int) -> str:
        platform, most = self.cluster.platform, self._limits.max_devices
        if count > (total := len(platform.devices)):
            return f"this server has {total}"
        if most and count > most:
            return f"this server's --max-devices is {most}"
        if count not in (0, total) and not gpus.can_divide(platform.name):
            return f"this server's {total} {platform.name} devices cannot be divided"
        return ""

    def enqueue(self, request: Request) -> None:
        with self._lock:
            if (waiting := len(self._line.waiting)) >= self._limits.max_sessions:
                raise self._limits.refusal("max_sessions", f"{waiting} programs wait", "Try later")
            request.claim = None if request.count else self._shared
            self._line.waiting.append(request)
        self._has_changed.set()

    def withdraw(self, request: Request) -> None:
        with self._lock:
            for requests in (self._line.waiting, self._line.granted):
                if request in requests:
                    requests.remove(request)
        self._has_changed.set()

    def admit(self, tenant: Tenant, ticket: str, caller: Caller) -> Allotment:
        with self._lock:
            claim = self._redeem(ticket, caller) if ticket else self._shared
            claim.allotment.tenants.add(tenant)
            if claim.failure and not claim.is_shared:  # After the `add`, so that none is missed.
                claim.allotment.tenants.remove(tenant)
                raise StatusError(Code.UNAVAILABLE, f"Its devices did not start: {claim.failure}.")
            claim.last_used = time.monotonic()
            return claim.allotment

    def release(self, allotment: Allotment, tenant: Tenant) -> None:
        super().release(allotment, tenant)
        self._has_changed.set()

    def running(self) -> list[Allotment]:
        with self._lock:
            return [
                c.allotment
                for c in self._claims.values()
                if c.state is State.RUNNING and c.cluster.ready.is_set()
            ]

    def holder_of(self, device: int) -> tuple[Allotment, int] | None:
        with self._lock:
            for claim in self._claims.values():
                if claim.held and (slot := self._line.slots[device]) in claim.held:
                    is_ready = claim.cluster.ready.is_set()
                    return (claim.allotment, sorted(claim.held).index(slot)) if is_ready else None
        return None

    def compilations(self) -> dict[str, int]:
        with self._lock:
            counts = self._past_compilations.copy()
            for claim in self._claims.values():
                counts.update(claim.cluster.compilations())
            return dict(counts)

    def report(self) -> dict[str, list[dict[str, Any]]]:
        with self._lock:
            slots = self._line.slots
            return {
                "allotments": [reports.allotment(claim, slots) for claim in self._claims.values()],
                "queue": [reports.request(request, len(slots)) for request in self._line.waiting],
                "spares": self.cluster.membership.spares(),
            }

    def _redeem(self, ticket: str, caller: Caller) -> Claim:
        for request in self._line.granted:
            is_theirs = request.ticket == ticket and request.caller.name == caller.name
            # A relative may have given way. Then the first work of either takes the devices back.
            usable = set(State) - {State.ENDING} if request.joins else {State.RUNNING}
            if is_theirs and (claim := request.claim) and claim.state in usable:
                self._line.granted.remove(request)
                return claim
        raise StatusError(
            Code.FAILED_PRECONDITION,
            f"Its devices were kept for {_TICKET_SECONDS:g} s at most, and are gone. Try again.",
        )

    def _run(self) -> None:
        line = self._line
        while True:
            is_quiet = self._shared.state is State.RUNNING and not (line.waiting or line.granted)
            self._has_changed.wait(_QUIET_TICK_SECONDS if is_quiet else _TICK_SECONDS)
            self._has_changed.clear()
            with self._lock:
                self._update_claims()
                self._move_to_spares()
                line.serve(self._start_allotment)
                for request in list(line.granted):
                    self._hand_over(request)
                self._tell_waiters()

    def _update_claims(self) -> None:
        for number, claim in list(self._claims.items()):
            is_in_use = claim.allotment.tenants or self._line.awaits_session(claim)
            is_over = not claim.is_shared and (claim.failure or not is_in_use)
            if is_over and claim.state is not State.ENDING:
                claim.end()
            claim.update()
            if claim.state is State.ENDING and not (claim.held or claim.allotment.tenants):
                self._past_compilations.update(claim.cluster.compilations())
                self._claims.pop(number).cluster.close()

    def _move_to_spares(self) -> None:
        """Gives each allotment on a host that is leaving a spare of its own, on the new host."""
        while self._replacing:
            host, spare = self._replacing.popleft()
            for claim in self._claims.values():
                if host in claim.shape and not claim.is_shared and claim.state is not State.ENDING:
                    spare.send(pb.ToSupervisor(lend=claim.loan_from(host)))

    def _start_allotment(self, request: Request, slots: Slots) -> Claim:
        number, shape = next(self._numbers), placement.shape_of(slots)
        settings = dataclasses.replace(
            self._settings, workers=len(shape), slices=1, is_elastic=False, allotment=number
        )
        claim = Claim(Cluster(settings), number, request.owner, self._has_changed.set)
        self._claims[number], claim.name = claim, reports.name(request.user, request.program)
        claim.xla_flags = request.xla_flags
        claim.take(slots)
        ids = sorted(map(self._line.slots.index, slots))
        logging.info(
            "Allotment %d has devices %s, for %r of %r.", number, ids, request.program, request.user
        )
        try:
            for host in shape:
                self.cluster.membership.lend(host, claim.loan_from(host))
        except StatusError as error:
            claim.failure = error.message.rstrip(".")
        return claim

    def _hand_over(self, request: Request) -> None:
        """Gives the client its ticket once the allotment's processes are ready."""
        claim, client, waited = request.claim, request.client, time.monotonic() - request.since
        assert claim and client
        membership, is_ready, problem = (
            claim.cluster.membership,
            claim.cluster.ready.is_set(),
            claim.failure,
        )
        if request.joins:
            is_ready, problem = True, ""
        elif claim.is_shared:  # With a worker lost, the session has to be able to wait for that.
            is_ready = membership.is_open or len(membership.present()) < self._settings.workers
            problem = ""
        if request.ticket and waited > _TICKET_SECONDS:
            self.withdraw(request)
        elif problem or waited > _START_SECONDS:
            self.withdraw(request)
            problem = problem or f"they were not ready after {_START_SECONDS:g} s"
            client.refuse(
                StatusError(Code.FAILED_PRECONDITION, f"Its devices did not start: {problem}.")
            )
        elif is_ready and not request.ticket:
            request.ticket, request.since = secrets.token_hex(16), time.monotonic()
            client.give(request.ticket)

    def _tell_waiters(self) -> None:
        claims, line = list(self._claims.values()), self._line
        notes = dict.fromkeys(claims, "")
        for place, request in enumerate(line.waiting, 1):
            limit = None if line.is_within_limit(request, ()) else self._limits.max_devices
            note = reports.note(request, place, claims, limit, len(line.slots))
            if request.client and note and note != request.note:
                request.note = note if request.client.tell(note) else ""
            elif not request.client and request.claim:
                notes[request.claim] = note
        for claim, note in notes.items():
            claim.allotment.waiting_note = note
