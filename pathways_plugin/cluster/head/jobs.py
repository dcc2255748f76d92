"""One allotment's device processes, job after job: carries out what membership.py decides.

A rank here is the allotment's own. It counts only the workers that have some of its devices.
"""

import contextlib
import dataclasses
import itertools
import secrets
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from absl import logging

from pathways_plugin.allotments.claim import Setup
from pathways_plugin.cluster import membership_pb2 as pb
from pathways_plugin.cluster import messages
from pathways_plugin.cluster.head import membership
from pathways_plugin.cluster.head.coordinator import Coordinator
from pathways_plugin.cluster.head.hosts import MAX_REASON_CHARACTERS, Host, Hosts
from pathways_plugin.cluster.head.membership import Membership, WorkerState
from pathways_plugin.cluster.head.sequencer import Outbox, Sequencer
from pathways_plugin.common.errors import Code, StatusError

Endings = dict[int, str]  # Of one job: why each rank's device process has ended, once it has.
LocalDevices = Mapping[int, Sequence[int]]  # Which of each worker's, by its rank in the cluster.

_TICKS_TO_SAY_WHY = 3
_TICKS_TO_RETRY = 4  # After a device process that did not even open its devices.


@dataclasses.dataclass(frozen=True)
class Plan:
    """What an allotment's device processes are started with."""

    number: int
    devices: LocalDevices
    is_shared: bool = False
    setup: Setup = dataclasses.field(default_factory=Setup)


@dataclasses.dataclass
class _Member:
    host: Host
    command: int = 0  # The number of the latest.
    port: int = 0  # Where its next device process takes other workers' connections.
    process_key: str = ""  # What its device process has to show, while that is joining a job.
    outbox: Outbox | None = None
    pid: int = 0  # Its device process's.
    cut_off_at: int | None = None  # The tick at which its device process's call closed.
    successor: Host | None = None  # The worker that is fetching its spill file.


