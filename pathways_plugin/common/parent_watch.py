"""The main loop of a child process (child_process.py), which ends when its parent program does.

Its arguments are FOLDER and then its own. Its standard input is a socket to that program:

  * The child writes whatever it prints while it starts, and then READY.
  * The program writes EXITING as it exits, and waits for a byte while the child finishes its work.
  * The end of the stream means that the program is gone, or has no more use for the child.
"""

import contextlib
import faulthandler
import os
import shutil
import signal
import socket
import sys
import time
from collections.abc import Callable
from typing import NoReturn

from pathways_plugin.common import socket_folder, threads
from pathways_plugin.common.errors import SetupError

SOCKET = "socket"
SETTINGS = "settings.json"  # Beside an embedded server's socket, for processes that might share it.
READY, EXITING = b"\0", b"x"

# What terminals and schedulers send to a whole group of processes. The child outlives them, as the
# program may need it to save a checkpoint first.
GROUP_SIGNALS = (
    *(signal.SIGINT, signal.SIGQUIT, signal.SIGHUP, signal.SIGTERM),
    *(signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU, signal.SIGALRM),
)

_POLL_SECONDS = 0.01
_SHARED_POLL_SECONDS = 0.2
_PR_SET_PDEATHSIG = 1


class ParentWatch:
    """The function that is given to `run` may replace the hooks that the constructor sets."""

    def __init__(self) -> None:
        self.folder, self.arguments = sys.argv[1], sys.argv[2:]
        self.socket_path = os.path.join(self.folder, SOCKET)
        # Serves at `socket_path` again, after a cleaner of temporary files has removed it.
        self.listen_again: Callable[[], object] | None = None
        # How many programs are using the child, its own included.
        self.count_users: Callable[[], int] = lambda: 0
        # Completes what the program asked for. The child has to go on serving afterwards.
        self.finish_work: Callable[[], object] = lambda: None
        self.before_stopping: Callable[[], object] = lambda: None
        self._program = socket.socket(fileno=os.dup(0))
        self._stdout, self.stderr = os.dup(1), os.dup(2)
        self._stop_keeping_folder: Callable[[], object] = lambda: None

    def run(self, start: Callable[["ParentWatch"], object]) -> NoReturn:
        """`start` has to return once other threads are serving at `socket_path`."""
        _outlive_group_signals()
        faulthandler.enable()  # Or a crash in XLA would look like a closed socket and nothing more.
        _redirect(self._program.fileno(), 1, 2)
        _silence(0)
        watcher = threads.start("parent-watch", self._watch_program, on_failure=threads.carry_on)
        try:
            start(self)
        except SetupError as error:
            print(error, flush=True)
            self.stop(1)
        self._keep_folder()
        sys.stdout.flush()
        _redirect(self._stdout, 1)
        _redirect(self.stderr, 2)
        with contextlib.suppress(OSError):  # The watcher deals with a program that has gone.
            self._program.sendall(READY)
        watcher.join()  # It ends the process itself, so this returns only if it died.
        self.stop(1)

    def stop(self, code: int = 0) -> NoReturn:
        try:
            self._remove_folder()
            self.before_stopping()
        finally:
            os._exit(code)  # A normal exit would wait for whatever XLA is compiling or running.

    def _keep_folder(self) -> None:
        self._stop_keeping_folder()
        self._stop_keeping_folder = socket_folder.keep(self.socket_path, self.listen_again)

    def _remove_folder(self) -> None:
        self._stop_keeping_folder()
        shutil.rmtree(self.folder, ignore_errors=True)

    def _watch_program(self) -> None:
        with contextlib.suppress(OSError):
            while self._program.recv(1) == EXITING:
                if self.count_users() <= 1:
                    self.finish_work()
                    self._remove_folder()
                self._program.sendall(EXITING)
        if not self._falls_idle_within(_SHARED_POLL_SECONDS):
            # Another program is still using this server. Close the parent's output, or a pipe's
            # reader would wait until this server exits.
            _silence(1, 2, self._stdout, self.stderr)
            self._keep_folder()  # The folder is gone if that program joined during the exit.
            while self.count_users():
                time.sleep(_SHARED_POLL_SECONDS)
        self.stop()

    def _falls_idle_within(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while self.count_users() and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        return not self.count_users()


def _outlive_group_signals() -> None:
    """Sets empty handlers, since processes that colocated code starts would inherit SIG_IGN."""
    before = {number: signal.signal(number, lambda *_: None) for number in GROUP_SIGNALS}
    for number in GROUP_SIGNALS:
        signal.siginterrupt(number, False)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, GROUP_SIGNALS)  # They were blocked until now.
    os.register_at_fork(after_in_child=lambda: [signal.signal(*pair) for pair in before.items()])


def _redirect(target: int, *descriptors: int) -> None:
    for descriptor in descriptors:
        os.dup2(target, descriptor, inheritable=descriptor <= 2)


def _silence(*descriptors: int) -> None:
    with open(os.devnull, "r+b") as nothing:
        _redirect(nothing.fileno(), *descriptors)


def end_with_parent() -> None:
    """On Linux, kills this process when the thread that started it ends, even if it is frozen."""
    if sys.platform == "linux":
        import ctypes

        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
