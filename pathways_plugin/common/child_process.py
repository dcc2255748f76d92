"""Starts a child process that serves a private socket: an embedded server, or a link's near end.

parent_watch.py is the child's side, and describes what the two say to each other.
"""

import atexit
import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence

import pathways_plugin
from pathways_plugin.common import socket_folder, threads
from pathways_plugin.common.address import UnixAddress
from pathways_plugin.common.errors import SetupError
from pathways_plugin.common.parent_watch import EXITING, GROUP_SIGNALS, READY, SOCKET

_STOP_SECONDS = 3.0
_FINISH_SECONDS = 10.0
_READ_BYTES = 2**16
_SHARED_PACKAGES = "jax", "jaxlib", "numpy"  # A child has to use the very same.

# Runs a module of ours, on the path that `_import_path` gives.
_BOOTSTRAP = (
    "import json, runpy, sys; first, last = json.loads(sys.argv.pop(1)); "
    "first = [entry for entry in first if entry not in sys.path]; "
    "sys.path[:] = dict.fromkeys([*first, *sys.path, *last]); {}"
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
        # The child inherits this mask, so these signals cannot kill it before it has handlers.
        blocked = signal.pthread_sigmask(signal.SIG_BLOCK, GROUP_SIGNALS)
        try:
            self._folder = socket_folder.make(prefix(os.getpid()))
            self._socket, theirs = socket.socketpair()
            _in_use.add(self)
            with theirs:
                for end in (self._socket, theirs):  # Despite socket.setdefaulttimeout.
                    end.setblocking(True)
                self._process = subprocess.Popen(
                    [*python_command(module), self._folder, *arguments],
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
        received = b""
        try:
            meanwhile()
            while not received.endswith(READY) and (more := self._socket.recv(_READ_BYTES)):
                received += more
        except BaseException:  # Ctrl-C
            self._stop()
            raise
        output = received.removesuffix(READY).decode(errors="replace")
        if not received.endswith(READY):
            raise SetupError(f"{self._what} could not start{self._stop()}:\n{output.strip()}")
        if output and sys.stderr:
            sys.stderr.write(output)  # Such as what plain JAX would have said as it started.
        threads.start("pathways-reaper", self._reap, on_failure=threads.carry_on)
        return UnixAddress(os.path.join(self._folder, SOCKET))

    def release(self) -> None:
        _in_use.discard(self)
        self._socket.close()

    def finish(self) -> None:
        """As this process exits: waits while the child completes what was asked of it."""
        try:
            self._socket.settimeout(_FINISH_SECONDS)
            self._socket.sendall(EXITING)
            is_alive = bool(self._socket.recv(1))
        except OSError as error:
            is_alive = isinstance(error, TimeoutError)
        if not is_alive:
            shutil.rmtree(self._folder, ignore_errors=True)

    def _stop(self) -> str:
        """Gives its signal or exit status for an error message, unless that is just 0 or 1."""
        self.release()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_STOP_SECONDS)
        self._process.kill()  # It may be stuck inside XLA.
        if (code := self._reap()) < 0:
            return f" ({signal_name(-code)})"
        return f" (exit status {code})" * (code > 1)

    def _reap(self) -> int:
        if code := self._process.wait():  # A child that failed may not have cleaned up.
            shutil.rmtree(self._folder, ignore_errors=True)
        return code


def python_command(module: str, first: str = "") -> list[str]:
    """Runs one of our modules, named from the package's root, after the statement `first`."""
    code, path = _BOOTSTRAP.format(first and f"{first}; "), json.dumps(_import_path())
    return [sys.executable, "-P", "-c", code, path, f"pathways_plugin.{module}"]


def _import_path() -> tuple[list[str], list[str]]:
    """What goes before and after a new interpreter's own path, for it to find our packages where
    this process does. A launcher such as pex or Bazel may have put them on `sys.path`.

    Most go last, so that the program's own files shadow nothing that only a child imports.
    """
    entries = [os.path.abspath(entry) for entry in sys.path if entry and isinstance(entry, str)]
    homes = {
        os.path.dirname(folder)
        for name in _SHARED_PACKAGES
        for folder in getattr(sys.modules.get(name), "__path__", ())
    }
    ours = os.path.dirname(pathways_plugin.__path__[0])
    return [entry for entry in entries if entry in homes], [*entries, ours]


def signal_name(number: int) -> str:
    """Real-time signals have none."""
    return {known.value: known.name for known in signal.Signals}.get(number, f"signal {number}")


def prefix(pid: int) -> str:
    return f"pathways-{pid}-"


def _release_all() -> None:
    """Runs after a fork, whose copies of the sockets would otherwise keep the children alive."""
    for child in _in_use.copy():
        child.release()


class _AfterExitHandlers:
    """Finishes the children after every `atexit` handler, since those may still be using them.
    `atexit` drops its handlers only once it has run them all, so this destructor comes last."""

    def __call__(self) -> None:
        pass

    def __del__(self) -> None:
        for child in _in_use.copy():
            child.finish()


os.register_at_fork(after_in_child=_release_all)
atexit.register(_AfterExitHandlers())