class Jobs:
    def __init__(self, hosts: Hosts, plan: Plan, sequencer: Sequencer) -> None:
        """It starts no process until `resume`."""
        self._hosts, self._plan, self._sequencer, self._lock = hosts, plan, sequencer, hosts.lock
        self._rank_of = {host: rank for rank, host in enumerate(sorted(plan.devices))}
        used = sorted({hosts.slices[host] for host in plan.devices})
        self.slices = [used.index(hosts.slices[host]) for host in self._rank_of]
        self._state, self._members = Membership(self.slices), dict[int, _Member]()
        self._retry_at: dict[int, int] = {}  # A tick, by rank.
        self._job = self._ticks = 0
        self._commands = itertools.count(1)
        self._has_opened = self._is_over = False
        self._coordinator = Coordinator(hosts.settings.host)
        self.endings: Endings = {}  # The current job's.
        # These are called with the lock held. After a failure, the sessions have to end.
        self.on_failure: Callable[[str], None] = lambda reason: None
        self.on_change: Callable[[], None] = lambda: None
        self.on_open: Callable[[], None] = lambda: None
        with self._lock:
            hosts.allotments[plan.number] = self
            self.follow_hosts()
            for host, rank in self._rank_of.items():
                if rank not in self._members:
                    self._carry_out(self._state.leave(rank), f"Worker {host} is absent")

    @property
    def is_open(self) -> bool:
        return self._state.is_open

    @property
    def is_down(self) -> bool:
        """No slice is up, and none can be until a lost worker is replaced."""
        with self._lock:
            return not self._state.up and not self._state.has_a_whole_slice()

    def has_processes(self) -> bool:
        with self._lock:
            return self._state.has_processes()

    def pids(self) -> list[int]:
        with self._lock:
            return [member.pid for _, member in sorted(self._members.items()) if self.is_open]

    def suspend(self) -> None:
        with self._lock:
            self._carry_out(self._state.suspend(), "the session gave way to another")

    def resume(self, devices: LocalDevices) -> None:
        """On as many devices of the same workers as before."""
        with self._lock:
            self._plan = dataclasses.replace(self._plan, devices=devices)
            self._carry_out(self._state.resume())

    def stop(self) -> None:
        """Has every device process killed. `has_processes` says when they are gone."""
        with self._lock:
            if not self._is_over:
                self._is_over = True
                self._carry_out(self._state.stop())

    def close(self) -> None:
        with self._lock:
            for rank in list(self._members):
                self._forget(rank)
            del self._hosts.allotments[self._plan.number]
            self._coordinator.close()

    def attach(self, process_key: str, outbox: Outbox, pid: int) -> tuple[int, int]:
        """A device process has joined its job. Gives its rank and the job's number."""
        with self._lock:
            for rank, member in self._members.items():
                if member.process_key and member.process_key == process_key:
                    member.process_key, member.outbox, job = "", outbox, self._job
                    member.pid = pid
                    self._carry_out(self._state.formed(rank))
                    return rank, job
        raise StatusError(Code.FAILED_PRECONDITION, "That job is over.")

    def detach(self, rank: int, job: int, outbox: Outbox) -> None:
        with self._lock:
            member = self._members.get(rank)
            if (
                member
                and member.outbox is outbox
                and self._state.states[rank] is WorkerState.SERVING
            ):
                member.cut_off_at = self._ticks  # Its supervisor is about to say why.
                return
        self._sequencer.process_ended(rank, job, f"Worker {rank} of slice {self.slices[rank]}")

    def end_job(self, job: int, lost: messages.Lost | None, cause: str = "") -> None:
        """Forms a new job with the same workers, unless that one is over already."""
        with self._lock:
            if job == self._job:
                self._carry_out(self._state.end_job(), cause)
                if lost:
                    self._sequencer.send_urgent(lost)

    # The next five are what `Hosts` calls, with the lock held.

    def receive(self, host: Host, report: pb.Report) -> None:
        if not (member := self._members.get(rank := self._rank_of[host.rank])):
            return
        is_current = host is member.host and report.number == member.command
        match report.WhichOneof("kind"):
            case "standby" if is_current:
                member.port = report.standby
                self._carry_out(self._state.stand_by(rank))
            case "crashed" if is_current:
                self._on_crash(rank, report.crashed[:MAX_REASON_CHARACTERS])
            case "fetched" if host is member.successor and not self._is_over:
                self._finish_moving(rank, host, report.fetched[:MAX_REASON_CHARACTERS])
        self._follow(host.rank, rank)

    def follow_hosts(self) -> None:
        for host, rank in self._rank_of.items():
            self._follow(host, rank)

    def on_tick(self) -> None:
        self._ticks += 1
        for rank, member in list(self._members.items()):
            since = member.cut_off_at
            if since is not None and self._ticks - since >= _TICKS_TO_SAY_WHY:
                self._on_crash(rank, "Its device process's connection closed")
        self.follow_hosts()

    def is_on(self, host: Host) -> bool:
        member = self._members.get(self._rank_of.get(host.rank, -1))
        return member is not None and member.host is host

    def is_regrouping_on(self, host: Host) -> bool:
        if host.rank not in self._rank_of or self._state.is_suspended or not self._has_opened:
            return False
        return not (self.is_open and self.slices[self._rank_of[host.rank]] in self._state.up)

    def _follow(self, host_rank: int, rank: int) -> None:
        """Takes the next step towards being on the worker that has that rank in the cluster."""
        if (member := self._members.get(rank)) and member.host.loss:
            self._lose(rank, member.host.loss)
        member, host = self._members.get(rank), self._hosts.by_rank.get(host_rank)
        if not host or self._is_over or self._ticks < self._retry_at.get(rank, 0):
            return
        if not member:
            self._members[rank] = _Member(host)
            self._carry_out(self._state.join(rank))
        elif host not in (member.host, member.successor):
            cause = f"worker {host_rank} was told to stop, and a spare replaced it"
            self._carry_out(self._state.begin_replacing(rank), cause)
            if self._state.states[rank] is WorkerState.STANDBY:
                member.successor, old = host, member.host
                self._send(host, fetch=pb.Fetch(address=old.said.address, offer=old.leaving))

    def _finish_moving(self, rank: int, successor: Host, error: str) -> None:
        if error:
            self._lose(rank, f"it could not pass its arrays on: {error}")
        else:
            self._members[rank].successor = None
            self._forget(rank)
            self._members[rank] = _Member(successor)
            self._carry_out(self._state.end_replacing(rank))

    def _on_crash(self, rank: int, reason: str) -> None:
        if not self._has_opened:
            self._fail(reason)
        elif self._state.states[rank] is not WorkerState.SERVING:
            self._retry_at[rank] = self._ticks + _TICKS_TO_RETRY
        host = self._members[rank].host
        self._hosts.losses[host.rank] += self._hosts.settings.is_cluster and self._has_opened
        logging.warning("Allotment %d has crashed on %s: %s.", self._plan.number, host, reason)
        if self._hosts.settings.is_cluster or self._is_over:
            self._lose(rank, reason)
        else:
            self._fail(reason)

    def _fail(self, reason: str) -> None:
        if not self._is_over:
            self.on_failure(reason)
            self._sequencer.lose(tuple(self._members), StatusError(Code.UNAVAILABLE, f"{reason}."))
            self.stop()

    def _lose(self, rank: int, reason: str) -> None:
        host = self._members[rank].host
        self._forget(rank)
        self._carry_out(self._state.leave(rank), f"{host} is lost: {reason}")

    def _forget(self, rank: int) -> None:
        member = self._members.pop(rank)
        for host in filter(None, (member.host, member.successor)):
            self._send(host, reset=pb.Reset(is_last=True))
        if member.outbox:
            member.outbox.hang_up()

    def _carry_out(self, instructions: list[membership.Instruction], cause: str = "") -> None:
        for instruction in instructions:
            match instruction:
                case membership.Lose(lost) if not self._is_over:
                    self._lose_slice(lost, cause)
                case membership.EndJob(ranks):
                    self._note_endings(ranks, cause or "the cluster re-formed as a slice came back")
                    self._sequencer.spill(ranks)
                case membership.Reset(rank, keeps_arrays):
                    self._command(rank, "", reset=pb.Reset(keeps_arrays=keeps_arrays))
                case membership.Form(ranks):
                    self._form(ranks)
                case membership.Open(ranks):
                    outboxes = {r: outbox for r in ranks if (outbox := self._members[r].outbox)}
                    self._sequencer.open(self._job, outboxes)
                    self._has_opened = True
                    self.on_open()
        self.on_change()

    def _note_endings(self, ranks: Sequence[int], cause: str) -> None:
        for rank in ranks:
            self.endings.setdefault(rank, cause)

    def _lose_slice(self, lost: int, cause: str) -> None:
        logging.warning("Slice %d is down, in allotment %d.", lost, self._plan.number)
        error = StatusError(Code.DATA_LOSS, f"Slice {lost} went down, with its arrays. {cause}.")
        survivors = self._state.ranks_of(*self._state.up) if self._state.is_open else ()
        with self._sequencer.settling(survivors) if survivors else contextlib.nullcontext():
            self._sequencer.lose(self._state.ranks_of(lost), error)
        self._note_endings(self._state.ranks_of(lost), cause)

    def _form(self, ranks: tuple[int, ...]) -> None:
        plan, roots = self._plan, self._hosts.settings.roots
        self._job, self.endings = self._job + 1, {}
        devices = [plan.devices[host] for host in self._rank_of]
        members = {rank: self._members[rank] for rank in ranks}
        try:
            port = self._coordinator.restart(len(ranks)) if len(devices) > 1 else 0
        except (OSError, RuntimeError) as error:  # Raising would drop a worker for everyone.
            self._on_crash(ranks[0], f"The head could not start a coordinator: {error}")
            return
        form = pb.Form(
            secret=secrets.token_hex(16),
            coordinator_port=port,
            peers=[
                pb.Form.Peer(rank=rank, address=member.host.said.address, port=member.port)
                for rank, member in members.items()
            ],
            device_counts=list(map(len, devices)),
            storage_roots=roots.locations,
            private_paths=roots.private,
            is_shared=plan.is_shared,
            xla_flags=plan.setup.xla_flags,
            variables=plan.setup.variables,
            jax_settings=plan.setup.jax_settings,
        )
        for rank in ranks:
            form.rank, form.process_key = rank, secrets.token_hex(16)
            form.local_devices[:] = devices[rank]
            self._command(rank, form.process_key, form=form)

    def _command(self, rank: int, process_key: str, **kind: Any) -> None:
        member = self._members[rank]
        member.process_key, member.cut_off_at = process_key, None
        member.command = self._send(member.host, **kind)

    def _send(self, host: Host, **kind: Any) -> int:
        command = pb.Command(allotment=self._plan.number, number=next(self._commands), **kind)
        host.call.send(pb.ToSupervisor(command=command))
        return command.number
