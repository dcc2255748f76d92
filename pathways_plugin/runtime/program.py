"""A compiled program on this machine's devices."""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import Any

from pathways_plugin.callbacks.stubs import CallbackStubs
from pathways_plugin.common.errors import Code, StatusError
from pathways_plugin.common.specs import Attributes
from pathways_plugin.compat import executables, profiler
from pathways_plugin.compat.shards import Shards

# What an executable takes beyond its code and its HLO.
_OVERHEAD_BYTES = 2**18


class Program:
    def __init__(
        self,
        executable: executables.Executable,
        devices: tuple[int, ...],
        shards: Shards,
        launch_locks: list[threading.Lock],
        stubs: CallbackStubs | None,
        one_at_a_time: bool,
    ) -> None:
        """With `one_at_a_time`, a launch on several devices lasts until the program has ended."""
        compiled = executables.Compiled(executable, devices)
        self.signature = compiled.signature
        self.estimated_bytes = _OVERHEAD_BYTES + compiled.text_bytes + self.signature.code_bytes
        self._executable = executable
        self._span_name = f"pathways.execute {self.signature.name}"
        self._can_serialize = compiled.can_serialize
        self._launch_locks = launch_locks if len(devices) > 1 else None
        self.has_collectives = len(devices) > 1 and compiled.has_collectives
        self.has_callbacks = stubs is not None
        handlers = {spec: shards.result_handler(spec) for spec in set(self.signature.outputs)}
        self._handlers = [handlers[spec] for spec in self.signature.outputs]
        self._stubs = stubs if self.has_collectives else None
        self._waits = (one_at_a_time and len(shards.own(devices)) > 1) or self._stubs is not None

    def launch(self, arguments: list[Any], with_completion: bool, nested: bool) -> list[Any]:
        """Starts the program. This blocks when XLA runs it inline, or has too many in flight."""
        _span = profiler.is_tracing() and profiler.Span(self._span_name)
        if self._launch_locks is None:
            return executables.execute(self._executable, arguments, self._handlers, with_completion)
        with holding(self._launch_locks, nested):
            if not self._waits:
                return executables.execute(
                    self._executable, arguments, self._handlers, with_completion
                )
            with self._stubs.failing_at_the_end() if self._stubs else contextlib.nullcontext():
                outputs = executables.execute(self._executable, arguments, self._handlers, True)
                outputs[-1].block_until_ready()
            return outputs if with_completion else outputs[:-1]

    def cost_analysis(self) -> Attributes:
        return dict(self._executable.cost_analysis())

    def text(self) -> str:
        return str(self._executable.get_hlo_text())

    def serialize(self) -> bytes | None:
        return bytes(self._executable.serialize()) if self._can_serialize else None


# How long a program that a callback started waits for devices that its own caller may be holding.
NESTED_PATIENCE_SECONDS = 10.0


@contextlib.contextmanager
def holding(locks: Sequence[threading.Lock], nested: bool = False) -> Iterator[None]:
    """Hold a program's device locks, in the order of their ids, while it starts.

    Any two programs then start in the same order on every device that they share, so their
    collectives cannot wait for each other.
    """
    with contextlib.ExitStack() as held:
        for lock in locks:
            if not lock.acquire(timeout=NESTED_PATIENCE_SECONDS if nested else -1):
                raise StatusError(
                    Code.FAILED_PRECONDITION,
                    "A callback started a program on several devices, which are still held by the "
                    "program that called it. Compute with numpy there, or pass the value in.",
                )
            held.callback(lock.release)
        yield
