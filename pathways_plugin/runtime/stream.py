"""What one session asks of the devices, in terms of whole arrays.

No method waits or needs an answer: results exist at once as `Array`s, and a failure reaches whoever
reads them. Dropping the last reference to an array frees it.
"""

import concurrent.futures
import functools
import itertools
import threading
from collections.abc import Callable, Sequence

from pathways_plugin.compat import devices, profiler
from pathways_plugin.errors import StatusError, as_status
from pathways_plugin.runtime import launch_order
from pathways_plugin.runtime.arrays import Array, Buffer
from pathways_plugin.runtime.functions import Functions
from pathways_plugin.runtime.jobs import Job, JobQueue
from pathways_plugin.runtime.machine import Machine
from pathways_plugin.runtime.program import Program
from pathways_plugin.runtime.tasks import Done, Task, Workplace
from pathways_plugin.runtime.turns import Seat
from pathways_plugin.specs import TOKEN, ArraySpec, HostArray

OnEnd = Callable[[StatusError | None], None]

# The backlog is counted in bytes: those uploaded for programs that have not started, and a nominal
# size for each job.
_PROGRAM_COST, _OUTPUT_COST, _JOB_COST = 2**20, 2**12, 2**15

# jaxlib can only wait for a result by blocking, so each unfinished read takes a thread.
_WAITING_THREADS = 64
_COPYING_THREADS = 8  # For large finished results, which must not queue behind unfinished ones.
_SMALL_FETCH_BYTES = 2**20

_COMPLETION = ArraySpec(TOKEN, (), (), (0,), "", None)
_stream_ids = itertools.count(1)


