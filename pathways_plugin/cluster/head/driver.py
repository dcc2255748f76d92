"""One session's work on a cluster. Only reads, tasks and large uploads get an answer."""

import concurrent.futures
import contextlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from pathways_plugin.cluster.head import moves, values
from pathways_plugin.cluster.head.layout import Ranks
from pathways_plugin.cluster.head.pacing import Pacer
from pathways_plugin.cluster.head.programs import RemoteFunction, RemoteProgram
from pathways_plugin.cluster.head.sequencer import Answers, Order, Sends
from pathways_plugin.cluster.head.values import Remote
from pathways_plugin.colocated.functions import FunctionSource
from pathways_plugin.common.errors import Code, StatusError, as_status, invalid
from pathways_plugin.common.specs import ArraySpec, HostArray
from pathways_plugin.runtime.driver import hand_over
from pathways_plugin.runtime.interface import OnEnd
from pathways_plugin.runtime.tasks import Task
from pathways_plugin.transfers.head import StagedBytes, Staging

if TYPE_CHECKING:
    from pathways_plugin.cluster.head.cluster import Cluster

_LARGE_UPLOAD_BYTES = 2**20


class ClusterDriver:
    upload_cost = 1  # Or a slow worker would let uploads pile up in the head.
    has_cheap_completions = False  # Each takes a message from every worker.

    def __init__(self, cluster: "Cluster") -> None:
        self._cluster, self._sequencer, self._layout = cluster, cluster.sequencer, cluster.layout
        self._session, self._pacer = next(cluster.sequencer.ids), Pacer()
        self.staging = Staging(cluster, self._session)
        self._objects: set[tuple[int, int]] = set()
        cluster.callees[self._session] = self

    def before_launch(self) -> None:
        pass

    def launch(
        self, program: RemoteProgram, arguments: list[Remote], with_completion: bool, nested: bool
    ) -> list[Remote]:
        sequencer, ranks, facts = self._sequencer, program.ranks, program.facts
        if nested and facts.has_collectives and len(ranks) > 1:
            raise StatusError(
                Code.FAILED_PRECONDITION,
                "A callback started a program on several workers, which would have to wait for the "
                "program that called it. Compute with numpy there, or pass the value in.",
            )
        devices, count = facts.signature.devices, len(facts.signature.outputs)
        is_mark = not nested and self._pacer.before_launch(program, devices, len(ranks))
        with contextlib.ExitStack() as until_it_ends:
            if facts.has_callbacks and not nested:
                until_it_ends.enter_context(sequencer.putting_off_parking())
            stamp = sequencer.clock
            sequencer.check(ranks, min([a.stamp for a in arguments], default=stamp))
            program.load(stamp)
            completes = with_completion or is_mark or facts.has_callbacks
            results = [
                Remote(sequencer, self._session, ranks, stamp) for _ in range(count + completes)
            ]
            ids = [result.id for result in results]
            key = ids[0] if ids else next(sequencer.ids)
            message = (
                "execute",
                self._session,
                program.id,
                [a.id for a in arguments],
                ids,
                key,
                nested,
            )
            sequencer.send(Order([(ranks, message)], ranks, stamp, (ranks, self._session, ids)))
            if is_mark or facts.has_callbacks:
                ended = values.when_ready(results[-1:])
                if is_mark:
                    self._pacer.mark(devices, ended)
                if facts.has_callbacks:
                    until_it_ends.callback(lambda: program)  # The workers call it by its id.
                    close = until_it_ends.pop_all().close
                    ended.add_done_callback(lambda _: close())
        return results if with_completion else results[:count]

    def put(self, spec: ArraySpec, parts: Sequence[HostArray | StagedBytes]) -> Remote:
        staged = [part for part in parts if isinstance(part, StagedBytes)]
        for part in staged:
            if part.failure:
                raise as_status(part.failure)
        sent = [part.id if isinstance(part, StagedBytes) else part for part in parts]
        result = self._make(
            spec,
            [(part, part.ranks) for part in staged],
            lambda id: [
                ((rank,), ("put", self._session, id, own, [sent[i] for i in places]))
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
        if function:
            if ranks != function[0].ranks:
                raise invalid("A colocated function's arrays have to be on its own workers.")
            sequencer.check(ranks, stamp)
            function[0].load(stamp)

        def sends(call: int) -> Sends:
            def ids(held: list[Remote], rank: int) -> list[int | None]:
                return [value.id if rank in value.ranks else None for value in held]

            start = "perform", call, self._session, function[0].id if function else task
            return [((r,), (*start, ids(arguments, r), ids(results, r), outputs)) for r in ranks]

        return self._then(sequencer.ask(ranks, stamp, sends), lambda answers: receive(results), end)

    def load_function(self, source: FunctionSource) -> Task:
        return RemoteFunction(self._cluster, self._session, source)

    def claim_object(self, rank: int, uid: int) -> None:
        """A worker asks before it constructs one, which JAX would quietly do a second time."""
        if (rank, uid) in self._objects:
            raise StatusError(
                Code.DATA_LOSS,
                f"This colocated object's state on worker {rank} went when the cluster regrouped, "
                "after a slice was lost or came back. Construct a new one.",
            )
        self._objects.add((rank, uid))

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
        self._sequencer.send(
            Order(sends(result.id), needs, stamp, (ranks, self._session, [result.id]))
        )
        return result

    def _check(self, inputs: list[tuple[Remote, Ranks]]) -> None:
        for value, ranks in inputs:
            self._sequencer.check(ranks, value.stamp)

    def _then(self, answers: Answers, use: Callable[[dict[int, Any]], None], end: OnEnd) -> bool:
        """On another thread, as both may wait, and an answer comes on a worker's connection."""
        pool = self._cluster.helpers
        answers.add_done_callback(lambda done: hand_over(pool, lambda: use(done.result()), end))
        return True
