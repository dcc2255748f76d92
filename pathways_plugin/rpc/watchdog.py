"""Lets a thread that reads a socket also do the work that it has read, which may block.

Handing work over to another thread costs more than a small program does. But XLA may keep a thread
for any length of time, without saying so beforehand. So while the reader works, it leaves a baton.
If the baton lies there too long, the watchdog starts a new thread that takes it and goes on
reading, and the old thread ends when its work does.
"""

import contextlib
import threading
import time
from collections.abc import Callable, Iterable

from pathways_plugin.common import threads

_TICK_SECONDS = 0.005  # A socket goes unread for at most two.
_QUIET_TICKS_BEFORE_SLEEP = 20


class Reader:
    def __init__(
        self, watchdog: "Watchdog | None", read: Callable[[], None], on_failure: threads.OnFailure
    ) -> None:
        """`read` is the loop that a new thread enters."""
        self.baton: list[None] = []
        self._watchdog, self._read, self._on_failure = watchdog, read, on_failure

    def do(self, work: Iterable[Callable[[], object]]) -> bool:
        """False if another thread has taken over the reading."""
        self.baton = baton = [None]
        if self._watchdog:
            self._watchdog.wake()
        for run in work:
            run()
        return _take(baton)

    def replace(self, baton: list[None]) -> None:
        """Starts another reading thread. If that fails, the baton stays for the next try."""

        def take_over() -> None:
            if _take(baton):
                self._read()

        threads.start("connection", take_over, on_failure=self._on_failure)


def _take(baton: list[None]) -> bool:
    """Of two threads that try at once, exactly one succeeds."""
    try:
        baton.pop()
    except IndexError:
        return False
    return True


class Watchdog:
    """Replaces a reader that is kept busy. It sleeps while none
    has work, so that an idle server uses no CPU."""

    def __init__(self) -> None:
        self.readers: set[Reader] = set()
        self._needed = threading.Event()
        threads.start("watchdog", self._watch, on_failure=threads.exit_process)

    def wake(self) -> None:
        if not self._needed.is_set():
            self._needed.set()

    def _watch(self) -> None:
        while self._needed.wait():
            self._tick_until_quiet()
            self._needed.clear()
            if any(reader.baton for reader in self.readers.copy()):
                self._needed.set()

    def _tick_until_quiet(self) -> None:
        seen: dict[Reader, list[None]] = {}
        quiet = 0
        while quiet < _QUIET_TICKS_BEFORE_SLEEP:
            time.sleep(_TICK_SECONDS)
            quiet += 1
            before, seen = seen, {r: r.baton for r in self.readers.copy()}
            for reader, baton in seen.items():
                if before.get(reader) is not baton:
                    quiet = 0
                elif baton:
                    with contextlib.suppress(RuntimeError):  # Out of threads, until the next tick.
                        reader.replace(baton)
