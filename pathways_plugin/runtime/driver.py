"""One session's work on this process's devices."""

import concurrent.futures
import itertools
import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from pathways_plugin.colocated.functions import Functions, FunctionSource
from pathways_plugin.common.errors import as_status
from pathways_plugin.common.specs import ArraySpec, HostArray
from pathways_plugin.compat import devices, profiler
from pathways_plugin.runtime import program as launch_order
from pathways_plugin.runtime.interface import OnEnd, Value
from pathways_plugin.runtime.tasks import Task, TaskContext

if TYPE_CHECKING:
    from pathways_plugin.runtime.machine import Machine

# jaxlib can only wait for a result by blocking, so each unfinished read takes a thread.
_WAITING_THREADS = 64
_COPYING_THREADS = 8  # For large finished results, which must not queue behind unfinished ones.
_SMALL_FETCH_BYTES = 2**20

_launch_order_ids = itertools.count(1)


class LocalDriver:
    upload_cost, staging, has_cheap_completions = 0, None, True

    def __init__(self, machine: "Machine", make_functions: Callable[[], Functions]) -> None:
        self._machine, self._shards, self._make_functions = machine, machine.shards, make_functions
        self._waiters = concurrent.futures.ThreadPoolExecutor(_WAITING_THREADS, "wait")
        self._copiers = concurrent.futures.ThreadPoolExecutor(_COPYING_THREADS, "copy")
        self._performers = concurrent.futures.ThreadPoolExecutor(_WAITING_THREADS, "task")
        self._context = TaskContext(machine.name, machine.shards, machine.roots, threading.Event())
        self._functions: Functions | None = None
        self._functions_lock = threading.Lock()
        self._launch_order_id = next(_launch_order_ids)

    def before_launch(self) -> None:
        """Several threads take turns to launch, and XLA has to see them as one."""
        devices.set_launch_order_id(self._launch_order_id)

    def launch(
        self, program: Any, arguments: list[Value], with_completion: bool, nested: bool
    ) -> list[Value]:
        return program.launch(arguments, with_completion, nested)  # type: ignore[no-any-return]

    def put(self, spec: ArraySpec, parts: Sequence[HostArray]) -> Value:
        with profiler.Span("pathways.transfer_in", shard_bytes=spec.shard_bytes):
            return self._shards.put(spec, parts)

    def regroup(self, spec: ArraySpec, picks: Sequence[tuple[Value, ArraySpec, int]]) -> Value:
        split = self._shards.split
        shards = [value if len(of.devices) == 1 else split(value)[i] for value, of, i in picks]
        return self._shards.join(spec, shards)

    def copy(self, value: Value, source: ArraySpec, spec: ArraySpec, may_share: bool) -> Value:
        return self._shards.copy(value, spec, may_share)

    def reshard(self, value: Value, source: ArraySpec, spec: ArraySpec) -> Value:
        with launch_order.holding(self._machine.launch_locks({*source.devices, *spec.devices})):
            return self._shards.reshard(value, source, spec)

    def when_ready(self, values: Sequence[Value], end: OnEnd) -> bool:
        def wait() -> None:
            for value in values:
                value.block_until_ready()

        return self._read(values, wait, end, quick=True)

    def fetch(
        self, value: Value, spec: ArraySpec, receive: Callable[[HostArray], None], end: OnEnd
    ) -> bool:
        def read() -> None:
            with profiler.Span("pathways.transfer_out", shard_bytes=spec.shard_bytes):
                receive(self._shards.fetch(value))

        return self._read([value], read, end, quick=spec.shard_bytes <= _SMALL_FETCH_BYTES)

    def perform(
        self,
        task: Task,
        values: list[Value],
        outputs: Sequence[ArraySpec],
        receive: Callable[[Sequence[Value]], None],
        end: OnEnd,
    ) -> bool:
        return hand_over(self._performers, lambda: receive(task(self._context, values)), end)

    def load_function(self, source: FunctionSource) -> Task:
        with self._functions_lock:
            self._functions = self._functions or self._make_functions()
        return self._functions.load(source)

    def close(self) -> None:
        for pool in (self._waiters, self._copiers, self._performers):
            pool.shutdown(wait=False)
        self._context.session_ended.set()

    def _read(
        self, values: Sequence[Value], read: Callable[[], None], end: OnEnd, quick: bool
    ) -> bool:
        ready = all(value.is_ready() for value in values)
        if ready and quick:
            read()
            return False
        return hand_over(self._copiers if ready else self._waiters, read, end)


def hand_over(pool: concurrent.futures.Executor, work: Callable[[], object], end: OnEnd) -> bool:
    def elsewhere() -> None:
        failure = None
        try:
            work()
        except Exception as error:
            failure, error.__traceback__ = as_status(error), None
        end(failure)

    pool.submit(elsewhere)
    return True
