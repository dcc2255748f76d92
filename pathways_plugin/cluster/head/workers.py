"""The workers as sessions see them, and the head's handles on what they hold."""

import collections
import weakref
from collections.abc import Mapping, Sequence
from typing import TypeVar

from pathways_plugin.callbacks.stubs import ClientFunctions
from pathways_plugin.cluster import messages
from pathways_plugin.cluster.head.layout import Layout, Ranks
from pathways_plugin.cluster.head.python_state import PythonState
from pathways_plugin.cluster.head.sequencer import Answers, Sequencer, Work
from pathways_plugin.common import threads
from pathways_plugin.runtime.interface import Source

T = TypeVar("T")

_RECENT_PROGRAMS = 1024
_THREADS = 1024  # They start as they are needed. Each host callback under way takes one.


class Workers:
    """What all of an allotment's sessions share."""

    def __init__(self, sequencer: Sequencer, layout: Layout, default_options: bytes) -> None:
        self.sequencer, self.layout, self.default_options = sequencer, layout, default_options
        self.all_ranks = tuple(sorted(set(layout.rank_of)))
        # Answers arrive on a worker's connection, so anything that may wait moves to this pool.
        self.pool = threads.Pool("answer", _THREADS, threads.exit_process)
        self.programs = weakref.WeakValueDictionary[int, ClientFunctions]()  # For their callbacks.
        self.python_states: dict[int, PythonState] = {}  # By session.
        # The latest small programs, for answering a compile while every worker is down.
        self.recent = collections.deque[tuple[Source, messages.ProgramFacts]](
            maxlen=_RECENT_PROGRAMS
        )
        self.distant: set[int] = set()  # The ranks that have failed to read this process's memory.
        self.compilations: dict[int, Mapping[str, int]] = {}  # Each worker's latest counts.

    def ask(self, ranks: Ranks, message: messages.Call[T], is_use: bool = True) -> Answers[T]:
        return self.sequencer.ask([(ranks, message)], self.sequencer.epoch, is_use)

    def is_up(self, rank: int) -> bool:
        return not self.sequencer.loss((rank,), self.sequencer.epoch)

    def ranks_that_are_up(self) -> Ranks:
        """If no worker is up, it gives them all, so that using them raises the loss."""
        return tuple(filter(self.is_up, self.all_ranks)) or self.all_ranks


class Remote:
    """An array, program or function on some workers. They free it when this is dropped."""

    __slots__ = ("epoch", "id", "ranks", "sequencer", "session")

    def __init__(self, sequencer: Sequencer, session: int, ranks: Ranks, epoch: int) -> None:
        self.sequencer, self.session, self.ranks, self.epoch = sequencer, session, ranks, epoch
        self.id = next(sequencer.ids)

    def __del__(self) -> None:
        free = messages.Free(self.session, self.id)
        self.sequencer.submit(Work([(self.ranks, free)], is_use=False))

    def block_until_ready(self) -> None:
        when_ready([self]).result()

    def ask(self, ranks: Ranks, message: messages.Call[T]) -> Answers[T]:
        """Fails if one of those workers has been lost since this was made."""
        return self.sequencer.ask([(ranks, message)], self.epoch)


def when_ready(arrays: Sequence[Remote]) -> Answers[None]:
    sequencer, session = arrays[0].sequencer, arrays[0].session
    epoch, groups = sequencer.epoch, dict[Ranks, list[int]]()
    for array in arrays:
        sequencer.check(array.ranks, array.epoch)
        groups.setdefault(array.ranks, []).append(array.id)
    if len(groups) > 1:  # The groups may overlap, and each worker has to answer only once.
        by_rank: dict[Ranks, list[int]] = {}
        for ranks, ids in groups.items():
            for rank in ranks:
                by_rank.setdefault((rank,), []).extend(ids)
        groups = by_rank
    sends = [
        (ranks, messages.Wait(session, ids, ranks if len(ranks) > messages.FAN_IN else ()))
        for ranks, ids in groups.items()
    ]
    return sequencer.ask(sends, epoch)
