"""The head's handles on what workers hold."""

from collections.abc import Sequence
from typing import Any

from pathways_plugin.cluster.head.layout import Ranks
from pathways_plugin.cluster.head.sequencer import Answers, Order, Sequencer


class Remote:
    """The workers let go of it when the head does."""

    __slots__ = ("id", "ranks", "sequencer", "session", "stamp")

    def __init__(self, sequencer: Sequencer, session: int, ranks: Ranks, stamp: int) -> None:
        self.sequencer, self.session, self.ranks, self.stamp = sequencer, session, ranks, stamp
        self.id = next(sequencer.ids)

    def __del__(self) -> None:
        self.sequencer.send(Order([(self.ranks, ("free", self.session, self.id))]))

    def block_until_ready(self) -> None:
        when_ready([self]).result()

    def ask(self, ranks: Ranks, name: str, *arguments: Any) -> Answers:
        return self.sequencer.ask(
            ranks,
            self.stamp,
            lambda call: [(ranks, (name, call, self.session, self.id, *arguments))],
        )


def when_ready(values: Sequence[Remote]) -> Answers:
    sequencer, session = values[0].sequencer, values[0].session
    stamp, groups = sequencer.clock, dict[Ranks, list[int]]()
    for value in values:
        sequencer.check(value.ranks, value.stamp)
        groups.setdefault(value.ranks, []).append(value.id)
    if len(groups) > 1:
        by_rank: dict[Ranks, list[int]] = {}
        for ranks, ids in groups.items():
            for rank in ranks:
                by_rank.setdefault((rank,), []).extend(ids)
        groups = by_rank
    needs = tuple(rank for ranks in groups for rank in ranks)
    return sequencer.ask(
        needs,
        stamp,
        lambda call: [(ranks, ("wait", call, session, ids)) for ranks, ids in groups.items()],
    )
