"""One thread that reads many connections, for a head's workers. Those could be thousands."""

import collections
import functools
import selectors
from collections.abc import Callable
from typing import Any

from pathways_plugin.common import threads
from pathways_plugin.rpc.watchdog import Reader, Watchdog


class Poller:
    def __init__(self) -> None:
        self._selector = selectors.DefaultSelector()
        self._ready = collections.deque[Callable[[], None]]()
        # The work that a connection's handlers queue can keep the thread.
        self._reader = Reader(watchdog := Watchdog(), self._serve, threads.exit_process)
        watchdog.readers.add(self._reader)
        threads.start("poller", self._serve, on_failure=threads.exit_process)

    def when_readable(self, sock: Any, read: Callable[[], None]) -> None:
        """Calls back once."""
        self._selector.register(sock, selectors.EVENT_READ, read)

    def _serve(self) -> None:
        while True:
            if not self._ready:
                for key, _ in self._selector.select():
                    self._ready.append(self._selector.unregister(key.fileobj).data)
            elif not self._reader.do([self._ready.popleft()]):
                return


@functools.cache
def shared() -> Poller:
    return Poller()
