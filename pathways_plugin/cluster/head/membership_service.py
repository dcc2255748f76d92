"""Admits workers, watches their heartbeats, and carries out what membership.py decides."""

import dataclasses
import pickle
import secrets
import socket
import threading
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from absl import logging

from pathways_plugin.cluster import membership_pb2 as pb
from pathways_plugin.cluster import messages
from pathways_plugin.cluster.head import membership
from pathways_plugin.cluster.head.layout import Layout
from pathways_plugin.cluster.head.membership import Membership, State
from pathways_plugin.cluster.head.sequencer import Outbox, Sequencer
from pathways_plugin.cluster.wire_format import HEARTBEAT_SECONDS
from pathways_plugin.common import threads, versions
from pathways_plugin.common.errors import Code, StatusError, invalid
from pathways_plugin.common.specs import Platform
from pathways_plugin.common.storage import Roots
from pathways_plugin.compat import distributed

_MAX_REASON_CHARACTERS = 400
_TICKS_TO_SAY_WHY = 3


@dataclasses.dataclass(frozen=True)
class Settings:
    workers: int
    slices: int
    timeout: float
    host: str  # Where jax.distributed's coordinator listens.
    roots: Roots
    # For workers that do not say otherwise.
    platform: str | None = None
    cpu_devices: int | None = None
    preload: Sequence[str] = ()
    local_workers: int = 0
    # Whether sessions outlive the loss of a slice. If not, `on_crash` has to end them.
    is_elastic: bool = True
    allotment: int = 0  # The shared one is 0.
    token: str = dataclasses.field(default="", repr=False)


class Supervisor(Protocol):
    """The call from one worker's supervisor. Neither method waits."""

    def send(self, message: pb.ToSupervisor) -> None: ...

    def hang_up(self, reason: str) -> None: ...


@dataclasses.dataclass(eq=False)
class _Member:
    supervisor: Supervisor
    rank: int
    host: str
    pid: int
    address: str
    port: int = 0  # Where its next device process takes other workers' connections.
    commands: int = 0  # How many it has been sent.
    missed_heartbeats: int = 0
    ticket: str = ""  # What its device process has to show, while that is joining a job.
    outbox: Outbox | None = None
    has_devices: bool = False  # From `Form` until `Vacated`.
    is_cut_off: bool = False  # Its device process's call has closed.