class Stream:
    def __init__(
        self, machine: Machine, queued_steps: int, share: float, admit: Callable[[int], None] | None
    ) -> None:
        """`admit` hears of the bytes that new arrays will take, and may raise to refuse them."""
        self._admit = admit
        self._seat = Seat(machine.turns, share)
        self.steps = 0
        self._machine = machine
        self._shards = machine.shards
        # Several threads take turns to launch, and XLA has to see them as one.
        in_order = functools.partial(devices.set_launch_order_id, next(_stream_ids))
        self.jobs = JobQueue(queued_steps * _PROGRAM_COST, in_order)
        self._waiters = concurrent.futures.ThreadPoolExecutor(_WAITING_THREADS, "wait")
        self._copiers = concurrent.futures.ThreadPoolExecutor(_COPYING_THREADS, "copy")
        self._performers = concurrent.futures.ThreadPoolExecutor(_WAITING_THREADS, "task")
        self._workplace = Workplace(machine.shards, machine.roots, threading.Event())
        self._sequences: dict[int, Job] = {}  # The last task of each.
        self._functions: Functions | None = None
        self._bytes_for_next_program = 0
        self.release_host_memory = devices.release_host_memory  # After dropping arrays.

    def put(
        self, spec: ArraySpec, uploads: Sequence[Job], parts: Callable[[], Sequence[HostArray]]
    ) -> Array:
        """`parts` gives the data of each shard, once the jobs in `uploads` have finished."""
        self._make_room_for([spec])
        result = Array(spec, Job(_JOB_COST))

        def action() -> None:
            with profiler.Span("pathways.transfer_in", shard_bytes=spec.shard_bytes):
                result.value = self._shards.put(spec, parts())

        result.job.action = action
        self._bytes_for_next_program += spec.shard_bytes * len(uploads)
        self.jobs.submit(result.job, uploads)
        return result

    def regroup(self, spec: ArraySpec, picks: Sequence[tuple[Array, int]]) -> Array:
        """An array made of the given shards of others, whose memory it shares."""
        if len(picks) == 1 and picks[0][0].spec == spec:
            picks[0][0].identify_buffers()
            return picks[0][0]

        def shard(source: Array, index: int) -> object:
            whole = len(source.spec.devices) == 1
            return source.value if whole else self._shards.split(source.value)[index]

        sources = [source for source, _ in picks]
        result = self._derive(
            spec, sources, lambda: self._shards.join(spec, [shard(*pick) for pick in picks])
        )
        result.buffers = tuple([source.buffers[index] for source, index in picks])
        return result

    def copy(self, source: Array, spec: ArraySpec, may_share: bool) -> Array:
        """Shard i goes to device i. With `may_share`, one that is there already is not copied."""
        if not may_share or spec != source.spec:
            self._make_room_for([spec])
        result = self._derive(
            spec, [source], lambda: self._shards.copy(source.value, spec, may_share)
        )
        if may_share and spec.memory_kind == source.spec.memory_kind:
            moves = zip(source.buffers, source.spec.devices, spec.devices, strict=True)
            result.buffers = tuple([buffer if a == b else Buffer() for buffer, a, b in moves])
        return result

    def reshard(self, source: Array, spec: ArraySpec) -> Array:
        self._make_room_for([spec])

        def make() -> object:
            with launch_order.holding(
                self._machine.launch_locks({*source.spec.devices, *spec.devices})
            ):
                return self._shards.reshard(source.value, source.spec, spec)

        return self._derive(spec, [source], make)

    def execute(
        self, program: Program, arguments: list[Array], with_completion: bool, in_order: bool = True
    ) -> list[Array]:
        """The outputs and, if asked for, one more array that is ready when the program ends."""
        signature = program.signature
        if self._admit:
            self._make_room_for(signature.outputs, [arguments[i].spec for i in signature.donated])
        if not in_order:  # It may overtake a program that still needs what it donates.
            arguments = [
                self.copy(array, array.spec, may_share=False) if i in signature.donated else array
                for i, array in enumerate(arguments)
            ]
        cost = _PROGRAM_COST + _OUTPUT_COST * len(signature.outputs) + self._bytes_for_next_program
        self._bytes_for_next_program = 0
        job = Job(cost, in_order)
        results = [Array(spec, job) for spec in signature.outputs]
        if with_completion:
            results.append(Array(_COMPLETION, job))

        def action() -> None:
            inputs = [argument.value for argument in arguments]
            if in_order and self._seat.has_company:
                values = self._seat.launch(
                    frozenset(signature.devices),
                    lambda: program.launch(inputs, True, False),
                    self.jobs.has_ordered_work,
                )
            else:
                values = program.launch(inputs, with_completion, not in_order)
            self.steps += 1
            for result, value in zip(results, values):  # noqa: B905 (a keyword slows this down)
                result.value = value

        job.action = action
        readers = [
            reader
            for index in signature.donated
            for buffer in arguments[index].buffers
            for reader in buffer.readers.copy()
        ]
        if not in_order:
            self._note_reader(job, arguments, None)
        self.jobs.submit(job, {argument.job for argument in arguments}, readers)
        return results

    def when_ready(self, arrays: Sequence[Array], on_end: OnEnd) -> None:
        def wait() -> None:
            for array in arrays:
                array.value.block_until_ready()

        self._read(arrays, wait, on_end, quick=True)

    def fetch(self, array: Array, receive: Callable[[HostArray], None], on_end: OnEnd) -> None:
        """Hands the first shard to `receive`."""
        quick = array.spec.shard_bytes <= _SMALL_FETCH_BYTES

        def read() -> None:
            with profiler.Span("pathways.transfer_out", shard_bytes=array.spec.shard_bytes):
                receive(self._shards.fetch(array.value))

        self._read([array], read, on_end, quick)

    def perform(
        self,
        task: Task,
        arguments: Sequence[Array],
        outputs: Sequence[ArraySpec],
        sequence: int | None = None,
    ) -> list[Array]:
        """The outputs, and one more array that is ready when the task ends. Tasks overtake programs
        and each other, but those of one `sequence` run in order."""
        self._make_room_for(outputs)
        job = Job(_JOB_COST)
        results = [Array(spec, job) for spec in (*outputs, _COMPLETION)]

        def work() -> None:
            values = task(self._workplace, [argument.value for argument in arguments])
            for result, value in zip(results, (*values, Done()), strict=True):
                result.value = value

        job.action = lambda: self._hand_over(self._performers, job, work)
        self._note_reader(job, arguments, None)
        self._sequences = {s: last for s, last in self._sequences.items() if not last.is_finished}
        earlier = [self._sequences[sequence]] if sequence in self._sequences else []
        if sequence is not None:
            self._sequences[sequence] = job
        self.jobs.submit(job, {argument.job for argument in arguments}, earlier)
        return results

    def functions(self) -> Functions:
        self._functions = self._functions or self._machine.functions()
        return self._functions

    def keep_until_idle(self, function: object) -> None:
        """A queued call may need an object that only another function still refers to."""
        job = Job()
        job.action = lambda: function is None
        self.jobs.submit(job, (), list(self._sequences.values()))

    def promise(self) -> tuple[Array, OnEnd]:
        """An array that is ready, or fails, when the function is called."""
        completion = Array(_COMPLETION, Job())
        completion.value = Done()

        def end(error: StatusError | None) -> None:
            self.jobs.finish(completion.job, error)
            self.jobs.run()

        return completion, end

    def close(self) -> None:
        self.jobs.close()
        self._seat.leave()
        self._waiters.shutdown(wait=False)
        self._copiers.shutdown(wait=False)
        self._performers.shutdown(wait=False)
        self._workplace.session_ended.set()

    def _make_room_for(self, new: Sequence[ArraySpec], freed: Sequence[ArraySpec] = ()) -> None:
        def total(specs: Sequence[ArraySpec]) -> int:
            return sum(spec.shard_bytes * len(spec.devices) for spec in specs)

        if self._admit:
            self._admit(total(new) - total(freed))

    def _derive(self, spec: ArraySpec, sources: list[Array], make: Callable[[], object]) -> Array:
        result = Array(spec, Job(_JOB_COST))

        def action() -> None:
            result.value = make()

        result.job.action = action
        self._note_reader(result.job, sources, None)
        self.jobs.submit(result.job, {source.job for source in sources})
        return result

    def _read(
        self, arrays: Sequence[Array], read: Callable[[], None], on_end: OnEnd, quick: bool
    ) -> None:
        job = Job(_JOB_COST)

        def action() -> bool:
            ready = all(array.value.is_ready() for array in arrays)
            if ready and quick:
                read()
                return False
            return self._hand_over(self._copiers if ready else self._waiters, job, read)

        job.action = action
        self._note_reader(job, arrays, on_end)
        self.jobs.submit(job, {array.job for array in arrays})

    def _hand_over(
        self, pool: concurrent.futures.Executor, job: Job, work: Callable[[], None]
    ) -> bool:
        def elsewhere() -> None:
            try:
                work()
            except Exception as error:
                self.jobs.finish(job, as_status(error))
            else:
                self.jobs.finish(job)
            self.jobs.run()

        pool.submit(elsewhere)
        return True

    def _note_reader(self, job: Job, arrays: Sequence[Array], on_end: OnEnd | None) -> None:
        buffers = [buffer for array in arrays for buffer in array.identify_buffers()]
        for buffer in buffers:
            buffer.readers.add(job)

        def end(error: StatusError | None) -> None:
            for buffer in buffers:
                buffer.readers.discard(job)
            if on_end:
                on_end(error)

        job.on_end = end
