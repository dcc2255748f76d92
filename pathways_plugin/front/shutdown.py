"""The ways in which `pathways serve` ends."""

import contextlib
import faulthandler
import os
import queue
import signal
import sys
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import wait  # Unlike `select`, it takes a descriptor over 1023.
from typing import TYPE_CHECKING, NoReturn

from absl import logging

from pathways_plugin.common import threads

if TYPE_CHECKING:
    from pathways_plugin.server.session import Server

_POLL_SECONDS = 0.02
_GOODBYE_SECONDS = 1.0


class Shutdown:
    def __init__(self, on_exit: contextlib.ExitStack) -> None:
        self._on_exit = on_exit
        self._signals = [signal.SIGTERM, signal.SIGINT]
        self._hangups = queue.SimpleQueue[int]()
        signal.signal(signal.SIGHUP, lambda number, frame: self._hangups.put(number))
        self._stopping = threading.RLock()
        faulthandler.enable()
        self._on_signals(lambda number: self.stop())

    def on_hangup(self, reload: Callable[[], None]) -> None:
        """Reloads at each SIGHUP, on a thread, so that a slow file holds up no other signal."""

        def reload_each_time() -> None:
            while self._hangups.get():
                reload()

        threads.start("reload", reload_each_time, on_failure=threads.exit_process)

    def wait(self, server: "Server", drain_seconds: float) -> NoReturn:
        """Serves until a signal comes. It reads them from a pipe, because Python runs handlers
        only in the main thread, and a signal that lands on another thread does not wake that."""
        signals, writer = os.pipe()
        os.set_blocking(writer, False)
        signal.set_wakeup_fd(writer)
        self._on_signals(lambda number: None)

        def next_signal(timeout: float | None) -> int | None:
            number = os.read(signals, 1)[0] if wait([signals], timeout) else None
            return number if number in self._signals else None

        def wait_for_sessions(seconds: float) -> None:
            deadline = time.monotonic() + seconds
            while is_busy() and time.monotonic() < deadline and not next_signal(_POLL_SECONDS):
                pass

        def is_busy() -> object:
            return server.sessions or (server.runs and server.runs.supervisors)

        while not (number := next_signal(None)):
            pass
        server.drain()
        if number == signal.SIGTERM and is_busy():
            logging.info("Waiting up to %g s for %d sessions.", drain_seconds, len(server.sessions))
            wait_for_sessions(drain_seconds)
        for session in server.sessions.copy().values():
            session.end("The server was shut down.")
        wait_for_sessions(_GOODBYE_SECONDS)
        self.stop()

    def _on_signals(self, handle: Callable[[int], None]) -> None:
        for number in self._signals:
            signal.signal(number, lambda number, frame: handle(number))

    def stop(self) -> NoReturn:
        with self._stopping, contextlib.suppress(OSError):
            self._on_exit.close()
            sys.stdout.flush()
        os._exit(0)  # A normal exit would wait for whatever XLA is compiling or running.
