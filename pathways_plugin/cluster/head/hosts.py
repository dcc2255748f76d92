"""The head's record of its workers: admitting them, their heartbeats, and spares."""

import dataclasses
import itertools
import pickle
import threading
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from absl import logging

from pathways_plugin.cluster import membership_pb2 as pb
from pathways_plugin.cluster.head.layout import Layout
from pathways_plugin.cluster.wire_format import HEARTBEAT_SECONDS
from pathways_plugin.common import versions
from pathways_plugin.common.errors import Code, StatusError, invalid
from pathways_plugin.common.specs import Platform
from pathways_plugin.common.storage import Roots

MAX_REASON_CHARACTERS = 400
_MAX_LISTED_RANKS = 32


@dataclasses.dataclass(frozen=True)
class Settings:
    workers: int
    slices: int
    timeout: float
    host: str  # Where jax.distributed's coordinators listen.
    roots: Roots
    # For workers that do not say otherwise.
    platform: str | None = None
    cpu_devices: int | None = None
    preload: Sequence[str] = ()
    local_workers: int = 0
    # If not, the only worker is a thread of the head's, and a crash ends its program's sessions.
    is_cluster: bool = True
    token: str = dataclasses.field(default="", repr=False)


class JoinCall(Protocol):
    """The call from one worker's supervisor. Neither method waits."""

    def send(self, message: pb.ToSupervisor) -> None: ...

    def hang_up(self, reason: str) -> None: ...


@dataclasses.dataclass(eq=False)
class Host:
    call: JoinCall
    said: pb.Register
    machine: str
    platform: Platform
    free_bytes: int
    rank: int = -1  # A spare has none.
    missed_heartbeats: int = 0
    leaving: pb.Leaving | None = None  # It has been warned, and offers its spill files.
    loss: str = ""  # Why it is gone.

    def __str__(self) -> str:
        who = f"Worker {self.rank}" if self.rank >= 0 else "A spare"
        return f"{who} ({self.machine}, pid {self.said.pid})"


class AllotmentJobs(Protocol):
    """An allotment's jobs, as the hosts see them. No method waits."""

    def receive(self, host: Host, report: pb.Report) -> None: ...

    def follow_hosts(self) -> None: ...

    def on_tick(self) -> None: ...

    def is_on(self, host: Host) -> bool: ...

    def is_regrouping_on(self, host: Host) -> bool: ...


