"""The resource manager: carries out what line.py decides, and lets sessions into allotments."""

import collections
import dataclasses
import itertools
import secrets
import threading
import time
from collections.abc import Sequence
from typing import Any, Protocol

from absl import logging

from pathways_plugin.allotments import line, placement, reports
from pathways_plugin.allotments.claim import Claim, Request, State
from pathways_plugin.allotments.host_gpus import HostGpus
from pathways_plugin.allotments.line import Line, Room
from pathways_plugin.allotments.placement import Slot
from pathways_plugin.allotments.processes import Processes
from pathways_plugin.cluster.head.cluster import Cluster
from pathways_plugin.cluster.head.hosts import Hosts
from pathways_plugin.cluster.head.jobs import LocalDevices, Plan
from pathways_plugin.cluster.wire_format import HEARTBEAT_SECONDS
from pathways_plugin.cluster.worker import gpus
from pathways_plugin.common import config, threads
from pathways_plugin.common.errors import Code, StatusError, invalid
from pathways_plugin.common.specs import Platform
from pathways_plugin.runtime.fair_share import PATIENCE_SECONDS, Scheduler
from pathways_plugin.server.allotment import Allotment, Tenant
from pathways_plugin.server.limits import Limits

# Sessions' work is noticed by polling, which keeps the manager off the hot path.
_TICK_SECONDS, _QUIET_TICK_SECONDS = 0.1, 1.0
_NO_THREAD = "The server has no room for another program ({}). Try later."


class Waiter(Protocol):
    """A client that has no session yet. No method waits."""

    def tell(self, note: str) -> None: ...

    def give(self, ticket: str) -> None: ...

    def refuse(self, error: StatusError) -> None: ...


