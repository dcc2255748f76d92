"""Admits workers, watches their heartbeats, and carries out what membership.py decides."""

import contextlib
import pickle
import secrets
import threading
from collections.abc import Callable, Sequence
from typing import Any

from absl import logging

from pathways_plugin.cluster import membership_pb2 as pb
from pathways_plugin.cluster import messages
from pathways_plugin.cluster.head import membership
from pathways_plugin.cluster.head.coordinator import Coordinator
from pathways_plugin.cluster.head.layout import Layout
from pathways_plugin.cluster.head.members import (
    Endings,
    Member,
    Settings,
    Supervisor,
    check_devices,
    check_rank,
    refusal,
)
from pathways_plugin.cluster.head.membership import Membership, State
from pathways_plugin.cluster.head.sequencer import Outbox, Sequencer
from pathways_plugin.cluster.head.spares import Spares
from pathways_plugin.cluster.wire_format import HEARTBEAT_SECONDS
from pathways_plugin.common import versions
from pathways_plugin.common.errors import Code, StatusError, invalid
from pathways_plugin.common.specs import Platform

_MAX_REASON_CHARACTERS = 400
_MAX_LISTED_RANKS = 32
_TICKS_TO_SAY_WHY = 3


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
        self._members: dict[int, Member] = {}
        self._by_supervisor: dict[Supervisor, Member] = {}
        self._spares = Spares()
        self._greeted: set[Supervisor] = set()  # Members, and those that are about to be.
        self._platforms: dict[int, Platform] = {}
        self._local_devices: Sequence[Sequence[int]] = [()] * settings.workers
        self._is_stopping, self._is_closed = False, threading.Event()
        self._default_options = b""
        self._layout: Layout | None = None
        self._is_settled = False  # Once clients have seen the devices, they cannot change.
        self._losses = [0] * settings.workers
        self._job = 0
        self.endings: Endings = {}  # The current job's.
        self._coordinator = Coordinator(settings.host)
        self.on_silence: Callable[[int], None] = lambda pid: None  # For killing a frozen worker.
        # These are called with the lock held.
        self.on_crash: Callable[[str], None] = lambda reason: None
        self.on_change: Callable[[], None] = lambda: None
        self.on_replacing: Callable[[int, Supervisor], None] = lambda rank, spare: None

    @property
    def is_open(self) -> bool:
        return self._state.is_open

    @property
    def is_down(self) -> bool:
        """No slice is up, and none can be until a lost worker is replaced."""
        with self._lock:
            return not self._state.up and self._is_settled and not self._state.has_a_whole_slice()

    @property
    def is_suspended(self) -> bool:
        return self._state.is_suspended

    def present(self) -> list[int]:
        with self._lock:
            return sorted(rank for rank, member in self._members.items() if not member.leaving)

    def spares(self) -> list[dict[str, Any]]:
        with self._lock:
            return [{"host": spare.host, "pid": spare.pid} for spare in self._spares.waiting]

    def has_devices(self) -> bool:
        with self._lock:
            return any(member.has_devices for member in self._members.values())

    def suspend(self) -> None:
        with self._lock:
            self._carry_out(self._state.suspend(), "the session gave way to another")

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
            self._coordinator.close()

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
                case "standby" if member and member.rank >= 0:
                    if message.standby.commands == member.commands:  # Or it is out of date.
                        member.port = message.standby.port
                        self._carry_out(self._state.stand_by(member.rank))
                case "vacated" if member:
                    member.has_devices = False
                    self.on_change()
                case "leaving" if member and member.rank < 0:
                    self._let_go(member)
                case "leaving" if member:
                    member.leaving = message.leaving
                case "fetched" if member and member.is_fetching:
                    self._finish_replacing(member, message.fetched.error)
                case "goodbye":
                    if member and message.goodbye.comes_back:
                        ticks = round(self._settings.timeout / HEARTBEAT_SECONDS)
                        self._spares.reserve(member.rank, ticks)
                    self.leave(supervisor, message.goodbye.reason[:_MAX_REASON_CHARACTERS])
                case _:
                    raise invalid("A worker's message is out of turn.")
            if not message.HasField("heartbeat"):
                self._use_spares()

    def leave(self, supervisor: Supervisor, reason: str) -> None:
        with self._lock:
            was_greeted, member = supervisor in self._greeted, self._forget(supervisor)
            if member:
                supervisor.hang_up(f"The head has given this worker up: {reason}.")
            if self._is_stopping:
                self.on_change()
            elif member and member.rank < 0:
                logging.info(
                    "The spare on %s (pid %d) is gone: %s.", member.host, member.pid, reason
                )
            elif was_greeted:
                if not self._settings.is_elastic:
                    self.on_crash(reason)
                if member:
                    self._losses[member.rank] += 1
                    logging.warning("%s is lost: %s.", name := self._name(member), reason)
                    self._carry_out(self._state.leave(member.rank), f"{name} is lost: {reason}")
            self._use_spares()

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

    def end_job(self, job: int, lost: messages.Lost | None, cause: str = "") -> None:
        """Forms a new job with the same workers, unless that one is over already."""
        with self._lock:
            if job == self._job:
                self._carry_out(self._state.end_job(), cause)
                if lost:
                    self._sequencer.send_urgent(lost)

    def watch(self) -> None:
        while not self._is_closed.wait(HEARTBEAT_SECONDS):
            self.on_tick()

    def on_tick(self) -> None:
        """Time is counted in ticks, so that a pause of the head is not held against the workers."""
        with self._lock:
            self._spares.on_tick()
            for member in list(self._by_supervisor.values()):
                member.missed_heartbeats += 1
                if member.is_cut_off and member.missed_heartbeats >= _TICKS_TO_SAY_WHY:
                    self.leave(member.supervisor, "its connection closed")
                elif member.missed_heartbeats * HEARTBEAT_SECONDS >= self._settings.timeout:
                    reason = f"it was silent for {self._settings.timeout:g} s"
                    self.leave(member.supervisor, reason)
                    self.on_silence(member.pid)
            self._use_spares()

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
            raise refusal(f"This worker has {theirs}, but the head has {ours}. Install the same.")
        if self._is_stopping:
            raise refusal("That allotment is over.")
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
        platform, self._default_options = pickle.loads(worker.devices)
        wanted = worker.rank if worker.HasField("rank") else None
        check_rank(wanted, self._settings.workers)
        if not self._settings.allotment:  # Other allotments' shares of their hosts may differ.
            other = next(iter(self._platforms.values()), platform)
            check_devices(platform, other, self._settings.platform)
        free = [rank for rank in range(self._settings.workers) if rank not in self._members]
        if free and wanted in self._members:
            # ABORTED makes it try again: it may replace a worker whose loss we have yet to notice.
            raise StatusError(Code.ABORTED, f"rank {wanted} is taken")
        host = "".join(filter(str.isprintable, worker.host))
        member = Member(supervisor, wanted, platform, host, worker.pid, worker.address)
        self._by_supervisor[supervisor] = member
        self._spares.add(member)
        self._use_spares()
        if member in self._spares.waiting:
            self._log("A spare has joined from %s (pid %d).", host, worker.pid)
            supervisor.send(pb.ToSupervisor(spare=pb.Spare()))

    def _forget(self, supervisor: Supervisor) -> Member | None:
        self._greeted.discard(supervisor)
        if not (member := self._by_supervisor.pop(supervisor, None)):
            return None
        self._spares.discard(member)
        for other in self._members.values():
            if other.successor is member:
                other.successor = None
        if (successor := member.successor) and not successor.is_fetching:
            self._spares.add(successor)
        if self._members.pop(member.rank, None) and not self._is_settled:
            del self._platforms[member.rank]
        if member.outbox:
            member.outbox.hang_up()
        return member

    def _use_spares(self) -> None:
        """Fills free ranks, and takes the next step for each worker that has been warned."""
        if self._is_stopping:
            return
        for rank in range(self._settings.workers) if self._spares.waiting else ():
            if rank not in self._members and (spare := self._spares.take(rank)):
                self._seat(spare, rank)
                self._carry_out(self._state.join(rank))
        for member in [member for member in self._members.values() if member.leaving]:
            is_up = self._state.slice_of(member.rank) in self._state.up
            if not member.successor and is_up and (spare := self._spares.take(member.rank)):
                logging.info("%s was told to stop, and a spare replaces it.", self._name(member))
                member.successor = spare
                self.on_replacing(member.rank, spare.supervisor)
                cause = f"worker {member.rank} was told to stop, and a spare replaced it"
                self._carry_out(self._state.begin_replacing(member.rank), cause)
            if (spare := member.successor) and member.leaving:
                if not (member.has_devices or spare.is_fetching):
                    spare.is_fetching = True
                    fetch = pb.Fetch(address=member.address, offer=member.leaving)
                    spare.supervisor.send(pb.ToSupervisor(fetch=fetch))
            elif not self._settings.allotment:  # Other allotments' spares come by `on_replacing`.
                self._let_go(member)

    def _seat(self, member: Member, rank: int) -> None:
        member.rank, self._members[rank], self._platforms[rank] = rank, member, member.platform
        missing = [rank for rank in range(self._settings.workers) if rank not in self._members]
        who = missing if len(missing) <= _MAX_LISTED_RANKS else f"{len(missing)} more"
        self._log("%s has joined.%s", self._name(member), f" Waiting for {who}." * bool(missing))
        member.supervisor.send(pb.ToSupervisor(welcome=pb.Welcome(rank=rank)))

    def _finish_replacing(self, spare: Member, error: str) -> None:
        old = next((m for m in self._members.values() if m.successor is spare), None)
        if old and not error:
            old.supervisor.send(pb.ToSupervisor(stop=pb.Stop(was_replaced=True)))
            self._forget(old.supervisor)
            self._seat(spare, old.rank)
            self._carry_out(self._state.end_replacing(old.rank))
        else:
            self._command(spare, pb.ToSupervisor(reset=pb.Reset(keeps_arrays=False)))
            self._spares.add(spare)
            if old:
                logging.warning("%s could not pass its arrays on: %s", self._name(old), error[:200])
                old.successor = None
                self._let_go(old)
        spare.is_fetching = False

    def _let_go(self, member: Member) -> None:
        member.leaving = None
        member.supervisor.send(pb.ToSupervisor(stop=pb.Stop()))

    def _carry_out(self, instructions: list[membership.Instruction], cause: str = "") -> None:
        for instruction in instructions:
            match instruction:
                case membership.Lose(lost):
                    self._lose(lost, cause)
                    self._note_endings(self._state.ranks_of(lost), cause)
                case membership.EndJob(ranks):
                    self._note_endings(ranks, cause or "the cluster re-formed as a slice came back")
                    self._sequencer.spill(ranks)
                    for rank in ranks:
                        self._command(
                            self._members[rank], pb.ToSupervisor(prepare_next=pb.PrepareNext())
                        )
                case membership.Reset(rank, keeps_arrays):
                    self._command(
                        self._members[rank],
                        pb.ToSupervisor(reset=pb.Reset(keeps_arrays=keeps_arrays)),
                    )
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

    def _note_endings(self, ranks: Sequence[int], cause: str) -> None:
        for rank in ranks:
            self.endings.setdefault(rank, cause)

    def _lose(self, lost: int, cause: str) -> None:
        error = StatusError(Code.UNAVAILABLE, f"{cause}.")
        if self._settings.is_elastic:
            logging.warning("Slice %d is down.", lost)
            error = StatusError(
                Code.DATA_LOSS, f"Slice {lost} went down, with its arrays. {cause}."
            )
        survivors = self._state.ranks_of(*self._state.up) if self._state.is_open else ()
        with self._sequencer.settling(survivors) if survivors else contextlib.nullcontext():
            self._sequencer.lose(self._state.ranks_of(lost), error, self._settings.is_elastic)

    def _log(self, message: str, *values: object) -> None:
        """Workers and slices are news only to someone who has started a cluster."""
        logging.log(logging.INFO if self._settings.is_elastic else logging.DEBUG, message, *values)

    def _command(self, member: Member, message: pb.ToSupervisor) -> None:
        member.commands, member.ticket = member.commands + 1, message.form.ticket
        member.supervisor.send(message)

    def _form(self, ranks: tuple[int, ...]) -> None:
        everyone = range(self._settings.workers)
        if not self._is_settled or not self._layout:
            platforms = [self._platforms[rank] for rank in everyone]
            self._layout = Layout(platforms, list(map(self._state.slice_of, everyone)))
        self._job, self.endings = self._job + 1, {}
        members = [self._members[rank] for rank in ranks]
        form = pb.Form(
            secret=secrets.token_hex(16),
            coordinator_port=self._coordinator.restart(len(ranks)) if len(everyone) > 1 else 0,
            peers=[pb.Form.Peer(rank=m.rank, address=m.address, port=m.port) for m in members],
            device_counts=[len(self._platforms[rank].devices) for rank in everyone],
            storage_roots=self._settings.roots.locations,
            private_paths=self._settings.roots.private,
        )
        for member in members:
            form.ticket, member.has_devices = secrets.token_hex(16), True
            form.local_devices[:] = self._local_devices[member.rank]
            self._command(member, pb.ToSupervisor(form=form))

    def _name(self, member: Member) -> str:
        of = f" of allotment {self._settings.allotment}" if self._settings.allotment else ""
        return f"Worker {member.rank}{of} ({member.host}, pid {member.pid})"
