"""One session's work on a cluster. Only reads, tasks and large uploads get an answer."""

import concurrent.futures
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from pathways_plugin.cluster import moves, programs, values
from pathways_plugin.cluster.layout import Ranks
from pathways_plugin.cluster.pacing import Pacer
from pathways_plugin.cluster.programs import RemoteFunction
from pathways_plugin.cluster.sequencer import Answers, Order, Sends
from pathways_plugin.cluster.values import Remote
from pathways_plugin.runtime.driver import hand_over
from pathways_plugin.runtime.functions import FunctionSource
from pathways_plugin.runtime.interface import OnEnd
from pathways_plugin.runtime.tasks import Task
from pathways_plugin.specs import ArraySpec, HostArray

if TYPE_CHECKING:
    from pathways_plugin.cluster.cluster import Cluster

_LARGE_UPLOAD_BYTES = 2**20


class ClusterDriver:
    upload_cost = 1  # Or a slow worker would let uploads pile up in the head.

    def __init__(self, cluster: "Cluster") -> None:
        self._cluster, self._sequencer, self._layout = cluster, cluster.sequencer, cluster.layout
        self._session, self._pacer = next(cluster.sequencer.ids), Pacer()

    def before_launch(self) -> None:
        programs.launch_as(self._session, self._pacer)

    def put(self, spec: ArraySpec, parts: Sequence[HostArray]) -> Remote:
        result = self._make(
            spec,
            [],
            lambda id: [
                ((rank,), ("put", self._session, id, own, [parts[i] for i in places]))
                for rank, own, places in self._layout.parts(spec)
            ],
        )
        if spec.shard_bytes * len(parts) > _LARGE_UPLOAD_BYTES:
            concurrent.futures.wait([values.when_ready([result])])
        return result

    def regroup(self, spec: ArraySpec, picks: Sequence[tuple[Remote, ArraySpec, int]]) -> Remote:
        found = [(value, *self._layout.locate(of, place)) for value, of, place in picks]
        return self._make(
            spec,
            [(value, (rank,)) for value, rank, _ in found],
            lambda id: [
                (
                    (rank,),
                    (
                        "regroup",
                        self._session,
                        id,
                        own,
                        [(found[i][0].id, found[i][2]) for i in places],
                    ),
                )
                for rank, own, places in self._layout.parts(spec)
            ],
        )

    def copy(self, value: Remote, source: ArraySpec, spec: ArraySpec, may_share: bool) -> Remote:
        if self._layout.shares(source.devices) != self._layout.shares(spec.devices):
            return self._move(value, source, spec, by_tile=False)
        return self._make(
            spec,
            [(value, value.ranks)],
            lambda id: [
                ((rank,), ("copy", self._session, id, value.id, own, may_share))
                for rank, own, _ in self._layout.parts(spec)
            ],
        )

    def reshard(self, value: Remote, source: ArraySpec, spec: ArraySpec) -> Remote:
        if len(ranks := self._layout.ranks(source.devices + spec.devices)) > 1:
            return self._move(value, source, spec, by_tile=True)
        return self._make(
            spec,
            [(value, ranks)],
            lambda id: [(ranks, ("reshard", self._session, id, value.id, source, spec))],
        )

    def when_ready(self, held: Sequence[Any], end: OnEnd) -> bool:
        remote = [value for value in held if isinstance(value, Remote)]
        return bool(remote) and self._then(values.when_ready(remote), lambda answers: None, end)

    def fetch(
        self, value: Remote, spec: ArraySpec, receive: Callable[[HostArray], None], end: OnEnd
    ) -> bool:
        rank = self._layout.rank_of[spec.devices[0]]
        return self._then(value.ask((rank,), "fetch"), lambda answers: receive(answers[rank]), end)

    def perform(
        self,
        task: Task,
        arguments: list[Remote],
        outputs: Sequence[ArraySpec],
        receive: Callable[[Sequence[Remote]], None],
        end: OnEnd,
    ) -> bool:
        sequencer, stamp = self._sequencer, self._sequencer.clock
        self._check([(value, value.ranks) for value in arguments])
        results = [
            Remote(sequencer, self._session, self._layout.ranks(o.devices), stamp) for o in outputs
        ]
        function = [task] if isinstance(task, RemoteFunction) else []
        involved = {rank for held in (*arguments, *results, *function) for rank in held.ranks}
        ranks = tuple(sorted(involved)) or self._cluster.ranks_that_are_up()
        if function and not sequencer.loss(ranks, stamp):
            function[0].load(stamp)

        def sends(call: int) -> Sends:
            def ids(held: list[Remote], rank: int) -> list[int | None]:
                return [value.id if rank in value.ranks else None for value in held]

            start = "perform", call, self._session, function[0].id if function else task
            return [((r,), (*start, ids(arguments, r), ids(results, r), outputs)) for r in ranks]

        return self._then(sequencer.ask(ranks, stamp, sends), lambda answers: receive(results), end)

    def load_function(self, source: FunctionSource) -> Task:
        return RemoteFunction(self._cluster, self._session, source)

    def close(self) -> None:
        self._sequencer.send(Order([(self._cluster.all_ranks, ("close", self._session))]))

    def _move(self, value: Remote, source: ArraySpec, spec: ArraySpec, by_tile: bool) -> Remote:
        plan = moves.plan(self._layout, source, spec, by_tile)
        return self._make(
            spec,
            [(value, tuple(rank for rank, move in plan.items() if move.sends))],
            lambda id: [
                ((rank,), ("move", self._session, id, value.id, move))
                for rank, move in plan.items()
            ],
        )

    def _make(
        self, spec: ArraySpec, inputs: list[tuple[Remote, Ranks]], sends: Callable[[int], Sends]
    ) -> Remote:
        """Each input comes with the workers whose shards of it are needed."""
        stamp, ranks = self._sequencer.clock, self._layout.ranks(spec.devices)
        result = Remote(self._sequencer, self._session, ranks, stamp)
        self._check([*inputs, (result, ranks)])
        needs = tuple({*ranks, *(rank for _, needed in inputs for rank in needed)})
        self._sequencer.send(Order(sends(result.id), needs, stamp, self._session, [result.id]))
        return result

    def _check(self, inputs: list[tuple[Remote, Ranks]]) -> None:
        for value, ranks in inputs:
            if error := self._sequencer.loss(ranks, value.stamp):
                raise error

    def _then(self, answers: Answers, use: Callable[[dict[int, Any]], None], end: OnEnd) -> bool:
        """On another thread, as both may wait, and an answer comes on a worker's connection."""
        pool = self._cluster.helpers
        answers.add_done_callback(lambda done: hand_over(pool, lambda: use(done.result()), end))
        return True