class Manager:
    """The `Allotments` of every server that has device processes."""

    def __init__(self, hosts: Hosts, limits: Limits, is_users_own: bool = False) -> None:
        """A user's own server shares its machine with other accounts. If that has only CPUs, each
        program gets as many devices as it asks for, and waits for nobody, as under plain JAX."""
        self._hosts, self._limits, self._is_users_own = hosts, limits, is_users_own
        self._host_gpus: HostGpus | None = None
        self.roots, self.is_cluster = hosts.settings.roots, hosts.settings.is_cluster
        self.platform = Platform("", "", (), {})
        self._lock, self._has_changed = threading.RLock(), threading.Event()
        self._line = Line([], limits.max_devices, limits.idle_timeout)
        self._processes: dict[Claim, Processes] = {}
        self._waiters: dict[Request, Waiter] = {}
        self._tickets: dict[Request, str] = {}  # Those that no session has shown yet.
        self._request_of: dict[Tenant, Request] = {}
        self._scheduler = Scheduler(PATIENCE_SECONDS)  # Of all who share devices.
        self._numbers, self._can_share = itertools.count(1), False
        self._past_compilations = collections.Counter(hits=0, misses=0)
        threads.start("heartbeats", self._watch_hosts, on_failure=threads.exit_process)

    def start(self) -> None:
        """Once the workers have said what devices they have."""
        devices = self._hosts.platform.devices
        each = len(devices) // self._hosts.settings.workers
        self._line.slots = [Slot(*divmod(device.id, each), device.kind) for device in devices]
        self._can_share = all(h.said.can_be_shared for h in self._hosts.by_rank.copy().values())
        name = self._hosts.platform.name
        if self._is_users_own and name != "cpu" and gpus.can_divide(name):
            self._host_gpus = HostGpus(name, self._hosts.by_rank[0].said.ordinals)
        self.platform = self._hosts.platform
        threads.start("allotments", self._run, on_failure=threads.exit_process)

    def stop(self) -> None:
        """As the server exits, so that the end of its device processes is not taken for a crash."""
        with self._lock:
            for processes in self._processes.values():
                processes.cluster.jobs.stop()

    def cluster_of(self, number: int) -> Cluster:
        with self._lock:
            for processes in self._processes.values():
                if processes.allotment.number == number:
                    return processes.cluster
        raise StatusError(Code.FAILED_PRECONDITION, "That allotment is over.")

    def show(self, number: int, output: bytes) -> None:
        """Passes what an allotment's device process has printed to the oldest of its programs."""
        with self._lock:
            claims = [c for c, p in self._processes.items() if p.allotment.number == number]
            ways = [request.show for c in claims for request in (*c.requests, c.maker)]
        if show := next(filter(None, ways), None):
            show(output)

    def adapt(self, request: Request) -> Request:
        """Turns a count of devices into a count of CPUs to make, or drops the latter."""
        devices, cpus = request.devices, 0
        if self._makes_cpus:
            devices, cpus = 0, devices or request.setup.cpu_devices
        if cpus > config.MAX_CPU_DEVICES:
            raise invalid(f"It asks for {cpus} CPU devices. XLA allows {config.MAX_CPU_DEVICES}.")
        setup = dataclasses.replace(request.setup, cpu_devices=cpus)
        return dataclasses.replace(request, devices=devices, setup=setup)

    def must_queue(self, devices: int, has_xla_flags: bool) -> bool:
        # Accelerators are slow to open, and `memory_stats` has to find them open.
        if self._count_for(devices) or has_xla_flags or self.platform.name != "cpu":
            return True
        with self._lock:
            self._catch_up()
            return not self._line.is_open_to(is_shared=True)

    def why_impossible(self, count: int) -> str:
        platform, most = self._hosts.platform, self._limits.max_devices
        if count > (total := len(platform.devices)):
            return f"this server has {total}"
        if most and count > most:
            return f"this server's --max-devices is {most}"
        if count not in (0, total) and not gpus.can_divide(platform.name):
            return f"this server's {total} {platform.name} devices cannot be divided"
        return ""

    def enqueue(self, request: Request, offers_to_share: bool, waiter: Waiter) -> None:
        count = self._count_for(request.devices)
        with self._lock:
            # Counted for each user, so that one's sweep cannot keep the others out of the line.
            own = sum(request.caller.is_same_user(other.caller) for other in self._waiters)
            if own >= self._limits.max_sessions:
                what = f"{own} of your programs wait"
                raise self._limits.refusal("max_sessions", what, "Try later")
            self._catch_up()
            self._line.add(request, count, self._is_shared(count, offers_to_share))
            self._waiters[request] = waiter
        self._has_changed.set()

    def withdraw(self, request: Request) -> None:
        """It does nothing once the request's session has begun."""
        with self._lock:
            self._tickets.pop(request, None)
            if self._waiters.pop(request, None):
                self._line.remove(request)
        self._has_changed.set()

    def admit(self, tenant: Tenant, ticket: str) -> Allotment:
        with self._lock:
            self._catch_up()
            if ticket:
                request = self._redeem(ticket, tenant)
            else:  # It asks for all the devices, or joins a relative. Its work waits for them.
                who = tenant.identity
                request = Request(who.user, who.program, tenant.caller, who.lineage)
                self._line.add(request, 0, self._is_shared(0, who.share is not None), True)
            try:
                processes = self._processes_of(self._line.claim_of[request])
            except RuntimeError as error:
                self._line.remove(request)
                raise StatusError(Code.RESOURCE_EXHAUSTED, _NO_THREAD.format(error)) from None
            self._request_of[tenant] = request
            processes.allotment.tenants.add(tenant)
        self._has_changed.set()
        return processes.allotment

    def release(self, allotment: Allotment, tenant: Tenant) -> None:
        with self._lock:
            allotment.tenants.discard(tenant)
            self._line.remove(self._request_of.pop(tenant))
        self._has_changed.set()

    def running(self) -> list[Allotment]:
        with self._lock:
            return [p.allotment for c, p in self._processes.items() if c.state is State.RUNNING]

    def holders(self) -> list[Allotment]:
        with self._lock:
            return [p.allotment for claim, p in self._processes.items() if claim.held]

    def workers(self) -> list[dict[str, Any]]:
        return self._hosts.report()

    def compilations(self) -> dict[str, int]:
        with self._lock:
            counts = self._past_compilations.copy()
            for processes in self._processes.values():
                counts.update(processes.cluster.compilations())
            return dict(counts)

    def report(self) -> dict[str, Any]:
        with self._lock:
            total = len(self._line.slots)
            return {
                "allotments": [
                    reports.allotment(claim, processes.allotment, processes.cluster.jobs.pids())
                    for claim, processes in self._processes.items()
                ],
                "queue": [reports.waiting(claim, total) for claim in self._line.waiting],
                "spares": self._hosts.spares(),
                "has_queue": True,
            }

    @property
    def _makes_cpus(self) -> bool:
        return self._is_users_own and self.platform.name == "cpu"

    def _devices(self, claim: Claim) -> tuple[Sequence[int], LocalDevices]:
        """The server's ids of its devices, and their indices on each worker."""
        if count := claim.maker.setup.cpu_devices:
            return list(range(count)), {0: range(count)}
        ids = [id for id, slot in enumerate(self._line.slots) if slot in claim.slots]
        return ids, placement.by_host(claim.slots)

    def _count_for(self, devices: int) -> int:
        """How many a client gets that asks for so many, or for none. Raises if it never could."""
        count = devices or self._limits.default_devices or 0
        if problem := self.why_impossible(count):
            raise StatusError(
                Code.RESOURCE_EXHAUSTED,
                f"The program asks for {count} devices, and {problem}. Change {config.DEVICES}.",
            )
        return count

    def _is_shared(self, count: int, offers_to_share: bool) -> bool:
        """CPUs are shared unless a count is asked for. Accelerators are shared only on request:
        JAX never gives their memory back, so two programs' peaks would add up."""
        return not count if self.platform.name == "cpu" else offers_to_share and self._can_share

    def _redeem(self, ticket: str, tenant: Tenant) -> Request:
        for request, own in self._tickets.items():
            if own == ticket and request.caller.is_same_user(tenant.caller):
                del self._tickets[request], self._waiters[request]
                return request
        raise StatusError(Code.FAILED_PRECONDITION, "It has left the line. Try again.")

    def _processes_of(self, claim: Claim) -> Processes:
        if claim not in self._processes:
            _, devices = self._devices(claim)
            plan = Plan(next(self._numbers), devices, claim.is_shared, claim.maker.setup)
            takes_turns = claim.is_shared and not self._makes_cpus
            scheduler = self._scheduler if takes_turns else Scheduler(PATIENCE_SECONDS)
            cluster = Cluster(self._hosts, plan, scheduler)
            self._processes[claim] = Processes(cluster, plan.number, self._has_changed.set)
        return self._processes[claim]

    def _watch_hosts(self) -> None:
        while True:
            time.sleep(HEARTBEAT_SECONDS)
            self._hosts.on_tick()

    def _run(self) -> None:
        while True:
            is_quiet = all(claim.state is State.RUNNING for claim in self._line.claims.copy())
            self._has_changed.wait(_QUIET_TICK_SECONDS if is_quiet else _TICK_SECONDS)
            self._has_changed.clear()
            users = self._survey()
            with self._lock:
                self._catch_up()
                for claim in self._line.claims.copy():
                    self._follow(claim)
                for instruction in self._decide(users):
                    self._carry_out(instruction)
                self._answer_waiters()
                self._tell_waiters()

    def _survey(self) -> dict[int, str] | None:
        """Without the lock, as it is slow. None if no claim needs it."""
        if self._host_gpus and any(claim.count for claim in self._line.waiting.copy()):
            return self._host_gpus.survey()
        return None

    def _decide(self, users: dict[int, str] | None) -> list[line.Instruction]:
        """`users` says who uses each of the machine's GPUs."""
        if not self._host_gpus:
            return self._line.decide()
        slots = self._line.slots
        if users is not None:
            users = self._host_gpus.reserve(range(len(slots))) | users
            self._line.used_outside = {slots[index]: user for index, user in users.items()}
        elif any(claim.count for claim in self._line.waiting):
            self._has_changed.set()  # It has just come, and needs a survey.
            return []
        instructions = self._line.decide()
        self._host_gpus.reserve({slot.local for c in self._line.claims for slot in c.held})
        return instructions

    def _catch_up(self) -> None:
        self._line.now = time.monotonic()
        self._line.rooms = {
            rank: Room(host.machine, host.free_bytes, host.said.process_bytes)
            for rank, host in self._hosts.by_rank.copy().items()
        }

    def _follow(self, claim: Claim) -> None:
        if processes := self._processes.get(claim):
            processes.tell_news(self._line, claim)
            processes.allotment.is_wanted = self._line.is_wanted(claim)
        elif claim.state is State.ENDING:
            self._line.vacated(claim)
        if processes and claim not in self._line.claims:
            self._past_compilations.update(processes.cluster.compilations())
            self._processes.pop(claim).cluster.close()

    def _carry_out(self, instruction: line.Instruction) -> None:
        match instruction:
            case line.Start(claim):
                try:
                    processes, who = self._processes_of(claim), claim.maker
                except RuntimeError as error:
                    for request in claim.requests.copy():
                        self._refuse(request, _NO_THREAD.format(error))
                    return
                ids, devices = self._devices(claim)
                processes.start(ids, devices)
                logging.info(
                    "Allotment %d has devices %s, for %r of %r.",
                    *(processes.allotment.number, ids, who.program, who.user),
                )
            case line.Ask(claim):
                self._processes[claim].ask_to_give_way(self._line, claim)
            case line.GiveWay(claim):
                processes = self._processes[claim]
                logging.info("Allotment %d is idle, and gives way.", processes.allotment.number)
                processes.cluster.jobs.suspend()
            case line.Refuse(request, reason):
                self._refuse(request, reason)

    def _answer_waiters(self) -> None:
        """A client gets its ticket once its allotment's first processes are up."""
        for request, waiter in list(self._waiters.items()):
            if not (processes := self._processes.get(self._line.claim_of[request])):
                continue
            if processes.failure:
                self._refuse(request, f"Its devices did not start: {processes.failure}.")
            elif processes.is_ready and request not in self._tickets:
                self._tickets[request] = secrets.token_hex(16)
                waiter.give(self._tickets[request])

    def _refuse(self, request: Request, reason: str) -> None:
        self._waiters[request].refuse(StatusError(Code.FAILED_PRECONDITION, reason))
        self.withdraw(request)

    def _tell_waiters(self) -> None:
        can_share = self._can_share and self.platform.name != "cpu"
        notes = {claim: reports.note(claim, self._line, can_share) for claim in self._line.waiting}
        for claim, processes in self._processes.items():
            processes.allotment.waiting_note = notes.get(claim, "")
        for request, waiter in self._waiters.items():
            if note := notes.get(self._line.claim_of[request]):
                waiter.tell(note)
