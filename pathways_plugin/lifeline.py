"""The inside of a helper process, which offers its parent a socket and ends when the parent does.

Its arguments are FOLDER, PARENT_PID and then its own. It has the parent's standard error on
descriptor 3, and a pipe on 1 and 2. What it writes to that pipe is its account of starting up.
Closing the pipe with the socket in place means that it is ready.
"""

import faulthandler
import os
import select
import shutil
import signal
import sys
import threading
from collections.abc import Callable
from typing import NoReturn

from pathways_plugin.errors import SetupError

SOCKET = "socket"
PARENT_STDERR = 3
_PARENT_POLL_SECONDS = 0.25
_PR_SET_PDEATHSIG = 1


class Lifeline:
    def __init__(self) -> None:
        self._folder, self._parent, self.arguments = sys.argv[1], int(sys.argv[2]), sys.argv[3:]
        # It takes its final name only when it serves, so whoever finds it can use it.
        self.socket_path = os.path.join(self._folder, "s")
        self.before_stopping: Callable[[], object] = lambda: None

    def run(self, start: Callable[["Lifeline"], None]) -> NoReturn:
        """`start` returns once it serves at `socket_path`, on other threads."""
        wakeups, writer = os.pipe()
        os.set_blocking(writer, False)
        signal.set_wakeup_fd(writer)
        faulthandler.enable()  # Or a crash in XLA would look like a closed socket and nothing more.
        for number in (signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
                signal.signal(number, lambda *_: self.stop())
        threading.Thread(target=self._stop_with_parent, name="parent", daemon=True).start()
        try:
            start(self)
        except SetupError as error:
            print(error, flush=True)
            self.stop(1)
        os.rename(self.socket_path, os.path.join(self._folder, SOCKET))
        sys.stdout.flush()
        os.dup2(PARENT_STDERR, 1)
        os.dup2(PARENT_STDERR, 2)
        while True:
            os.read(wakeups, 1)

    def stop(self, code: int = 0) -> NoReturn:
        self.before_stopping()
        shutil.rmtree(self._folder, ignore_errors=True)
        os._exit(code)

    def _stop_with_parent(self) -> None:
        """A pipe from the parent would stay open in its forks, and PR_SET_PDEATHSIG fires when the
        thread that started us ends. The parent's process id has neither fault."""
        try:
            exited = [os.pidfd_open(self._parent)]
        except (AttributeError, OSError):
            exited = []
        while os.getppid() == self._parent:
            if select.select(exited, [], [], None if exited else _PARENT_POLL_SECONDS)[0]:
                break
        self.stop()


def end_with_parent() -> None:
    """On Linux, kills this process when the thread that started it ends, even if it is frozen."""
    if sys.platform == "linux":
        import ctypes

        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
