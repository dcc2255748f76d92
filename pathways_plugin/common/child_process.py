"""Starts a helper process that serves a private socket. See lifeline.py for its side."""

import atexit
import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping, Sequence

import pathways_plugin
from pathways_plugin.common import socket_folder
from pathways_plugin.common.address import UnixAddress
from pathways_plugin.common.errors import SetupError
from pathways_plugin.common.parent_watch import EXITING, JOB_SIGNALS, READY, SOCKET

_STOP_SECONDS = 3.0
_FINISH_SECONDS = 10.0
_READ_BYTES = 2**16

# The helper has to find this very package, without the rest of the program's path ahead of its own.
_BOOTSTRAP = (
    "import runpy, sys; sys.path.append(sys.argv.pop(1)); "
    "runpy.run_module(sys.argv.pop(1), run_name='__main__')"
)

_in_use: set["ChildProcess"] = set()


class ChildProcess:
    """It ends when this process does, or at `release`, once no other process is using it."""

    def __init__(
        self,
        what: str,
        module: str,
        arguments: Sequence[str],
        environment: Mapping[str, str] = os.environ,
        needs_terminal: bool = False,
    ) -> None:
        self._what = what
        # Until the helper has handlers of its own, a signal to the whole job has to wait.
        blocked = signal.pthread_sigmask(signal.SIG_BLOCK, JOB_SIGNALS)
        try:
            self._folder = socket_folder.make(prefix(os.getpid()))
            self._lifeline, theirs = socket.socketpair()
            _in_use.add(self)
            command = [sys.executable, "-P", "-c", _BOOTSTRAP]
            command += [os.path.dirname(pathways_plugin.__path__[0]), f"pathways_plugin.{module}"]
            with theirs:
                for end in (self._lifeline, theirs):  # Despite socket.setdefaulttimeout.
                    end.setblocking(True)
                self._process = subprocess.Popen(
                    [*command, self._folder, *arguments],
                    env=environment,
                    stdin=theirs.fileno(),
                    stdout=None if sys.__stdout__ else subprocess.DEVNULL,
                    stderr=None if sys.__stderr__ else subprocess.DEVNULL,
                    start_new_session=not needs_terminal,
                )
        except OSError as error:
            raise SetupError(f"{what} could not start: {error}") from None
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
        self.pid = self._process.pid

    def wait_until_ready(self, meanwhile: Callable[[], object] = lambda: None) -> UnixAddress:
        said = b""
        try:
            meanwhile()
            while not said.endswith(READY) and (more := self._lifeline.recv(_READ_BYTES)):
                said += more
        except BaseException:  # Ctrl-C
            self._stop()
            raise
        output = said.removesuffix(READY).decode(errors="replace")
        if not said.endswith(READY):
            raise SetupError(f"{self._what} could not start{self._stop()}:\n{output.strip()}")
        if output and sys.stderr:
            sys.stderr.write(output)  # Such as what plain JAX would have said as it started.
        threading.Thread(target=self._reap, name="pathways-helper", daemon=True).start()
        return UnixAddress(os.path.join(self._folder, SOCKET))

    def release(self) -> None:
        _in_use.discard(self)
        self._lifeline.close()

    def finish(self) -> None:
        """As this process exits: waits while the helper completes what was asked of it."""
        try:
            self._lifeline.settimeout(_FINISH_SECONDS)
            self._lifeline.sendall(EXITING)
            is_alive = bool(self._lifeline.recv(1))
        except OSError as error:
            is_alive = isinstance(error, TimeoutError)
        if not is_alive:
            shutil.rmtree(self._folder, ignore_errors=True)

    def _stop(self) -> str:
        """Gives the way in which it ended, if that says anything."""
        self.release()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_STOP_SECONDS)
        self._process.kill()  # It may be deaf inside XLA.
        if (code := self._reap()) < 0:
            return f" ({signal.Signals(-code).name})"
        return f" (exit status {code})" * (code > 1)

    def _reap(self) -> int:
        if code := self._process.wait():  # Then it may not have cleaned up.
            shutil.rmtree(self._folder, ignore_errors=True)
        return code


def prefix(pid: int) -> str:
    return f"pathways-{pid}-"


def _release_all() -> None:
    """In a fork, which would otherwise keep its parent's helpers alive."""
    for helper in _in_use.copy():
        helper.release()


class _AfterExitHandlers:
    """The program's exit handlers, and JAX's, may still use a helper. `atexit` drops its handlers
    only after it has run them all, so this one's destructor comes last."""

    def __call__(self) -> None:
        pass

    def __del__(self) -> None:
        for helper in _in_use.copy():
            helper.finish()


os.register_at_fork(after_in_child=_release_all)
atexit.register(_AfterExitHandlers())
