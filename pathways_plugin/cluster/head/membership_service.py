"""Admits workers, watches them, and carries out what `membership` decides.

A supervisor sends `hello` and gets `settings`; sends `describe` and gets `welcome`; and from then
on sends `beat`, `standby` and `bye`, and gets `beat`, `park`, `reset` and `form`. A `standby`
counts the commands that came before it, so that one which crossed a command is known to be stale.
"""

import base64
import dataclasses
import pickle
import secrets
import socket
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from absl import logging

from pathways_plugin.cluster import frames
from pathways_plugin.cluster.head import membership
from pathways_plugin.cluster.head.layout import Layout
from pathways_plugin.cluster.head.membership import Membership, State
from pathways_plugin.cluster.head.sequencer import Link, Sequencer
from pathways_plugin.common import versions
from pathways_plugin.common.errors import Code, StatusError, invalid
from pathways_plugin.common.specs import Platform
from pathways_plugin.common.storage import Roots
from pathways_plugin.compat import distributed


@dataclasses.dataclass(frozen=True)
class Settings:
    workers: int
    slices: int
    timeout: float
    host: str  # Where the coordinator listens.
    roots: Roots
    # For workers that do not say otherwise.
    platform: str | None = None
    cpu_devices: int | None = None
    preload: Sequence[str] = ()
    local_workers: int = 0


class Line(Protocol):
    """To one supervisor. Neither method waits."""

    def send(self, message: Mapping[str, Any]) -> None: ...

    def hang_up(self, reason: str) -> None: ...


@dataclasses.dataclass(eq=False)
class _Member:
    line: Line
    rank: int
    host: str
    pid: int
    address: str
    port: int = 0  # Where its next device process takes other workers' connections.
    commands: int = 0
    silent_beats: int = 0
    ticket: str = ""
    link: Link | None = None


