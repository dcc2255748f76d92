"""One session's arrays on a worker, and the handlers of the messages about them. None waits."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from pathways_plugin.cluster import messages
from pathways_plugin.cluster.worker.in_flight import InFlight
from pathways_plugin.cluster.worker.launches import LaunchQueues, VotedLaunch, WorkerProgram
from pathways_plugin.cluster.worker.staged import StagedBlocks
from pathways_plugin.colocated.functions import BeforeMaking, FunctionSource
from pathways_plugin.common import threads
from pathways_plugin.common.errors import StatusError, as_status
from pathways_plugin.common.specs import ArraySpec, HostArray, aligned_bytes
from pathways_plugin.common.threads import Lazy
from pathways_plugin.runtime.dispatcher import COMPLETION, Array, Dispatcher
from pathways_plugin.runtime.machine import Machine
from pathways_plugin.runtime.operations import SESSION_ENDED, OnEnd, Operation
from pathways_plugin.runtime.tasks import Task, TaskContext


class _Piece(NamedTuple):
    """The key of a peer message that holds a piece of a `Move`."""

    result: int
    number: int
    kind: str = "piece"  # Keeps it apart from other keys that are two numbers.


class _Arrays(dict[int, Array]):
    def __missing__(self, id: int) -> Array:
        """An array that has failed. A closed session's arrays are not carried over to a new job,
        but work that was still in the head may name them."""
        operation = Operation()
        operation.error, operation.dependents = SESSION_ENDED, None
        return Array(COMPLETION, operation)


class WorkerSession:
    def __init__(
        self,
        machine: Machine,
        launches: LaunchQueues,
        pool: threads.Pool,
        before_making: BeforeMaking,
    ) -> None:
        driver = machine.new_driver(threads.exit_process, before_making)
        # Nothing here waits for room in the backlog, as the head does the flow control.
        self.dispatcher = Dispatcher(driver, queued_steps=1)
        self._runners, self._run_is_due = pool.with_volunteers(), False
        self.arrays, self.staged = _Arrays(), StagedBlocks()
        self.devices: set[int] = set()  # Where it has run programs.
        self.functions: dict[int, tuple[FunctionSource, Lazy[Task]]] = {}
        self.in_flight = InFlight(self.dispatcher.queue, pool)
        self.is_closed = False
        self._shards, self._launches, self._network = machine.shards, launches, launches.network

    def run_soon(self) -> None:
        """Has a thread run the operations that are ready, unless one is about to."""

        def run() -> None:
            self._run_is_due = False
            self.dispatcher.queue.run()

        if not self._run_is_due:
            self._run_is_due = True
            self._runners.submit(run)

    def execute(self, message: messages.Execute, program: WorkerProgram) -> None:
        self.devices.update(program.signature.devices)
        inputs = [self.arrays[id] for id in message.arguments]
        if program.needs_vote:
            launch = VotedLaunch(self._launches, message.launch, program)
            results = self.dispatcher.execute(launch, inputs, True)
            # If an input fails, the launch never runs, but the others still wait for our vote.
            # The cost keeps the queue from looking idle until then.
            afterwards = Operation(cost=1)
            afterwards.on_end = launch.decline
            self.dispatcher.queue.submit(afterwards, [results[-1].operation])
        else:
            results = self.dispatcher.execute(program, inputs, True, not message.nested)
        self.in_flight.add(program.source.devices, message.nested, results[-1])
        self.arrays.update(zip(message.results, results, strict=False))

    def put(self, message: messages.Put) -> None:
        spec, staged = message.spec, self.staged
        try:
            data = [staged.as_shard(s, spec) if isinstance(s, int) else s for s in message.shards]
        except StatusError as error:
            self.fail([message.result], as_status(error))
            return
        self.arrays[message.result] = self.dispatcher.put(spec, [], lambda: data)

    def rearrange(self, message: messages.Rearrange) -> None:
        if not self._inherit_failure(message.result, [source for source, _ in message.picks]):
            picks = [(self.arrays[source], index) for source, index in message.picks]
            self.arrays[message.result] = self.dispatcher.rearrange(message.spec, picks)

    def copy(self, message: messages.Copy) -> None:
        if not self._inherit_failure(message.result, [message.source]):
            source, spec = self.arrays[message.source], message.spec
            self.arrays[message.result] = self.dispatcher.copy(source, spec, message.may_share)

    def reshard(self, message: messages.Reshard) -> None:
        if not self._inherit_failure(message.result, [message.source]):
            source, old = self.arrays[message.source], message.source_spec
            tiled = self.dispatcher.rearrange(old, [(source, i) for i in range(len(old.devices))])
            self.arrays[message.result] = self.dispatcher.reshard(tiled, message.spec)

    def move(self, message: messages.Move) -> None:
        if message.plan.sends:
            self._send_pieces(message)
        if spec := message.plan.target:
            self.arrays[message.result] = self._receive_pieces(message, spec)

    def wait(self, ids: list[int], end: OnEnd) -> None:
        self.dispatcher.when_ready([self.arrays[id] for id in ids], end)

    def fetch(self, message: messages.Fetch, send: Callable[[object], None], end: OnEnd) -> None:
        def pack(place: int, shards: Sequence[HostArray]) -> list[Any]:
            if ids := message.staged.get(place):
                return list(map(self.staged.keep, ids, shards))
            return [shard if shard.dtype.hasobject else shard.tobytes() for shard in shards]

        def pack_and_send(fetched: Sequence[Any]) -> None:
            send([shards and pack(place, shards) for place, shards in enumerate(fetched)])

        arrays = [self.arrays[id] for id in message.arrays]
        self.dispatcher.fetch_ready(arrays, message.shards, pack_and_send, end)

    def load_function(self, message: messages.LoadFunction) -> None:
        load = functools.partial(self.dispatcher.driver.load_function, message.source)
        self.functions.setdefault(message.function, (message.source, Lazy(load)))

    def function(self, id: int) -> Lazy[Task]:
        def refuse() -> Task:
            raise as_status(SESSION_ENDED)

        return self.functions[id][1] if id in self.functions else Lazy(refuse)

    def run_task(self, message: messages.RunTask, end: OnEnd) -> None:
        task, arguments, ids = message.task, message.arguments, message.results
        lazy = self.function(task) if isinstance(task, int) else Lazy(lambda: task)

        def own_part(context: TaskContext, values: list[Any]) -> list[Any]:
            given = iter(values)
            results = lazy.get()(context, [next(given) if id else None for id in arguments])
            return [result for id, result in zip(ids, results, strict=True) if id]

        specs = [self._shards.own_part(s) for id, s in zip(ids, message.specs, strict=True) if id]
        inputs = [self.arrays[id] for id in arguments if id]
        *results, done = self.dispatcher.run_task(own_part, inputs, specs)
        self.arrays.update(zip(filter(None, ids), results, strict=True))
        self.dispatcher.when_ready([done], end)

    def fail(self, ids: Sequence[int], error: StatusError) -> None:
        self.dispatcher.queue.finish(operation := Operation(), error)
        self.arrays.update({id: Array(COMPLETION, operation) for id in ids})

    def bytes_held(self) -> int:
        """At most: arrays that share memory are spilled separately, and donated ones not at all."""
        return sum(a.spec.shard_bytes * len(a.spec.devices) for a in self.arrays.values())

    def free(self, id: int) -> None:
        self.arrays.pop(id, None)
        self.functions.pop(id, None)
        self.staged.pop(id, None)

    def close(self) -> None:
        self.is_closed = True
        self.dispatcher.close()

    def _inherit_failure(self, result: int, sources: list[int]) -> bool:
        """Fails `result` now if a source has failed, as such a source may not even have a spec."""
        for source in sources:
            if error := self.arrays[source].operation.error:
                self.fail([result], error)
                return True
        return False

    def _send_pieces(self, move: messages.Move) -> None:
        network, source, sends = self._network, self.arrays[move.source], move.plan.sends

        def send(fetched: Sequence[Any]) -> None:
            for data, pieces in zip(fetched[0], sends.values(), strict=True):
                for number, index, rank in pieces:
                    # `data` may be the device's own memory, which the result must not share.
                    piece = data[index].copy() if rank == network.rank else data[index]
                    network.send(rank, _Piece(move.result, number), piece)

        def end(error: StatusError | None) -> None:
            for number, _, rank in itertools.chain(*sends.values()) if error else ():
                network.send(rank, _Piece(move.result, number), error)

        self.dispatcher.fetch_ready([source], list(sends), send, end)

    def _receive_pieces(self, move: messages.Move, spec: ArraySpec) -> Array:
        receives, wanted = move.plan.receives, move.plan.shards
        arrivals, pieces = [Operation() for _ in receives], dict[int, HostArray]()

        def receive(arrival: Operation, number: int, value: Any) -> None:
            error = value if isinstance(value, StatusError) else None
            if not error:
                pieces[number] = value
            self.dispatcher.queue.finish(arrival, error)
            self.run_soon()

        def shards() -> list[HostArray]:
            whole = {shard: pieces[number] for number, _, shard, index in receives if index is ...}
            whole |= {shard: _empty_shard(spec) for shard in set(wanted) - whole.keys()}
            for number, _, shard, index in receives:
                if index is not ...:
                    whole[shard][index] = pieces[number]
            return [whole[shard] for shard in wanted]

        for arrival, (number, sender, _, _) in zip(arrivals, receives, strict=True):
            key = _Piece(move.result, number)
            self._network.inbox.expect(key, sender, functools.partial(receive, arrival, number))
        return self.dispatcher.put(spec, arrivals, shards)


def _empty_shard(spec: ArraySpec) -> HostArray:
    if spec.dtype.hasobject:
        return np.empty(spec.shard_shape, spec.dtype)
    return np.ndarray(spec.shard_shape, spec.dtype, aligned_bytes(spec.shard_bytes))
