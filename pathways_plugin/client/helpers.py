"""Starts a helper process that serves a private socket. See lifeline.py for its side."""

import atexit
import contextlib
import fcntl
import os
import re
import shutil
import signal
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence

import pathways_plugin
from pathways_plugin.address import MAX_SOCKET_PATH_BYTES, UnixAddress
from pathways_plugin.errors import SetupError
from pathways_plugin.lifeline import PARENT_STDERR, SOCKET

_FOLDER_NAME_BYTES = 32

# The helper has to find this very package, without the rest of the program's path ahead of its own.
_BOOTSTRAP = (
    "import runpy, sys; sys.path.append(sys.argv.pop(1)); "
    "runpy.run_module(sys.argv.pop(1), run_name='__main__')"
)


class Helper:
    """It ends when this process does. The terminal's Ctrl-C does not reach it."""

    def __init__(
        self,
        what: str,
        module: str,
        arguments: Sequence[str],
        environment: Mapping[str, str] = os.environ,
        needs_terminal: bool = False,
    ) -> None:
        self._what, self._has_ended = what, False
        # One with the terminal has to put it back in order. Another may be deaf inside XLA.
        self._stop_signal = signal.SIGTERM if needs_terminal else signal.SIGKILL
        try:
            self.folder = tempfile.mkdtemp(prefix=prefix(os.getpid()), dir=temporary_folders()[0])
            command = [sys.executable, "-P", "-c", _BOOTSTRAP]
            command += [os.path.dirname(pathways_plugin.__path__[0]), f"pathways_plugin.{module}"]
            command += [self.folder, str(os.getpid()), *arguments]
            self._output, self.pid = _spawn(command, environment, needs_terminal)
        except OSError as error:
            raise SetupError(f"{what} could not start: {error}") from None

    def wait_until_ready(self, meanwhile: Callable[[], object] = lambda: None) -> UnixAddress:
        try:
            with open(self._output, errors="replace") as pipe:
                meanwhile()
                output = pipe.read()
        except BaseException:  # Ctrl-C
            self.stop()
            raise
        path = os.path.join(self.folder, SOCKET)
        if not os.path.exists(path):
            raise SetupError(f"{self._what} could not start{self._reap()}:\n{output.strip()}")
        if output and sys.stderr:
            sys.stderr.write(output)  # Such as what plain JAX would have said as it started.
        atexit.register(self._clean_up_if_dead)
        return UnixAddress(path)

    def stop(self) -> None:
        if not self._has_ended:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, self._stop_signal)
            self._reap()

    def _reap(self) -> str:
        self._has_ended = True
        try:
            code = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        except ChildProcessError:  # The program reaps its own children.
            code = 1
        shutil.rmtree(self.folder, ignore_errors=True)
        return (
            f" ({signal.Signals(-code).name})"
            if code < 0
            else f" (exit status {code})" * (code > 1)
        )

    def _clean_up_if_dead(self) -> None:
        """A live helper removes its folder itself, after JAX's own exit handlers have used it."""
        with contextlib.suppress(ChildProcessError):  # In a fork, it is not our child.
            if not self._has_ended and (os.waitpid(self.pid, os.WNOHANG)[0] or _is_dead(self.pid)):
                shutil.rmtree(self.folder, ignore_errors=True)


def _is_dead(pid: int) -> bool:
    """`waitpid` says so only once the last of its threads has gone."""
    with contextlib.suppress(OSError), open(f"/proc/{pid}/stat", "rb") as status:
        return status.read().rpartition(b") ")[2].startswith(b"Z")
    return False


def prefix(pid: int) -> str:
    return f"pathways-{pid}-"


def temporary_folders() -> list[str]:
    """Those in which a socket's path is short enough, and means nothing special to ssh."""
    room = MAX_SOCKET_PATH_BYTES - _FOLDER_NAME_BYTES - len(SOCKET)
    folders = dict.fromkeys([tempfile.gettempdir(), "/tmp"])
    return [f for f in folders if len(os.fsencode(f)) <= room and not re.search(r"[:%$\\]", f)]


def _spawn(
    command: list[str], environment: Mapping[str, str], needs_terminal: bool
) -> tuple[int, int]:
    with contextlib.ExitStack() as closing:
        reader, low_writer = os.pipe()
        # Above the descriptors that the child's are copied onto.
        writer = fcntl.fcntl(low_writer, fcntl.F_DUPFD_CLOEXEC, PARENT_STDERR + 1)
        closing.callback(os.close, low_writer)
        closing.callback(os.close, writer)
        actions = [
            (os.POSIX_SPAWN_DUP2, 2, PARENT_STDERR)
            if sys.__stderr__
            else (os.POSIX_SPAWN_OPEN, PARENT_STDERR, os.devnull, os.O_WRONLY, 0),
            (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0),
            (os.POSIX_SPAWN_DUP2, writer, 1),
            (os.POSIX_SPAWN_DUP2, writer, 2),
        ]
        pid = os.posix_spawn(
            command[0],
            command,
            environment,
            file_actions=actions,
            setsid=not needs_terminal,
            setsigmask=[signal.SIGINT] * needs_terminal,
        )
    return reader, pid