class Hosts:
    def __init__(self, settings: Settings) -> None:
        self.settings, self.ready = settings, threading.Event()
        self.lock = threading.RLock()  # Each allotment's `Jobs` uses this lock too.
        self.by_rank: dict[int, Host] = {}
        self.allotments: dict[int, AllotmentJobs] = {}  # By the allotment's number.
        self.losses = [0] * settings.workers
        size = settings.workers // settings.slices
        self.slices = [rank // size for rank in range(settings.workers)]
        # These three are settled once all have joined, as clients have seen them from then on.
        self.platforms: list[Platform] = []
        self.platform, self.default_options = Platform("", "", (), {}), b""
        self.on_silence: Callable[[int], None] = lambda pid: None  # For killing a frozen worker.
        self._by_call: dict[JoinCall, Host] = {}
        self._spares: list[Host] = []
        self._leaving: list[Host] = []  # Each has left its rank, and still has some allotments.

    def receive(self, call: JoinCall, message: pb.FromSupervisor) -> None:
        """Raises to refuse the worker."""
        with self.lock:
            host = self._by_call.get(call)
            match message.WhichOneof("kind"):
                case "heartbeat":
                    call.send(pb.ToSupervisor(heartbeat=pb.Heartbeat()))
                    if host:
                        host.missed_heartbeats, host.free_bytes = 0, message.heartbeat.free_bytes
                case "report" if host:
                    if jobs := self.allotments.get(message.report.allotment):
                        jobs.receive(host, message.report)
                    self._let_go()
                case "hello" if not host:
                    self._greet(call, message.hello)
                case "register" if not host:
                    self._admit(call, message.register)
                case "leaving" if host and not host.leaving:
                    host.leaving = message.leaving
                    self._leaving.append(host)
                    self._remove(host)
                case "goodbye":
                    self.leave(call, message.goodbye.reason[:MAX_REASON_CHARACTERS])
                case _:
                    raise invalid("A worker's message is out of turn.")

    def leave(self, call: JoinCall, reason: str) -> None:
        with self.lock:
            if not (host := self._by_call.pop(call, None)):
                return
            call.hang_up(f"The head has given this worker up: {reason}.")
            host.loss = reason
            if host in self._leaving:
                self._leaving.remove(host)
            if host.rank < 0:
                logging.info("%s is gone: %s.", host, reason)
            elif self.settings.is_cluster:
                self.losses[host.rank] += 1
                logging.warning("%s is lost: %s.", host, reason)
            self._remove(host)

    def on_tick(self) -> None:
        """Time is counted in ticks, so that a pause of the head is not held against the workers."""
        timeout = self.settings.timeout
        with self.lock:
            for host in list(self._by_call.values()) if self.settings.is_cluster else ():
                host.missed_heartbeats += 1
                if host.missed_heartbeats * HEARTBEAT_SECONDS >= timeout:
                    self.leave(host.call, f"it was silent for {timeout:g} s")
                    self.on_silence(host.said.pid)
            for jobs in self.allotments.values():
                jobs.on_tick()
            self._let_go()

    def spares(self) -> list[dict[str, Any]]:
        with self.lock:
            return [{"host": spare.machine, "pid": spare.said.pid} for spare in self._spares]

    def report(self) -> list[dict[str, Any]]:
        def state(host: Host) -> str:
            if self.slices[host.rank] in incomplete or not self.ready.is_set():
                return "waiting"
            is_regrouping = any(jobs.is_regrouping_on(host) for jobs in self.allotments.values())
            return "regrouping" if is_regrouping else "ready"

        with self.lock:
            incomplete = {s for rank, s in enumerate(self.slices) if rank not in self.by_rank}
            return [
                {
                    "rank": rank,
                    "host": (host := self.by_rank.get(rank)) and host.machine,
                    "pid": host and host.said.pid,
                    "slice": slice_index,
                    "state": state(host) if host else "absent",
                    "losses": self.losses[rank],
                }
                for rank, slice_index in enumerate(self.slices)
            ]

    def _greet(self, call: JoinCall, hello: pb.Hello) -> None:
        if (theirs := hello.versions) != (ours := versions.with_python()):
            raise _refusal(f"This worker has {theirs}, but the head has {ours}. Install the same.")
        settings = pb.Settings(
            platform=self.settings.platform,
            cpu_devices=self.settings.cpu_devices,
            preload=self.settings.preload,
            timeout_seconds=self.settings.timeout,
            local_workers=self.settings.local_workers,
            token=self.settings.token,
        )
        call.send(pb.ToSupervisor(settings=settings))

    def _admit(self, call: JoinCall, said: pb.Register) -> None:
        (platform, options), count = pickle.loads(said.devices), self.settings.workers
        if said.rank >= count:
            raise _refusal(
                f"This worker's rank is {said.rank}, but the head has ranks 0 to {count - 1}."
            )
        others = itertools.chain(self.platforms, (host.platform for host in self.by_rank.values()))
        _check_devices(platform, next(others, platform), self.settings.platform)
        if len(self.by_rank) < count and said.HasField("rank") and said.rank in self.by_rank:
            # ABORTED makes it try again: it may replace a worker whose loss we have yet to notice.
            raise StatusError(Code.ABORTED, f"rank {said.rank} is taken")
        self.default_options = self.default_options if self.ready.is_set() else options
        machine = "".join(filter(str.isprintable, said.host))
        self._by_call[call] = host = Host(call, said, machine, platform, said.free_bytes)
        self._spares.append(host)
        self._fill_ranks()
        if host in self._spares:
            logging.info("%s has joined.", host)
            call.send(pb.ToSupervisor(spare=pb.Spare()))

    def _remove(self, host: Host) -> None:
        if self.by_rank.get(host.rank) is host:
            del self.by_rank[host.rank]
        elif host in self._spares:
            self._spares.remove(host)
        self._fill_ranks()

    def _fill_ranks(self) -> None:
        """A spare that has asked for a free rank gets it first."""
        everyone = range(self.settings.workers)
        for spare in sorted(self._spares, key=lambda spare: not spare.said.HasField("rank")):
            free = [rank for rank in everyone if rank not in self.by_rank]
            if free and (not spare.said.HasField("rank") or spare.said.rank in free):
                self._give_rank(
                    spare, spare.said.rank if spare.said.HasField("rank") else free[0], free
                )
        if len(self.by_rank) == len(everyone) and not self.ready.is_set():
            self.platforms = [self.by_rank[rank].platform for rank in everyone]
            self.platform = Layout(self.platforms, self.slices).platform
            self.ready.set()
        for jobs in self.allotments.values():
            jobs.follow_hosts()
        self._let_go()

    def _give_rank(self, host: Host, rank: int, free: list[int]) -> None:
        self._spares.remove(host)
        host.rank, self.by_rank[rank] = rank, host
        host.call.send(pb.ToSupervisor(welcome=pb.Welcome(rank=rank)))
        if self.settings.is_cluster:
            free.remove(rank)
            who = free if len(free) <= _MAX_LISTED_RANKS else f"{len(free)} more"
            logging.info("%s has joined.%s", host, f" Waiting for {who}." * bool(free))

    def _let_go(self) -> None:
        """Stops each warned worker that has passed everything on, or has nobody to pass it to."""
        for host in self._leaving.copy():
            is_needed = any(jobs.is_on(host) for jobs in self.allotments.values())
            if host.rank in self.by_rank and not is_needed:
                logging.info("%s was told to stop, and a spare has replaced it.", host)
                del self._by_call[host.call]
            elif host.rank in self.by_rank:
                continue
            self._leaving.remove(host)
            host.call.send(pb.ToSupervisor(stop=pb.Stop()))


def _check_devices(theirs: Platform, other: Platform, wanted: str | None) -> None:
    def summary(platform: Platform) -> str:
        runs = itertools.groupby(device.kind for device in platform.devices)
        return f"{', '.join(f'{len(list(run))} x {kind}' for kind, run in runs)} ({platform.name})"

    if summary(theirs) != summary(other):
        raise _refusal(
            f"This worker has {summary(theirs)}, but the cluster's have {summary(other)}."
        )
    if wanted not in (None, theirs.name, "gpu" if theirs.name in ("cuda", "rocm") else None):
        raise _refusal(f"This worker has {summary(theirs)}, but the head wants {wanted}.")


def _refusal(message: str) -> StatusError:
    return StatusError(Code.FAILED_PRECONDITION, message)
