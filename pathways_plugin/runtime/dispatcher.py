"""Turns one session's requests into operations on whole arrays: asynchronous dispatch.

No method waits or needs an answer. Results exist at once as `Array`s, whose values come later, and
a failure reaches whoever reads them. Dropping the last reference to an array frees it.
"""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from pathways_plugin.common.errors import StatusError
from pathways_plugin.common.specs import TOKEN, ArraySpec
from pathways_plugin.runtime.fair_share import Share
from pathways_plugin.runtime.interface import Driver, Fetched, Launchable, Shard, Value
from pathways_plugin.runtime.operations import OnEnd, Operation, OperationQueue
from pathways_plugin.runtime.tasks import Done, Task


class Buffer:
    """The identity of one shard's memory, which several arrays may share."""

    __slots__ = ("handles", "readers")

    def __init__(self) -> None:
        self.handles: set[int] = set()  # The session's names for the arrays that share it.
        self.readers: set[Operation] = set()  # Unfinished reads, which a donation waits for.


class Array:
    """Its spec is known at once, and its value when the operation that makes it ends."""

    __slots__ = ("buffers", "operation", "spec", "value")

    def __init__(self, spec: ArraySpec, operation: Operation) -> None:
        self.spec = spec
        self.operation = operation
        self.value: Any = None
        # One for each shard. Made on demand, as most arrays only pass from program to program.
        self.buffers: tuple[Buffer, ...] = ()

    def identify_buffers(self) -> tuple[Buffer, ...]:
        if not self.buffers:
            self.buffers = tuple([Buffer() for _ in self.spec.devices])
        return self.buffers


# The backlog is counted in bytes: those uploaded for programs that have not started, and a nominal
# size for each operation.
_PROGRAM_COST, _OUTPUT_COST, _OPERATION_COST = 2**20, 2**12, 2**15
_BYTES_PER_WAIT = 2**22

# The spec of an array that holds nothing, and only becomes ready when some work has ended.
COMPLETION = ArraySpec(TOKEN, (), (), (0,), "", None)