class Roster:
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
        self._by_line: dict[Line, _Member] = {}
        self._platforms: dict[int, Platform] = {}
        self._default_options = b""
        self._layout: Layout | None = None
        self._is_settled = False  # Once clients have seen the devices, they cannot change.
        self._losses = [0] * settings.workers
        self._job = 0
        self._coordinator: Any = None
        self.on_silence: Callable[[int], None] = lambda pid: None
        threading.Thread(target=self._watch, name="roster", daemon=True).start()

    def hear(self, line: Line, message: Mapping[str, Any]) -> None:
        with self._lock:
            match message, self._by_line.get(line):
                case {"say": "hello", "versions": theirs}, None:
                    self._greet(line, theirs)
                case {"say": "describe"}, None:
                    self._admit(line, message)
                case {"say": "beat"}, member:
                    line.send({"do": "beat"})
                    if member:
                        member.silent_beats = 0
                case {
                    "say": "standby",
                    "commands": commands,
                    "port": int(port),
                }, _Member() as member:
                    if commands == member.commands:
                        member.port = port
                        self._carry_out(self._state.stand_by(member.rank))
                case {"say": "bye", "why": str(reason)}, _:
                    self.leave(line, reason[:200])
                case _:
                    raise invalid("A worker's message is out of turn.")

    def leave(self, line: Line, reason: str) -> None:
        with self._lock:
            if not (member := self._by_line.pop(line, None)):
                return
            del self._members[member.rank]
            if not self._is_settled:
                del self._platforms[member.rank]
            self._losses[member.rank] += 1
            logging.warning("%s is lost: %s.", name := self._name(member), reason)
            line.hang_up(f"The head has given this worker up: {reason}.")
            if member.link:
                member.link.hang_up()
            self._carry_out(self._state.leave(member.rank), f"{name} is lost: {reason}")

    def attach(self, ticket: str, link: Link) -> tuple[int, int]:
        """A device process has joined its job. Gives its rank and the job's number."""
        with self._lock:
            for member in self._members.values():
                if member.ticket and member.ticket == ticket:
                    member.ticket, member.link, job = "", link, self._job
                    self._carry_out(self._state.formed(member.rank))
                    return member.rank, job
        raise StatusError(Code.FAILED_PRECONDITION, "That job is over.")

    def detach(self, rank: int, job: int, link: Link) -> None:
        with self._lock:
            member = self._members.get(rank)
            if member and member.link is link and self._state.states[rank] is State.SERVING:
                self.leave(member.line, "its connection closed")
        self._sequencer.link_closed(
            rank, job, f"Worker {rank} of slice {self._state.slice_of(rank)}"
        )

    def jam(self, job: int, news: frames.Message = ()) -> None:
        """`news` tells the job's workers whom not to wait for."""
        with self._lock:
            if job == self._job:
                self._carry_out(self._state.jam())
                if news:
                    self._sequencer.interrupt(news)

    def report(self) -> list[dict[str, Any]]:
        def row(rank: int) -> dict[str, Any]:
            member, slice_index = self._members.get(rank), self._state.slice_of(rank)
            state = "waiting" if member else "absent"
            if slice_index in self._state.up:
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

    def _greet(self, line: Line, theirs: Any) -> None:
        if theirs != (ours := versions.with_python()):
            raise _refusal(f"This worker has {theirs}, but the head has {ours}. Install the same.")
        names = "platform", "cpu_devices", "preload", "timeout", "local_workers"
        line.send({"do": "settings", **{name: getattr(self._settings, name) for name in names}})

    def _admit(self, line: Line, message: Mapping[str, Any]) -> None:
        platform, options = pickle.loads(base64.b64decode(message["devices"]))
        rank = self._choose_rank(message["rank"])
        self._check_devices(rank, platform)
        host = "".join(filter(str.isprintable, message["host"]))
        member = _Member(line, rank, host, message["pid"], message["address"])
        self._members[rank] = self._by_line[line] = member
        self._platforms[rank], self._default_options = platform, options
        missing = [rank for rank in range(self._settings.workers) if rank not in self._members]
        logging.info(
            "%s has joined.%s", self._name(member), f" Waiting for {missing}." * bool(missing)
        )
        line.send({"do": "welcome", "rank": rank})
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
        # It may be the replacement of one whose loss has not been noticed yet.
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
                    logging.warning("Slice %d is down.", lost)
                    error = StatusError(
                        Code.DATA_LOSS, f"Slice {lost} went down, with its arrays. {cause}."
                    )
                    self._sequencer.lose(self._state.ranks_of(lost), error)
                case membership.Park(ranks):
                    self._sequencer.park(ranks)
                    for rank in ranks:
                        self._command(rank, do="park")
                case membership.Reset(rank, keeps_arrays):
                    self._command(rank, do="reset", keeps_arrays=keeps_arrays)
                case membership.Form(ranks):
                    self._form(ranks)
                case membership.Open(ranks):
                    links = {r: link for r in ranks if (link := self._members[r].link)}
                    self._sequencer.open(self._job, links)
                    logging.info("Slices %s are up.", sorted(self._state.up))
                    if not self._is_settled and self._layout:
                        self._is_settled = True
                        self._on_first_job(self._layout, self._default_options)

    def _command(self, rank: int, **message: Any) -> None:
        member = self._members[rank]
        member.commands, member.ticket = member.commands + 1, message.get("ticket", "")
        member.line.send(message)

    def _form(self, ranks: tuple[int, ...]) -> None:
        everyone = range(self._settings.workers)
        if not self._is_settled or not self._layout:
            platforms = [self._platforms[rank] for rank in everyone]
            self._layout = Layout(platforms, list(map(self._state.slice_of, everyone)))
        self._job += 1
        job = {
            "coordinator_port": self._restart_coordinator(len(ranks)),
            "secret": secrets.token_hex(16),
            "peers": [
                (rank, self._members[rank].address, self._members[rank].port) for rank in ranks
            ],
            "workers": self._settings.workers,
            "roots": self._settings.roots.locations,
        }
        for rank in ranks:
            self._command(rank, do="form", ticket=secrets.token_hex(16), **job)

    def _restart_coordinator(self, size: int) -> int:
        host = self._settings.host
        with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
            probe.bind((host, 0))
            port: int = probe.getsockname()[1]
        address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        old, self._coordinator = self._coordinator, distributed.start_coordinator(address, size)
        if old:  # It waits for the calls of processes that may be frozen.
            threading.Thread(target=old.shutdown, daemon=True).start()
        return port

    def _watch(self) -> None:
        """Counts beats, so that a pause of the head's own is not held against the workers."""
        while True:
            time.sleep(frames.BEAT_SECONDS)
            with self._lock:
                for member in list(self._members.values()):
                    member.silent_beats += 1
                    if member.silent_beats * frames.BEAT_SECONDS >= self._settings.timeout:
                        self.leave(member.line, f"it was silent for {self._settings.timeout:g} s")
                        self.on_silence(member.pid)

    def _name(self, member: _Member) -> str:
        return f"Worker {member.rank} ({member.host}, pid {member.pid})"


def _refusal(message: str) -> StatusError:
    return StatusError(Code.FAILED_PRECONDITION, message)
