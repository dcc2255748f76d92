"""A compiled program on this process's devices, and the locks that order its launches."""

import concurrent.futures
import contextlib
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from pathways_plugin.callbacks.stubs import CallbackStubs
from pathways_plugin.common import threads
from pathways_plugin.common.errors import Code, StatusError, as_status
from pathways_plugin.common.specs import Attributes
from pathways_plugin.common.threads import Lazy
from pathways_plugin.compat import executables, profiler
from pathways_plugin.compat.shards import Shards

# How long a program that a callback started waits for devices that its own caller may be holding.
NESTED_PATIENCE_SECONDS = 10.0
# How long a program may go on with dummy values after a callback has failed.
RUNAWAY_SECONDS = 10.0
_POLL_SECONDS = 0.5
_OVERHEAD_BYTES = 2**18  # The memory that an executable takes beyond its code and its HLO.

_watched_launches = threads.Pool("launch", 256, threads.exit_process)


class LaunchLocks:
    """A lock for each local device, which a program on several devices holds while it starts.

    Any two programs then start in the same order on every device that they share, so their
    collectives cannot deadlock.
    """

    def __init__(self, devices: Iterable[int], one_at_a_time: bool) -> None:
        """With `one_at_a_time`, such a program takes every lock, and keeps them until it ends."""
        self.one_at_a_time = one_at_a_time
        self._locks = {device: threading.Lock() for device in devices}
        # Set while a program holds its locks although its launch has failed.
        self.runaway: StatusError | None = None
        self.on_runaway: Callable[[], object] = lambda: None

    def needed_by(self, devices: Iterable[int]) -> set[int]:
        return set(self._locks) if self.one_at_a_time else self._locks.keys() & devices

    @contextlib.contextmanager
    def holding(self, devices: Iterable[int], nested: bool = False) -> Iterator[None]:
        with contextlib.ExitStack() as held:
            for device in sorted(self.needed_by(devices)):
                self._acquire(self._locks[device], nested)
                held.callback(self._locks[device].release)
            yield

    def _acquire(self, lock: threading.Lock, nested: bool) -> None:
        start = time.monotonic()
        while not lock.acquire(timeout=_POLL_SECONDS):
            if self.runaway:
                raise as_status(self.runaway)
            if nested and time.monotonic() - start > NESTED_PATIENCE_SECONDS:
                raise StatusError(
                    Code.FAILED_PRECONDITION,
                    "A callback started a program on several devices, which are still held by the "
                    "program that called it. Compute with numpy there, or pass the value in.",
                )


class Program:
    def __init__(
        self,
        executable: executables.Executable,
        devices: tuple[int, ...],
        shards: Shards,
        locks: LaunchLocks,
        stubs: CallbackStubs | None,
        preparation: Callable[[executables.Compiled], Callable[[], None] | None] = lambda _: None,
    ) -> None:
        """`preparation` gives what has to be done before each launch, if it has collectives."""
        compiled = executables.Compiled(executable, devices)
        self.signature = compiled.signature
        self.estimated_bytes = _OVERHEAD_BYTES + compiled.text_bytes + self.signature.code_bytes
        self._executable = executable
        self._span_name = f"pathways.execute {self.signature.name}"
        self._can_serialize = compiled.can_serialize
        needs_locks = len(devices if stubs else shards.own(devices)) > 1
        self._on_cpu = any(map(shards.is_cpu, devices))
        self._locks, self._needs_locks = locks, needs_locks
        self.has_collectives = compiled.has_collectives
        self._prepare = preparation(compiled) if self.has_collectives else None
        self.has_callbacks = stubs is not None
        # A second copy with stubs of its own, since a nested launch may overlap any other.
        self.for_nested_launches: Lazy[Program] | None = None
        handlers = {spec: shards.result_handler(spec) for spec in set(self.signature.outputs)}
        self._handlers = [handlers[spec] for spec in self.signature.outputs]
        self._stubs, self._deferring_stubs = stubs, stubs if self.has_collectives else None
        runs_alone = locks.one_at_a_time and len(shards.own(devices)) > 1
        self._keeps_locks = runs_alone or self._deferring_stubs is not None

    def launch(self, arguments: list[Any], with_completion: bool, nested: bool) -> list[Any]:
        """Starts the program. This blocks when XLA runs it inline, or has too many in flight."""
        _span = profiler.is_tracing() and profiler.Span(self._span_name)  # Ends as we return.
        if nested and self.for_nested_launches:
            return self.for_nested_launches.get().launch(arguments, with_completion, nested)
        if not (self._stubs and self._stubs.posts):
            return self._start(arguments, with_completion, nested)
        # XLA does not tell a stub which execution calls it, so each has to end before the next.
        self._stubs.begin_execution()
        outputs = self._start(arguments, True, nested)
        outputs[-1].block_until_ready()
        outputs[-1].posted = self._stubs.last_posted
        return outputs if with_completion else outputs[:-1]

    def _start(self, arguments: list[Any], with_completion: bool, nested: bool) -> list[Any]:
        executable, handlers, stubs = self._executable, self._handlers, self._deferring_stubs
        if (runaway := self._locks.runaway) and not self._on_cpu:  # It would be queued behind it.
            raise as_status(runaway)
        if not self._needs_locks:
            if self._prepare:
                self._prepare()
            return executables.execute(executable, arguments, handlers, with_completion)
        with contextlib.ExitStack() as held:
            held.enter_context(self._locks.holding(self.signature.devices, nested))
            if self._prepare:
                self._prepare()
            if not self._keeps_locks:
                return executables.execute(executable, arguments, handlers, with_completion)

            def run_to_the_end() -> list[Any]:
                with stubs.failing_at_the_end() if stubs else contextlib.nullcontext():
                    outputs = executables.execute(executable, arguments, handlers, True)
                    outputs[-1].block_until_ready()
                return outputs if with_completion else outputs[:-1]

            return self._watched(run_to_the_end, stubs, held) if stubs else run_to_the_end()

    def _watched(
        self, run: Callable[[], list[Any]], stubs: CallbackStubs, held: contextlib.ExitStack
    ) -> list[Any]:
        """Runs it on another thread, which keeps the locks if dummy values do not end its loop."""
        locks, running = self._locks, concurrent.futures.Future[list[Any]]()

        def work() -> None:
            try:
                running.set_result(run())
            except Exception as error:
                running.set_exception(as_status(error))

        _watched_launches.submit(work)
        while not concurrent.futures.wait([running], _POLL_SECONDS).done:
            if failure := stubs.failure_older_than(RUNAWAY_SECONDS):
                locks.runaway = StatusError(
                    Code.FAILED_PRECONDITION,
                    f"The devices are held by {self.signature.name}, which has not ended since one "
                    "of its callbacks failed. XLA cannot stop it. Try again, and if this error "
                    "stays, restart this program, or the server if that has --single-process.",
                )
                held.callback(setattr, locks, "runaway", None)
                release = held.pop_all().close
                running.add_done_callback(lambda _: release())  # noqa: B023 (The loop ends here.)
                locks.on_runaway()
                raise as_status(failure)
        if error := running.exception():
            raise as_status(error)
        return running.result()

    def cost_analysis(self) -> Attributes:
        return dict(self._executable.cost_analysis())

    def text(self) -> str:
        return str(self._executable.get_hlo_text())

    def serialize(self) -> bytes | None:
        return bytes(self._executable.serialize()) if self._can_serialize else None