class MembershipService:
    def __init__(
        self,
        settings: Settings,
        sequencer: Sequencer,
        on_first_job: Callable[[Layout, bytes], None],
    ) -> None:
        self._settings, self._sequencer, self._on_first_job = settings, sequencer, on_first_job
        self._lock = threading.RLock()
        self._state = Membership(settings.workers, settings.slices)
        self._members: dict[int, _Member] = {}
        self._by_supervisor: dict[Supervisor, _Member] = {}
        self._greeted: set[Supervisor] = set()  # Members, and those that are about to be.
        self._platforms: dict[int, Platform] = {}
        self._local_devices: Sequence[Sequence[int]] = [()] * settings.workers
        self._is_stopping, self._is_closed = False, threading.Event()
        self._default_options = b""
        self._layout: Layout | None = None
        self._is_settled = False  # Once clients have seen the devices, they cannot change.
        self._losses = [0] * settings.workers
        self._job = 0
        self._coordinator: Any = None
        self.on_silence: Callable[[int], None] = lambda pid: None  # For killing a frozen worker.
        # These are called with the lock held.
        self.on_crash: Callable[[str], None] = lambda reason: None
        self.on_change: Callable[[], None] = lambda: None

    @property
    def is_open(self) -> bool:
        return self._state.is_open

    @property
    def is_suspended(self) -> bool:
        return self._state.is_suspended

    def present(self) -> list[int]:
        with self._lock:
            return sorted(self._members)

    def has_devices(self) -> bool:
        with self._lock:
            return any(member.has_devices for member in self._members.values())

    def suspend(self) -> None:
        with self._lock:
            self._carry_out(self._state.suspend())

    def resume(self, local_devices: Sequence[Sequence[int]] | None = None) -> None:
        """`local_devices` says, for each rank, which of its host's devices it has from now on."""
        with self._lock:
            self._local_devices = local_devices or self._local_devices
            self._carry_out(self._state.resume())

    def drop_arrays(self) -> None:
        with self._lock:
            error = StatusError(Code.CANCELLED, "The session has ended.")
            self._sequencer.lose(self._state.ranks_of(*self._state.up), error, stay_down=False)
            self._carry_out(self._state.drop_arrays())

    def lend(self, rank: int, lend: pb.Lend) -> None:
        with self._lock:
            if member := self._members.get(rank):
                member.supervisor.send(pb.ToSupervisor(lend=lend))
                return
        raise StatusError(Code.UNAVAILABLE, f"Worker {rank} has just been lost.")

    def stop(self) -> None:
        """Tells every supervisor to kill its processes. `has_devices` says when they have."""
        with self._lock:
            self._is_stopping = self._state.is_suspended = True
            for supervisor in self._greeted:
                supervisor.send(pb.ToSupervisor(stop=pb.Stop()))

    def close(self) -> None:
        self._is_closed.set()
        with self._lock:
            self._replace_coordinator(None)

    def receive(self, supervisor: Supervisor, message: pb.FromSupervisor) -> None:
        """Raises to refuse the worker."""
        with self._lock:
            member = self._by_supervisor.get(supervisor)
            match message.WhichOneof("kind"):
                case "hello" if not member:
                    self._greet(supervisor, message.hello)
                case "register" if not member:
                    self._admit(supervisor, message.register)
                case "heartbeat":
                    supervisor.send(pb.ToSupervisor(heartbeat=pb.Heartbeat()))
                    if member and not member.is_cut_off:
                        member.missed_heartbeats = 0
                case "standby" if member:
                    if message.standby.commands == member.commands:  # Or it is out of date.
                        member.port = message.standby.port
                        self._carry_out(self._state.stand_by(member.rank))
                case "vacated" if member:
                    member.has_devices = False
                    self.on_change()
                case "goodbye":
                    self.leave(supervisor, message.goodbye.reason[:_MAX_REASON_CHARACTERS])
                case _:
                    raise invalid("A worker's message is out of turn.")

    def leave(self, supervisor: Supervisor, reason: str) -> None:
        with self._lock:
            was_greeted = supervisor in self._greeted
            self._greeted.discard(supervisor)
            if member := self._by_supervisor.pop(supervisor, None):
                del self._members[member.rank]
                if not self._is_settled:
                    del self._platforms[member.rank]
                self._losses[member.rank] += 1
                supervisor.hang_up(f"The head has given this worker up: {reason}.")
                if member.outbox:
                    member.outbox.hang_up()
            if self._is_stopping:
                self.on_change()
                return
            if was_greeted and not self._settings.is_elastic:
                self.on_crash(reason)
            if member:
                logging.warning("%s is lost: %s.", name := self._name(member), reason)
                self._carry_out(self._state.leave(member.rank), f"{name} is lost: {reason}")

    def attach(self, ticket: str, outbox: Outbox) -> tuple[int, int]:
        """A device process has joined its job. Gives its rank and the job's number."""
        with self._lock:
            for member in self._members.values():
                if member.ticket and member.ticket == ticket:
                    member.ticket, member.outbox, job = "", outbox, self._job
                    self._carry_out(self._state.formed(member.rank))
                    return member.rank, job
        raise StatusError(Code.FAILED_PRECONDITION, "That job is over.")

    def detach(self, rank: int, job: int, outbox: Outbox) -> None:
        with self._lock:
            member = self._members.get(rank)
            if member and member.outbox is outbox and self._state.states[rank] is State.SERVING:
                member.is_cut_off = True  # Its supervisor is about to say why.
                member.missed_heartbeats = 0
                return
        self._sequencer.process_ended(
            rank, job, f"Worker {rank} of slice {self._state.slice_of(rank)}"
        )

    def end_job(self, job: int, lost: messages.Lost | None) -> None:
        """Forms a new job with the same workers, unless that one is over already."""
        with self._lock:
            if job == self._job:
                self._carry_out(self._state.end_job())
                if lost:
                    self._sequencer.send_urgent(lost)

    def watch(self) -> None:
        while not self._is_closed.wait(HEARTBEAT_SECONDS):
            self.on_tick()

    def on_tick(self) -> None:
        """Time is counted in ticks, so that a pause of the head is not held against the workers."""
        with self._lock:
            for member in list(self._members.values()):
                member.missed_heartbeats += 1
                if member.is_cut_off and member.missed_heartbeats >= _TICKS_TO_SAY_WHY:
                    self.leave(member.supervisor, "its connection closed")
                elif member.missed_heartbeats * HEARTBEAT_SECONDS >= self._settings.timeout:
                    reason = f"it was silent for {self._settings.timeout:g} s"
                    self.leave(member.supervisor, reason)
                    self.on_silence(member.pid)

    def report(self) -> list[dict[str, Any]]:
        def row(rank: int) -> dict[str, Any]:
            member, slice_index = self._members.get(rank), self._state.slice_of(rank)
            state = "waiting" if member else "absent"
            if member and self._state.is_suspended:  # It serves other allotments meanwhile.
                state = "ready"
            elif slice_index in self._state.up:
                state = "ready" if self._state.is_open else "regrouping"
            who = {"host": member and member.host, "pid": member and member.pid}
            return {
                "rank": rank,
                **who,
                "slice": slice_index,
                "state": state,
                "losses": self._losses[rank],
            }

        with self._lock:
            return list(map(row, range(self._settings.workers)))

    def _greet(self, supervisor: Supervisor, hello: pb.Hello) -> None:
        if (theirs := hello.versions) != (ours := versions.with_python()):
            raise _refusal(f"This worker has {theirs}, but the head has {ours}. Install the same.")
        if self._is_stopping:
            raise _refusal("That allotment is over.")
        self._greeted.add(supervisor)
        settings = pb.Settings(
            platform=self._settings.platform,
            cpu_devices=self._settings.cpu_devices,
            preload=self._settings.preload,
            timeout_seconds=self._settings.timeout,
            local_workers=self._settings.local_workers,
            token=self._settings.token,
        )
        supervisor.send(pb.ToSupervisor(settings=settings))

    def _admit(self, supervisor: Supervisor, worker: pb.Register) -> None:
        platform, options = pickle.loads(worker.devices)
        rank = self._choose_rank(worker.rank if worker.HasField("rank") else None)
        if not self._settings.allotment:  # Other allotments' shares of their hosts may differ.
            self._check_devices(rank, platform)
        host = "".join(filter(str.isprintable, worker.host))
        member = _Member(supervisor, rank, host, worker.pid, worker.address)
        self._members[rank] = self._by_supervisor[supervisor] = member
        self._platforms[rank], self._default_options = platform, options
        missing = [rank for rank in range(self._settings.workers) if rank not in self._members]
        self._log(
            "%s has joined.%s", self._name(member), f" Waiting for {missing}." * bool(missing)
        )
        supervisor.send(pb.ToSupervisor(welcome=pb.Welcome(rank=rank)))
        self._carry_out(self._state.join(rank))

    def _choose_rank(self, wanted: int | None) -> int:
        count = self._settings.workers
        if wanted is not None and wanted not in range(count):
            raise _refusal(
                f"This worker's rank is {wanted}, but the head has ranks 0 to {count - 1}."
            )
        for rank in range(count) if wanted is None else [wanted]:
            if rank not in self._members:
                return rank
        # ABORTED makes it try again: it may replace a worker whose loss we have yet to notice.
        raise StatusError(
            Code.ABORTED, "every rank is taken" if wanted is None else f"rank {wanted} is taken"
        )

    def _check_devices(self, rank: int, theirs: Platform) -> None:
        def summary(platform: Platform) -> str:
            return f"{len(platform.devices)} x {platform.devices[0].kind} ({platform.name})"

        other = self._platforms.get(rank) or next(iter(self._platforms.values()), theirs)
        if summary(theirs) != summary(other):
            raise _refusal(
                f"This worker has {summary(theirs)}, but the cluster's have {summary(other)}."
            )
        wanted = self._settings.platform
        if wanted not in (None, theirs.name, "gpu" if theirs.name in ("cuda", "rocm") else None):
            raise _refusal(f"This worker has {summary(theirs)}, but the head wants {wanted}.")

    def _carry_out(self, instructions: list[membership.Instruction], cause: str = "") -> None:
        for instruction in instructions:
            match instruction:
                case membership.Lose(lost):
                    self._lose(lost, cause)
                case membership.EndJob(ranks):
                    self._sequencer.spill(ranks)
                    for rank in ranks:
                        self._command(rank, pb.ToSupervisor(prepare_next=pb.PrepareNext()))
                case membership.Reset(rank, keeps_arrays):
                    self._command(rank, pb.ToSupervisor(reset=pb.Reset(keeps_arrays=keeps_arrays)))
                case membership.Form(ranks):
                    self._form(ranks)
                case membership.Open(ranks):
                    outboxes = {r: outbox for r in ranks if (outbox := self._members[r].outbox)}
                    self._sequencer.open(self._job, outboxes)
                    self._log("Slices %s are up.", sorted(self._state.up))
                    if not self._is_settled and self._layout:
                        self._is_settled = True
                        self._on_first_job(self._layout, self._default_options)
        self.on_change()

    def _lose(self, lost: int, cause: str) -> None:
        error = StatusError(Code.UNAVAILABLE, f"{cause}.")
        if self._settings.is_elastic:
            logging.warning("Slice %d is down.", lost)
            error = StatusError(
                Code.DATA_LOSS, f"Slice {lost} went down, with its arrays. {cause}."
            )
        self._sequencer.lose(self._state.ranks_of(lost), error, self._settings.is_elastic)

    def _log(self, message: str, *values: object) -> None:
        """Workers and slices are news only to someone who has started a cluster."""
        logging.log(logging.INFO if self._settings.is_elastic else logging.DEBUG, message, *values)

    def _command(self, rank: int, message: pb.ToSupervisor) -> None:
        member = self._members[rank]
        member.commands, member.ticket = member.commands + 1, message.form.ticket
        member.supervisor.send(message)

    def _form(self, ranks: tuple[int, ...]) -> None:
        everyone = range(self._settings.workers)
        if not self._is_settled or not self._layout:
            platforms = [self._platforms[rank] for rank in everyone]
            self._layout = Layout(platforms, list(map(self._state.slice_of, everyone)))
        self._job += 1
        members = [self._members[rank] for rank in ranks]
        form = pb.Form(
            secret=secrets.token_hex(16),
            coordinator_port=self._restart_coordinator(len(ranks)) if len(everyone) > 1 else 0,
            peers=[pb.Form.Peer(rank=m.rank, address=m.address, port=m.port) for m in members],
            device_counts=[len(self._platforms[rank].devices) for rank in everyone],
            storage_roots=self._settings.roots.locations,
        )
        for rank in ranks:
            form.ticket, form.local_devices[:] = secrets.token_hex(16), self._local_devices[rank]
            self._members[rank].has_devices = True
            self._command(rank, pb.ToSupervisor(form=form))

    def _restart_coordinator(self, size: int) -> int:
        host = self._settings.host
        with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
            probe.bind((host, 0))
            port: int = probe.getsockname()[1]
        address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        self._replace_coordinator(distributed.start_coordinator(address, size))
        return port

    def _replace_coordinator(self, new: Any) -> None:
        old, self._coordinator = self._coordinator, new
        if old:  # On a thread, as it waits for the calls of processes that may be frozen.
            threads.start("coordinator", old.shutdown, on_failure=threads.carry_on)

    def _name(self, member: _Member) -> str:
        of = f" of allotment {self._settings.allotment}" if self._settings.allotment else ""
        return f"Worker {member.rank}{of} ({member.host}, pid {member.pid})"


def _refusal(message: str) -> StatusError:
    return StatusError(Code.FAILED_PRECONDITION, message)
