"""Gives a connection a new reading thread when its old one is kept busy."""

import contextlib
import threading
import time
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pathways_plugin.server.transport.connection import Connection

# A connection goes unread for at most two ticks.
_TICK_SECONDS = 0.005
_QUIET_TICKS_BEFORE_SLEEP = 20


class Watchdog:
    def __init__(self) -> None:
        self.connections: set[Connection] = set()
        self.forget = self.connections.discard
        self._needed = threading.Event()
        threading.Thread(target=self._watch, name="watchdog", daemon=True).start()

    def wake(self) -> None:
        if not self._needed.is_set():
            self._needed.set()

    def _watch(self) -> None:
        while self._needed.wait():
            self._tick_until_quiet()
            self._needed.clear()
            if any(connection.baton for connection in self.connections.copy()):
                self._needed.set()

    def _tick_until_quiet(self) -> None:
        seen: dict[Connection, list[None]] = {}
        quiet = 0
        while quiet < _QUIET_TICKS_BEFORE_SLEEP:
            time.sleep(_TICK_SECONDS)
            quiet += 1
            before, seen = seen, {c: c.baton for c in self.connections.copy()}
            for connection, baton in seen.items():
                if before.get(connection) is not baton:
                    quiet = 0
                elif baton:
                    with contextlib.suppress(RuntimeError):  # Out of threads, until the next tick.
                        connection.relieve(baton)
