"""Keeps a `pathways worker` running, with back-off."""

import contextlib
import subprocess
import threading
import time
from collections.abc import Mapping, Sequence

from absl import logging

from pathways_plugin.common import child_process, threads

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.5, 30.0
_HEALTHY_SECONDS = 10.0  # After a run this long, the back-off starts from the beginning.


def command(*arguments: str) -> list[str]:
    """The command line of a `pathways` that is killed when the thread that started it ends."""
    first = "from pathways_plugin.common.parent_watch import end_with_parent; end_with_parent()"
    return [*child_process.python_command("__main__", first), *arguments]


class Restarter:
    def __init__(self, arguments: Sequence[str], environment: Mapping[str, str]) -> None:
        self._arguments, self._environment = arguments, environment
        self._lock, self._stopped = threading.Lock(), threading.Event()
        self.exits = 0
        self._process = self._start()
        threads.start("restarts", self._keep_running, on_failure=threads.exit_process)

    def kill_if_it_is(self, pid: int) -> None:
        """Kills a worker that the head has given up, since a frozen one will not exit by itself."""
        if (process := self._process).pid == pid:
            process.kill()

    def stop(self) -> None:
        with self._lock:
            self._stopped.set()
            self._process.kill()  # Its device processes go with it.
        self._process.wait()

    def _start(self) -> "subprocess.Popen[bytes]":
        return subprocess.Popen(
            command("worker", *self._arguments),
            env=self._environment,
            stdin=subprocess.DEVNULL,
            start_new_session=True,  # Ctrl-C is for the head, which stops its sessions first.
        )

    def _keep_running(self) -> None:
        pause = _FIRST_PAUSE_SECONDS
        while True:
            started = time.monotonic()
            self._process.wait()
            self.exits += 1
            if time.monotonic() - started > _HEALTHY_SECONDS:
                pause = _FIRST_PAUSE_SECONDS
            if self._stopped.wait(pause):
                return
            logging.info("Starting a worker again after %g s.", pause)
            pause = min(pause * 2, _LONGEST_PAUSE_SECONDS)
            with self._lock, contextlib.suppress(OSError):  # Out of processes, until the next try.
                if not self._stopped.is_set():
                    self._process = self._start()
