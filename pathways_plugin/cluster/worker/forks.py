"""The supervisor's end of fork_server.py."""

import contextlib
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.connection import Connection
from typing import Any

import psutil

from pathways_plugin.common import child_process, threads

OnExit = Callable[[int, Any], None]  # Gets the exit status, and the fork's last word or "".

_STOP_SECONDS = 5.0


class Forks:
    """Use it from one thread. On Linux, every fork is killed when that thread ends."""

    def __init__(self, variables: Mapping[str, str]) -> None:
        self._environment = {**os.environ, **variables}
        self._server: subprocess.Popen[bytes] | None = None
        self._requests = socket.socket(socket.AF_UNIX)

    def start(self, task: object, descriptors: Sequence[int], on_exit: OnExit) -> "Fork":
        if not self._server or self._server.poll() is not None:
            self._start_server()
        ours, theirs = multiprocessing.Pipe()
        with theirs:
            socket.send_fds(self._requests, [b"\0"], [theirs.fileno(), *descriptors])
        return Fork(ours, task, on_exit)

    def close(self) -> None:
        """Kills the forks, and waits a while for them to be gone."""
        self._requests.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            if self._server:
                self._server.wait(_STOP_SECONDS)

    def _start_server(self) -> None:
        self._requests.close()
        self._requests, theirs = socket.socketpair()
        with theirs:
            self._server = subprocess.Popen(
                child_process.python_command("cluster.worker.fork_server"),
                stdin=theirs.fileno(),
                stdout=sys.stderr,  # Gloo prints there.
                start_new_session=True,  # Ctrl-C is for the supervisor.
                env=self._environment,
            )


class Fork:
    def __init__(self, pipe: Connection, task: object, on_exit: OnExit) -> None:
        self._pid, self._socket = 0, socket.socket(fileno=os.dup(pipe.fileno()))
        threads.start("process", self._follow, pipe, task, on_exit, on_failure=threads.exit_process)

    def is_frozen(self) -> bool:
        with contextlib.suppress(psutil.Error):
            return self._pid > 0 and psutil.Process(self._pid).status() == psutil.STATUS_STOPPED
        return False

    def kill(self) -> None:
        with contextlib.suppress(OSError):  # It has exited.
            self._socket.shutdown(socket.SHUT_WR)

    def __del__(self) -> None:
        self._socket.close()

    def _follow(self, pipe: Connection, task: object, on_exit: OnExit) -> None:
        status, last_word = -signal.SIGKILL, ""
        with pipe, contextlib.suppress(EOFError, OSError):  # The fork server has died.
            pipe.send(task)
            self._pid = pipe.recv()
            while not isinstance(message := pipe.recv(), int):
                last_word = message
            status = message
        on_exit(status, last_word)
