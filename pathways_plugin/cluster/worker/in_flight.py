"""Tells when a session's programs have ended on this worker, even after the session has closed."""

import contextlib
from collections.abc import Callable

from pathways_plugin.common import threads
from pathways_plugin.common.errors import StatusError
from pathways_plugin.runtime.dispatcher import Array
from pathways_plugin.runtime.operations import Operation, OperationQueue

Devices = tuple[int, ...]


class InFlight:
    """It belongs to the executor's thread."""

    def __init__(self, queue: OperationQueue, pool: threads.Pool) -> None:
        self._queue, self._pool = queue, pool
        # Programs on the same devices end in order, so the last one's completion stands for all.
        self._last: dict[tuple[Devices, bool], Array] = {}

    def add(self, devices: Devices, nested: bool, completion: Array) -> None:
        self._last[devices, nested] = completion

    def when_ended(self, devices: Devices | None, then: Callable[[], object]) -> None:
        """Calls back once those launched so far have ended: on those devices, or on any."""
        completions = [last for (on, _), last in self._last.items() if devices in (None, on)]

        def wait() -> None:
            for completion in completions:
                with contextlib.suppress(RuntimeError, StatusError):  # Its readers get the error.
                    if completion.value is not None:
                        completion.value.block_until_ready()
            then()

        # Not `Dispatcher.when_ready`, which gives up as the session closes.
        launched = Operation()
        launched.on_end = lambda error: self._pool.submit(wait)
        self._queue.submit(launched, (), [completion.operation for completion in completions])
        self._pool.submit(self._queue.run)