class Dispatcher:
    def __init__(
        self,
        driver: Driver,
        queued_steps: int,
        share: Share | None = None,
        admit: Callable[[int], None] | None = None,
    ) -> None:
        """`admit` hears of the bytes that new arrays will take, and may raise to refuse them."""
        self.driver, self._share, self._admit = driver, share, admit
        self.queue = OperationQueue(
            queued_steps * _PROGRAM_COST, driver.before_launch, driver.after_operations
        )
        self.submitted = self.steps = 0  # Programs that have been queued, and started.
        self._last_end: Array | None = None  # The completion of the last program in order.
        self._sequences: dict[int, Operation] = {}  # The last task of each sequence.
        self._bytes_for_next_program = self._bytes_on_their_way = 0
        self._is_remote = driver.staging is not None

    def put(
        self, spec: ArraySpec, uploads: Sequence[Operation], shards: Callable[[], Sequence[Shard]]
    ) -> Array:
        """`shards` gives the data of each shard, once the operations in `uploads` have finished."""
        self._reserve([spec])
        size = spec.shard_bytes * len(uploads)
        result = Array(spec, Operation(_OPERATION_COST))

        def action() -> None:
            if self._is_remote:  # Only now, as bytes that have yet to come must not hold others up.
                self._count_until_arrival(result, size)
            result.value = self.driver.put(spec, shards())

        result.operation.action = action
        self._bytes_for_next_program += size
        self.queue.submit(result.operation, uploads)
        return result

    def rearrange(self, spec: ArraySpec, picks: Sequence[tuple[Array, int]]) -> Array:
        """An array made of the given shards of others. It shares the memory of each that is in
        its layout."""
        picks = [
            (array, index)
            if array.spec.layout == spec.layout
            else (self.in_layout(self.shard(array, index), spec.layout), 0)
            for array, index in picks
        ]
        first = picks[0][0]
        if first.spec == spec and picks == [(first, index) for index in range(len(picks))]:
            first.identify_buffers()
            return first

        def make() -> Value:
            return self.driver.rearrange(spec, [(array.value, array.spec, i) for array, i in picks])

        result = self.derive(spec, [source for source, _ in picks], make)
        result.buffers = tuple([source.buffers[index] for source, index in picks])
        return result

    def shard(self, array: Array, index: int) -> Array:
        return self.rearrange(array.spec.shard(index), [(array, index)])

    def in_layout(self, array: Array, layout: str) -> Array:
        """The array itself if it has that layout, or else a copy."""
        if array.spec.layout == layout:
            return array
        return self.copy(array, array.spec.with_layout(layout), may_share=False)

    def copy(self, source: Array, spec: ArraySpec, may_share: bool) -> Array:
        """Shard i goes to device i. With `may_share`, one that is there already is not copied."""
        if not may_share or spec != source.spec:
            self._reserve([spec])
            may_share = may_share and not (source.spec.layout or spec.layout)
        result = self.derive(
            spec, [source], lambda: self.driver.copy(source.value, source.spec, spec, may_share)
        )
        if may_share and spec.memory_kind == source.spec.memory_kind:
            moves = zip(source.buffers, source.spec.devices, spec.devices, strict=True)
            result.buffers = tuple([buffer if a == b else Buffer() for buffer, a, b in moves])
        return result

    def reshard(self, source: Array, spec: ArraySpec) -> Array:
        self._reserve([spec])
        return self.derive(
            spec, [source], lambda: self.driver.reshard(source.value, source.spec, spec)
        )

    def execute(
        self,
        program: Launchable,
        arguments: list[Array],
        with_completion: bool,
        in_order: bool = True,
    ) -> list[Array]:
        """The outputs and, if asked for, one more array that is ready when the program ends."""
        signature = program.signature
        if self._admit:
            self._reserve(signature.outputs, [arguments[i].spec for i in signature.donated])
        if not in_order:  # Donate copies, as a program that this overtakes may need the originals.
            arguments = [
                self.copy(array, array.spec, may_share=False) if i in signature.donated else array
                for i, array in enumerate(arguments)
            ]
        cost = _PROGRAM_COST + _OUTPUT_COST * len(signature.outputs) + self._bytes_for_next_program
        self._bytes_for_next_program = 0
        operation = Operation(cost, in_order, runs_ahead=True)
        results = [Array(spec, operation) for spec in signature.outputs]
        results.append(Array(COMPLETION, operation))
        if in_order:
            self.submitted += 1
            self._last_end = results[-1]
        # A completion is cheap locally, but from a head it takes a message to each device process.
        completes = with_completion or not self._is_remote

        def action() -> None:
            inputs = [argument.value for argument in arguments]
            if in_order and self._share and self._share.is_contended:
                values = self._share.launch(
                    frozenset(signature.devices),
                    weakref.ref(program),  # Not its `id`, which a later program may get.
                    lambda: program.launch(inputs, True, False),
                    self.queue.has_ordered_work,
                )
            else:
                values = program.launch(inputs, completes, not in_order)
            self.steps += 1
            for result, value in zip(results, values):  # noqa: B905 (`strict=` is slow here)
                result.value = value
            if values and (posted := getattr(values[-1], "posted", None)):
                self.queue.add_confirmation(operation, self._wait_for(posted))

        operation.action = action
        readers = [  # A donation has to wait until earlier reads of its memory are over.
            reader
            for index in signature.donated
            for buffer in arguments[index].buffers
            for reader in buffer.readers.copy()
        ]
        if not in_order:
            self._note_reader(operation, arguments, None)
        self.queue.submit(operation, {argument.operation for argument in arguments}, readers)
        return results if with_completion else results[:-1]

    def when_programs_end(self, on_end: OnEnd) -> None:
        """Calls back when the programs so far have ended or, to several workers, been sent."""
        self.when_ready([self._last_end] if self._last_end else [], on_end)

    def when_ready(self, arrays: Sequence[Array], on_end: OnEnd) -> None:
        operation = Operation(_OPERATION_COST)
        operation.action = lambda: self.driver.when_ready(
            [array.value for array in arrays], functools.partial(self._end, operation)
        )
        self._note_reader(operation, arrays, on_end)
        self.queue.submit(operation, {array.operation for array in arrays})

    def fetch(self, array: Array, receive: Callable[[Any], None], on_end: OnEnd) -> None:
        """Hands the array's first `Shard` to `receive`."""
        self.fetch_ready([array], [0], lambda all: receive(all[0] and all[0][0]), on_end)

    def fetch_ready(
        self,
        arrays: Sequence[Array],
        shards: Sequence[int],
        receive: Callable[[Fetched], None],
        on_end: OnEnd,
    ) -> None:
        """Waits for the first array. Then hands over those shards of it, and of each of the others
        that is ready by then. Only a failure of the first is an error."""
        first, operation = arrays[0], Operation(_OPERATION_COST)
        source, devices = first.operation, first.spec.devices

        def action() -> bool:
            end = functools.partial(self._end, operation)
            if len(arrays) == 1:
                return self.driver.fetch([(first.value, first.spec)], 1, shards, receive, end)
            usable = [
                i for i, a in enumerate(arrays) if a.operation.is_good and a.spec.devices == devices
            ]
            # The other outputs of its program end with it, though they may say so a moment later.
            awaited = [i for i in usable if arrays[i].operation is source]
            order = awaited + [i for i in usable if arrays[i].operation is not source]

            def in_order(fetched: Fetched) -> None:
                by_index = dict(zip(order, fetched, strict=True))
                receive([by_index.get(i) for i in range(len(arrays))])

            chosen = [(arrays[i].value, arrays[i].spec) for i in order]
            return self.driver.fetch(chosen, len(awaited), shards, in_order, end)

        operation.action = action
        self._note_reader(operation, arrays, on_end)
        self.queue.submit(operation, [source])

    def run_task(
        self,
        task: Task,
        arguments: Sequence[Array],
        outputs: Sequence[ArraySpec],
        sequence: int | None = None,
    ) -> list[Array]:
        """The outputs, and one more array that is ready when the task ends. Tasks overtake programs
        and each other, but those of one `sequence` run in order."""
        self._reserve(outputs)
        operation = Operation(_OPERATION_COST)
        results = [Array(spec, operation) for spec in (*outputs, COMPLETION)]

        def receive(values: Sequence[Value]) -> None:
            for result, value in zip(results, (*values, Done()), strict=True):
                result.value = value

        def action() -> bool:
            values, end = (
                [argument.value for argument in arguments],
                functools.partial(self._end, operation),
            )
            return self.driver.run_task(task, values, outputs, receive, end)

        operation.action = action
        self._note_reader(operation, arguments, None)
        self._sequences = {s: last for s, last in self._sequences.items() if not last.is_finished}
        earlier = [self._sequences[sequence]] if sequence in self._sequences else []
        if sequence is not None:
            self._sequences[sequence] = operation
        self.queue.submit(operation, {argument.operation for argument in arguments}, earlier)
        return results

    def keep_until_idle(self, function: object) -> None:
        """Keeps a colocated function alive until the calls queued so far have ended. They may
        need a colocated object that only this function still refers to."""
        operation = Operation()
        operation.action = lambda: function is None  # Does nothing but hold the reference.
        self.queue.submit(operation, (), list(self._sequences.values()))

    def promise(self) -> tuple[Array, OnEnd]:
        """A completion, and the function that makes it ready or fails it."""
        completion = Array(COMPLETION, Operation())
        completion.value = Done()
        return completion, functools.partial(self._end, completion.operation)

    def keeps_others_waiting(self) -> bool:
        return self._share is not None and self._share.keeps_others_waiting()

    def close(self) -> None:
        self.queue.close()
        self._last_end = None
        if self._share:
            self._share.leave()
        self.driver.close()

    def _reserve(self, new: Sequence[ArraySpec], freed: Sequence[ArraySpec] = ()) -> None:
        def total(specs: Sequence[ArraySpec]) -> int:
            return sum(spec.shard_bytes * len(spec.devices) for spec in specs)

        if self._admit:
            self._admit(total(new) - total(freed))

    def derive(self, spec: ArraySpec, sources: list[Array], make: Callable[[], object]) -> Array:
        """An array whose value `make` gives, once `sources` have theirs."""
        result = Array(spec, Operation(_OPERATION_COST, runs_ahead=True))

        def action() -> None:
            result.value = make()

        result.operation.action = action
        self._note_reader(result.operation, sources, None)
        self.queue.submit(result.operation, {source.operation for source in sources})
        return result

    def _count_until_arrival(self, upload: Array, size: int) -> None:
        """Keeps uploads in the backlog until a worker has them, or they would pile up in the head
        while it is slow or has no device process. One wait stands for all since the last."""
        self._bytes_on_their_way += size
        if self._bytes_on_their_way >= _BYTES_PER_WAIT:
            arrival, self._bytes_on_their_way = Operation(self._bytes_on_their_way), 0
            end = functools.partial(self._end, arrival)
            arrival.action = lambda: self.driver.when_ready([upload.value], end)
            self.queue.submit(arrival, [upload.operation])

    def _wait_for(self, value: Value) -> Operation:
        operation = Operation(_OPERATION_COST)
        end = functools.partial(self._end, operation)
        operation.action = lambda: self.driver.when_ready([value], end)
        self.queue.submit(operation, ())
        return operation

    def _end(self, operation: Operation, error: StatusError | None) -> None:
        self.queue.finish(operation, error)
        self.queue.run()

    def _note_reader(
        self, operation: Operation, arrays: Sequence[Array], on_end: OnEnd | None
    ) -> None:
        """Makes any later donation of these arrays wait for the operation."""
        buffers = [buffer for array in arrays for buffer in array.identify_buffers()]
        for buffer in buffers:
            buffer.readers.add(operation)

        def end(error: StatusError | None) -> None:
            for buffer in buffers:
                buffer.readers.discard(operation)
            if on_end:
                on_end(error)

        operation.on_end = end
