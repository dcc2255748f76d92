"""Tells when a session's programs have ended on this worker."""

import contextlib
from collections.abc import Callable

from pathways_plugin.common import threads
from pathways_plugin.common.errors import StatusError
from pathways_plugin.runtime.dispatcher import Array
from pathways_plugin.runtime.operations import Operation, OperationQueue

Devices = tuple[int, ...]


class InFlight:
    """Only the executor's thread may call its methods."""

    def __init__(self, queue: OperationQueue, pool: threads.Pool) -> None:
        self._queue, self._pool = queue, pool
        # Programs on the same devices end in order, so the last one's completion stands for all.
        self._last: dict[tuple[Devices, bool], Array] = {}

    def add(self, devices: Devices, nested: bool, completion: Array) -> None:
        self._last[devices, nested] = completion

    def when_ended(self, then: Callable[[], object]) -> None:
        """Calls back once those launched so far have ended."""
        completions = list(self._last.values())

        def wait() -> None:
            for completion in completions:
                with contextlib.suppress(RuntimeError, StatusError):  # Its readers get the error.
                    if completion.value is not None:
                        completion.value.block_until_ready()
            then()

        # Not `Dispatcher.when_ready`, which stops waiting at the first program that has failed.
        launched = Operation()
        launched.on_end = lambda error: self._pool.submit(wait)
        self._queue.submit(launched, (), [completion.operation for completion in completions])
        self._pool.submit(self._queue.run)
