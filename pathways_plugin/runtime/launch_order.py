"""One order for the programs that share devices."""

import contextlib
import threading
from collections.abc import Iterator, Sequence

from pathways_plugin.errors import Code, StatusError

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
