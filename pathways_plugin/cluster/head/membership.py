"""Which of an allotment's slices are up, in which job: events in, instructions out, and no I/O.

After a loss, the job goes on with the slices that are left. But XLA cannot add a member to a job,
so a return makes a new one. The workers of the slices that are up finish their work and spill their
arrays. Each starts a fresh device process, and those form the next job.

Invariants:
  * Work is sent only while the allotment is open, and then the job has every slice that is up.
  * A slice is up only while it has all its workers. One that goes down keeps nothing.
  * No job begins while the allotment is suspended, or a worker is passing its arrays to a spare.
"""

import dataclasses
import enum
from collections.abc import Sequence

from pathways_plugin.common.errors import SetupError


class WorkerState(enum.Enum):
    ABSENT = enum.auto()
    STARTING = enum.auto()  # Its last device process may still be spilling, or dying.
    STANDBY = enum.auto()  # It has no device process.
    FORMING = enum.auto()  # A new one is joining a job.
    SERVING = enum.auto()


@dataclasses.dataclass(frozen=True)
class Lose:
    """Fail everything that needs this slice."""

    slice: int


@dataclasses.dataclass(frozen=True)
class EndJob:
    """Hold new work back. These workers finish what they have, spill, and then stand by."""

    ranks: tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Reset:
    """This worker kills its device process, and stands by again."""

    rank: int
    keeps_arrays: bool


@dataclasses.dataclass(frozen=True)
class Form:
    """These workers start device processes, which make a new job."""

    ranks: tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Open:
    """The job has formed, so work can be sent again."""

    ranks: tuple[int, ...]


Instruction = Lose | EndJob | Reset | Form | Open


def check_slices(workers: int, slices: int) -> None:
    if workers % slices:
        raise SetupError(f"{workers} workers do not make {slices} equal slices. Change --slices.")


class Membership:
    """It begins suspended, with every slice up and empty."""

    def __init__(self, slices: Sequence[int]) -> None:
        """`slices` has each rank's."""
        self.states, self.slice_of = [WorkerState.ABSENT] * len(slices), slices.__getitem__
        self.up = set(slices)
        self.is_open, self.is_suspended = False, True
        self._ranks = {s: [r for r, own in enumerate(slices) if own == s] for s in self.up}
        self._forming: tuple[int, ...] = ()
        self._being_replaced: set[int] = set()

    def ranks_of(self, *slices: int) -> tuple[int, ...]:
        return tuple(rank for s in sorted(slices) for rank in self._ranks[s])

    def has_a_whole_slice(self) -> bool:
        absent = {
            self.slice_of(rank) for rank, s in enumerate(self.states) if s is WorkerState.ABSENT
        }
        return len(absent) < len(self._ranks)

    def has_processes(self) -> bool:
        return not {*self.states} <= {WorkerState.ABSENT, WorkerState.STANDBY}

    def join(self, rank: int) -> list[Instruction]:
        self.states[rank] = WorkerState.STARTING
        return [Reset(rank, keeps_arrays=False)]

    def stand_by(self, rank: int) -> list[Instruction]:
        if self.states[rank] is WorkerState.STARTING:
            self.states[rank] = WorkerState.STANDBY
        return self._advance()

    def formed(self, rank: int) -> list[Instruction]:
        if self.states[rank] is not WorkerState.FORMING:
            return []
        self.states[rank] = WorkerState.SERVING
        if any(self.states[other] is not WorkerState.SERVING for other in self._forming):
            return []
        ranks, self._forming = self._forming, ()
        self.up |= {self.slice_of(rank) for rank in ranks}
        self.is_open = True
        return [Open(ranks), *self._advance()]

    def end_job(self) -> list[Instruction]:
        """A worker is stuck in a collective, or its connections to others are broken."""
        return self._spill()

    def suspend(self) -> list[Instruction]:
        """Gives the devices up, for another allotment to use."""
        self.is_suspended = True
        return self._advance()

    def resume(self) -> list[Instruction]:
        self.is_suspended = False
        return self._advance()

    def begin_replacing(self, rank: int) -> list[Instruction]:
        self._being_replaced.add(rank)
        return self._advance()

    def end_replacing(self, rank: int) -> list[Instruction]:
        """A spare has the rank now, with all that its last worker had spilled."""
        self._being_replaced.remove(rank)
        self.states[rank] = WorkerState.STARTING
        return [Reset(rank, keeps_arrays=self.slice_of(rank) in self.up)]

    def stop(self) -> list[Instruction]:
        """For an allotment that is over. Nothing needs to finish or be kept."""
        self._forming, self.is_open, self.is_suspended = (), False, True
        ranks = [rank for rank, state in enumerate(self.states) if state is not WorkerState.ABSENT]
        for rank in ranks:
            self.states[rank] = WorkerState.STARTING
        return [Reset(rank, keeps_arrays=False) for rank in ranks]

    def leave(self, rank: int) -> list[Instruction]:
        self.states[rank] = WorkerState.ABSENT
        self._being_replaced.discard(rank)
        instructions: list[Instruction] = []
        restarting = set(self._forming if rank in self._forming else ())
        if (lost := self.slice_of(rank)) in self.up:
            self.up.remove(lost)
            instructions += [Lose(lost), *([] if self.up else self._spill())]
            restarting |= {*self.ranks_of(lost), *self._forming}
        if restarting:
            self._forming = ()
        for other in sorted(r for r in restarting if self.states[r] is not WorkerState.ABSENT):
            self.states[other] = WorkerState.STARTING
            instructions.append(Reset(other, keeps_arrays=self.slice_of(other) in self.up))
        return instructions + self._advance()

    def _spill(self) -> list[Instruction]:
        if not self.is_open:
            return []
        self.is_open, ranks = False, self.ranks_of(*self.up)
        for rank in ranks:
            self.states[rank] = WorkerState.STARTING
        return [EndJob(ranks)]

    def _advance(self) -> list[Instruction]:
        """Takes the next step towards a job with every slice that is ready."""
        if self.is_suspended or self._being_replaced:
            return self._spill()
        ready = {
            s
            for s, ranks in self._ranks.items()
            if all(self.states[rank] is WorkerState.STANDBY for rank in ranks)
        }
        if self._forming or not ready:
            return []
        if self.is_open:
            return self._spill()
        if not ready >= self.up:
            return []
        self._forming = self.ranks_of(*ready)
        for rank in self._forming:
            self.states[rank] = WorkerState.FORMING
        return [Form(self._forming)]
