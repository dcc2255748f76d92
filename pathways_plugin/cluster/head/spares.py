"""The workers that are waiting for a rank, and which of them gets a free one."""

from pathways_plugin.cluster.head.members import Member


class Spares:
    def __init__(self) -> None:
        self.waiting: list[Member] = []  # Not those that have been chosen as successors.
        self._reserved: dict[int, int] = {}  # For how many more ticks, by rank.

    def add(self, spare: Member) -> None:
        self.waiting.append(spare)

    def discard(self, member: Member) -> None:
        self.waiting = [spare for spare in self.waiting if spare is not member]

    def take(self, rank: int) -> Member | None:
        """One that asked for that rank goes first."""
        for wanted in [rank] if rank in self._reserved else [rank, None]:
            for spare in self.waiting:
                if spare.wanted_rank == wanted:
                    self.waiting.remove(spare)
                    self._reserved.pop(rank, None)
                    return spare
        return None

    def reserve(self, rank: int, ticks: int) -> None:
        """Until then only a worker that asks for that rank gets it, as the one that had it will."""
        self._reserved[rank] = ticks

    def on_tick(self) -> None:
        self._reserved = {rank: ticks - 1 for rank, ticks in self._reserved.items() if ticks}
