"""Large transfers, which wait on the workers and pass through the head piece by piece."""

import collections
import pickle
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from pathways_plugin.cluster.head.layout import Ranks
from pathways_plugin.cluster.head.sequencer import Answers, Order
from pathways_plugin.cluster.head.values import Remote
from pathways_plugin.common.errors import StatusError, as_status
from pathways_plugin.common.specs import ArraySpec
from pathways_plugin.runtime.driver import hand_over
from pathways_plugin.runtime.interface import OnEnd

if TYPE_CHECKING:
    from pathways_plugin.cluster.head.cluster import Cluster

_PIECE_BYTES = 2**20
_PIECES_AHEAD = 2  # jaxlib's client keeps 64 downloads going.


class StagedBytes(Remote):
    def __init__(self, cluster: "Cluster", session: int, ranks: Ranks, size: int) -> None:
        super().__init__(cluster.sequencer, session, ranks, cluster.sequencer.clock)
        self._size, self._helpers = size, cluster.helpers
        # A worker that was down for one piece may be up again for the last.
        self.failure: StatusError | None = None

    def __len__(self) -> int:
        return self._size

    def write(self, offset: int, data: memoryview, then: Callable[[], None]) -> None:
        def end(failure: BaseException | None) -> None:
            if failure:
                self.failure = as_status(failure)
            self._helpers.submit(then)

        try:
            written = self.ask(self.ranks, "write_staged", offset, pickle.PickleBuffer(data))
        except StatusError as error:
            end(error)
        else:
            written.add_done_callback(lambda done: end(done.exception()))

    def pieces(self) -> Iterator[memoryview]:
        (rank,), asked = self.ranks, collections.deque[Answers]()
        for start in range(0, self._size, _PIECE_BYTES):
            asked.append(self.ask(self.ranks, "read_staged", start, start + _PIECE_BYTES))
            if len(asked) > _PIECES_AHEAD:
                yield asked.popleft().result()[rank].data
        while asked:
            yield asked.popleft().result()[rank].data


class Staging:
    """One session's."""

    def __init__(self, cluster: "Cluster", session: int) -> None:
        self._cluster, self._session = cluster, session

    def suits(self, spec: ArraySpec) -> bool:
        return spec.shard_bytes > _PIECE_BYTES and not spec.dtype.hasobject

    def make_room(self, devices: tuple[int, ...], size: int) -> StagedBytes:
        ranks = self._cluster.layout.ranks(devices)
        staged = StagedBytes(self._cluster, self._session, ranks, size)
        message = "stage", self._session, staged.id, size
        staged.sequencer.send(Order([(ranks, message)], ranks, staged.stamp))
        return staged

    def take_shard(
        self, value: Remote, spec: ArraySpec, receive: Callable[[StagedBytes], None], end: OnEnd
    ) -> bool:
        ranks = self._cluster.layout.ranks(spec.devices[:1])
        staged = StagedBytes(self._cluster, self._session, ranks, spec.shard_bytes)

        def hand_on(taken: Answers) -> None:
            taken.result()
            receive(staged)

        value.ask(ranks, "stage_shard", staged.id).add_done_callback(
            lambda taken: hand_over(self._cluster.helpers, lambda: hand_on(taken), end)
        )
        return True
