"""One session's arrays on a worker, and the head's messages about them. No method waits."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pathways_plugin.cluster.worker.launch_vote import Gang, Gangs
from pathways_plugin.cluster.worker.programs import InGang, Lazy, Loaded
from pathways_plugin.colocated.functions import BeforeMaking, FunctionSource
from pathways_plugin.common.errors import Code, StatusError, as_status
from pathways_plugin.common.specs import ArraySpec, HostArray, Move, aligned_bytes
from pathways_plugin.runtime.dispatcher import COMPLETION, Array, Dispatcher
from pathways_plugin.runtime.interface import OnEnd
from pathways_plugin.runtime.machine import Machine
from pathways_plugin.runtime.operations import Operation
from pathways_plugin.runtime.tasks import Task, TaskContext
from pathways_plugin.transfers.worker import StagedBytes

_CLOSED = StatusError(Code.CANCELLED, "The session has ended.")


class _Arrays(dict[int, Array]):
    def __missing__(self, id: int) -> Array:
        """A closed session's arrays are not parked, and work that was under way may name them."""
        operation = Operation()
        operation.error, operation.dependents = _CLOSED, None
        return Array(COMPLETION, operation)


class Work:
    def __init__(
        self,
        machine: Machine,
        gangs: Gangs,
        run_soon: Callable[[Dispatcher], None],
        before_making: BeforeMaking,
    ) -> None:
        # The head does the holding back.
        self.dispatcher = Dispatcher(machine.new_driver(before_making), queued_steps=1)
        self.arrays, self.staged = _Arrays(), StagedBytes()
        self.devices: set[int] = set()  # Where it has run programs.
        self.functions: dict[int, tuple[FunctionSource, Lazy[Task]]] = {}
        self.is_closed = False
        self._shards, self._gangs = machine.shards, gangs
        self._run_soon = functools.partial(run_soon, self.dispatcher)

    def close(self) -> None:
        self.is_closed = True
        self.dispatcher.close()

    def free(self, id: int) -> None:
        self.arrays.pop(id, None)
        self.functions.pop(id, None)
        self.staged.held.pop(id, None)

    def stage(self, id: int, size: int) -> None:
        self.staged.make_room(id, size)

    def fail(self, ids: Sequence[int], error: StatusError) -> None:
        self.dispatcher.queue.finish(operation := Operation(), error)
        self.arrays.update({id: Array(COMPLETION, operation) for id in ids})

    def put(
        self, id: int, spec: ArraySpec, parts: Sequence[HostArray | int], layout: Any = None
    ) -> None:
        """A number stands for staged bytes."""
        try:
            data = [self.staged.as_shard(p, spec) if isinstance(p, int) else p for p in parts]
        except StatusError as error:
            self.fail([id], as_status(error))
            return
        array = self.dispatcher.put(spec, [], lambda: data)
        self.arrays[id] = self._laid_out(array, lambda: layout) if layout else array

    def regroup(self, id: int, spec: ArraySpec, picks: Sequence[tuple[int, int]]) -> None:
        if self._are_sound(id, [source for source, _ in picks]):
            self.arrays[id] = self.dispatcher.regroup(spec, [(self.arrays[s], i) for s, i in picks])

    def copy(self, id: int, source: int, spec: ArraySpec, may_share: bool) -> None:
        if self._are_sound(id, [source]):
            self.arrays[id] = self.dispatcher.copy(self.arrays[source], spec, may_share)

    def reshard(self, id: int, source: int, old: ArraySpec, spec: ArraySpec) -> None:
        if self._are_sound(id, [source]):
            picks = [(self.arrays[source], i) for i in range(len(old.devices))]
            self.arrays[id] = self.dispatcher.reshard(self.dispatcher.regroup(old, picks), spec)

    def execute(
        self, program: Loaded, arguments: list[int], ids: list[int], key: int, nested: bool
    ) -> None:
        self.devices.update(program.signature.devices)
        inputs = [self.arrays[id] for id in arguments]
        if program.needs_gang:
            gang, ended = (
                Gang(self._gangs, key, program.ranks, program.signature.devices),
                Operation(1),
            )
            results = self.dispatcher.execute(InGang(program, gang), inputs, True)
            ended.on_end = gang.decline
            self.dispatcher.queue.submit(ended, [results[-1].operation])
        else:
            completes = len(ids) > len(program.signature.outputs)
            results = self.dispatcher.execute(program, inputs, completes, not nested)
        self.arrays.update(zip(ids, results, strict=False))

    def move(self, id: int, source: int, move: Move) -> None:
        for shard, pieces in move.sends.items():
            self._send(id, self.arrays[source], shard, pieces, move.keeps_layout)
        if move.target:
            self.arrays[id] = self._receive(id, move, move.target)

    def wait(self, ids: list[int], end: OnEnd) -> None:
        self.dispatcher.when_ready([self.arrays[id] for id in ids], end)

    def load_function(self, id: int, source: FunctionSource) -> None:
        if id not in self.functions:
            self.functions[id] = (
                source,
                Lazy(functools.partial(self.dispatcher.load_function, source)),
            )

    def function(self, id: int) -> Lazy[Task]:
        def refuse() -> Task:
            raise as_status(_CLOSED)

        return self.functions[id][1] if id in self.functions else Lazy(refuse)

    def perform(
        self,
        task: Task | int,
        arguments: list[int | None],
        ids: list[int | None],
        outputs: Sequence[ArraySpec],
        end: OnEnd,
    ) -> None:
        """None stands for an array that has no shard here."""
        lazy = self.function(task) if isinstance(task, int) else Lazy(lambda: task)

        def own_part(context: TaskContext, values: list[Any]) -> list[Any]:
            given = iter(values)
            results = lazy.get()(context, [next(given) if id else None for id in arguments])
            return [result for id, result in zip(ids, results, strict=True) if id]

        specs = [self._shards.own_part(spec) for id, spec in zip(ids, outputs, strict=True) if id]
        *results, done = self.dispatcher.perform(
            own_part, [self.arrays[id] for id in arguments if id], specs
        )
        self.arrays.update(zip(filter(None, ids), results, strict=True))
        self.dispatcher.when_ready([done], end)

    def _are_sound(self, id: int, sources: list[int]) -> bool:
        """If not, the result fails. An array that has failed may not even have its spec."""
        for source in sources:
            if error := self.arrays[source].operation.error:
                self.fail([id], error)
                return False
        return True

    def _send(
        self,
        id: int,
        source: Array,
        shard: int,
        pieces: list[tuple[int, Any, int]],
        keeps_layout: bool,
    ) -> None:
        peers = self._gangs.peers

        def send(data: HostArray) -> None:
            layout = self._shards.custom_layout(held.value) if keeps_layout else None
            for number, index, rank in pieces:
                piece = data[index]  # It may be the device's own memory.
                peers.send(
                    rank, (id, number), (piece.copy() if rank == peers.rank else piece, layout)
                )

        def end(error: StatusError | None) -> None:
            for number, _, rank in pieces if error else ():
                peers.send(rank, (id, number), error)

        if source.operation.error:
            end(source.operation.error)
        else:
            held = self.dispatcher.regroup(source.spec.shard(shard), [(source, shard)])
            self.dispatcher.fetch(held, send, end)

    def _receive(self, id: int, move: Move, spec: ArraySpec) -> Array:
        operations, pieces = [Operation() for _ in move.receives], dict[int, HostArray]()
        layouts: dict[int, Any] = {}

        def receive(
            operation: Operation, number: int, mail: tuple[HostArray, Any] | StatusError
        ) -> None:
            if not isinstance(mail, StatusError):
                pieces[number], layouts[number] = mail
            self.dispatcher.queue.finish(operation, mail if isinstance(mail, StatusError) else None)
            self._run_soon()

        def parts() -> list[HostArray]:
            whole = {
                part: pieces[number] for number, _, part, index in move.receives if index is ...
            }
            for part in set(move.parts) - whole.keys():
                whole[part] = _empty(spec)
            for number, _, part, index in move.receives:
                if index is not ...:
                    whole[part][index] = pieces[number]
            return [whole[part] for part in move.parts]

        for operation, (number, sender, _, _) in zip(operations, move.receives, strict=True):
            self._gangs.mailbox.expect(
                (id, number), sender, functools.partial(receive, operation, number)
            )
        return self._laid_out(
            self.dispatcher.put(spec, operations, parts), lambda: next(iter(layouts.values()), None)
        )

    def _laid_out(self, array: Array, layout: Callable[[], Any]) -> Array:
        return self.dispatcher.derive(
            array.spec, [array], lambda: self._shards.with_layout(array.value, array.spec, layout())
        )


def _empty(spec: ArraySpec) -> HostArray:
    if spec.dtype.hasobject:
        return np.empty(spec.shard_shape, spec.dtype)
    return np.ndarray(spec.shard_shape, spec.dtype, aligned_bytes(spec.shard_bytes))
