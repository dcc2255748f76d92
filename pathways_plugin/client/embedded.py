"""Starts this program's private server, or finds the one that a parent process started."""

import atexit
import contextlib
import fcntl
import glob
import json
import os
import pathlib
import shutil
import signal
import socket
import sys
import tempfile
from collections.abc import Callable, Iterator

import pathways_plugin
from pathways_plugin import config, peer_memory
from pathways_plugin.address import MAX_SOCKET_PATH_BYTES, UnixAddress
from pathways_plugin.errors import SetupError

_SOCKET, _SETTINGS = "socket", "settings.json"
_FOLDER_NAME_BYTES = 32
_CLIENT_STDERR = 3

# The server has to find this very package, without the rest of the program's path ahead of its own.
_BOOTSTRAP = (
    "import runpy, sys; sys.path.append(sys.argv.pop(1)); "
    "runpy.run_module('pathways_plugin.server.embedded', run_name='__main__')"
)


def find(cpu_devices: int) -> UnixAddress | None:
    """The server of this process or of an ancestor, unless this process asks for other devices."""
    wanted = _settings(cpu_devices).items()
    for pid in _lineage():
        for base in _temporary_folders():
            for folder in pathlib.Path(base).glob(f"{glob.escape(_prefix(pid))}*"):
                with (
                    contextlib.suppress(OSError, ValueError),
                    socket.socket(socket.AF_UNIX) as probe,
                ):
                    stat = folder.lstat()
                    private = stat.st_uid == os.getuid() and stat.st_mode & 0o777 == 0o700
                    if private and wanted <= json.loads((folder / _SETTINGS).read_text()).items():
                        probe.connect(str(folder / _SOCKET))
                        return UnixAddress(str(folder / _SOCKET))
    return None


def start(cpu_devices: int, cache_folder: str, meanwhile: Callable[[], object]) -> UnixAddress:
    """Waits until a new server is ready. It ends when this process does."""
    try:
        folder = tempfile.mkdtemp(prefix=_prefix(os.getpid()), dir=_temporary_folders()[0])
        pathlib.Path(folder, _SETTINGS).write_text(json.dumps(_settings(cpu_devices)))
        output_pipe, pid = _spawn(folder, cpu_devices, cache_folder)
    except OSError as error:
        raise SetupError(f"The embedded server could not start: {error}") from None
    peer_memory.allow_child(pid)
    try:
        with open(output_pipe, errors="replace") as pipe:
            meanwhile()
            output = pipe.read()
    except BaseException:  # Ctrl-C
        os.kill(pid, signal.SIGKILL)
        _reap(pid, folder)
        raise
    path = os.path.join(folder, _SOCKET)
    if not os.path.exists(path):
        ending = _reap(pid, folder)
        raise SetupError(f"The embedded server could not start ({ending}):\n{output.strip()}")
    if output and sys.stderr:
        sys.stderr.write(output)  # Whatever plain JAX would have said as it started.
    atexit.register(_clean_up_if_dead, pid, folder)
    return UnixAddress(path)


def _reap(pid: int, folder: str) -> str:
    try:
        code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    except ChildProcessError:  # The program reaps its own children.
        code = 1
    shutil.rmtree(folder, ignore_errors=True)
    return f"exit status {code}" if code >= 0 else signal.Signals(-code).name


def _clean_up_if_dead(pid: int, folder: str) -> None:
    """A live server removes its folder itself, after JAX's own exit handlers have used it."""
    with contextlib.suppress(ChildProcessError):  # In a fork, it is not our child.
        if os.waitpid(pid, os.WNOHANG)[0]:
            shutil.rmtree(folder, ignore_errors=True)


def _spawn(folder: str, cpu_devices: int, cache_folder: str) -> tuple[int, int]:
    package_parent = os.path.dirname(pathways_plugin.__path__[0])
    command = [sys.executable, "-P", "-c", _BOOTSTRAP, package_parent]
    command += [cache_folder, folder, str(os.getpid()), str(cpu_devices)]
    environment = {k: v for k, v in os.environ.items() if k not in ("JAX_PLATFORMS", config.TARGET)}
    if config.preloaded_modules():  # They are the program's own, so they are on its path.
        environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
    with contextlib.ExitStack() as closing:
        reader, low_writer = os.pipe()
        # Above the descriptors that the child's are copied onto.
        writer = fcntl.fcntl(low_writer, fcntl.F_DUPFD_CLOEXEC, _CLIENT_STDERR + 1)
        closing.callback(os.close, low_writer)
        closing.callback(os.close, writer)
        actions = [
            (os.POSIX_SPAWN_DUP2, 2, _CLIENT_STDERR)
            if sys.__stderr__
            else (os.POSIX_SPAWN_OPEN, _CLIENT_STDERR, os.devnull, os.O_WRONLY, 0),
            (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0),
            (os.POSIX_SPAWN_DUP2, writer, 1),
            (os.POSIX_SPAWN_DUP2, writer, 2),
        ]
        # Its own session keeps the terminal's Ctrl-C away from it.
        pid = os.posix_spawn(command[0], command, environment, file_actions=actions, setsid=True)
    return reader, pid


def _settings(cpu_devices: int) -> dict[str, str]:
    count = {"cpu_devices": str(cpu_devices)} if cpu_devices >= 0 else {}
    return {**config.device_variables(), **count}


def _prefix(pid: int) -> str:
    return f"pathways-{pid}-"


def _temporary_folders() -> list[str]:
    """Those in which a socket's path is short enough."""
    room = MAX_SOCKET_PATH_BYTES - _FOLDER_NAME_BYTES - len(_SOCKET)
    folders = dict.fromkeys([tempfile.gettempdir(), "/tmp"])
    return [folder for folder in folders if len(os.fsencode(folder)) <= room]


def _lineage() -> Iterator[int]:
    yield os.getpid()
    pid = os.getppid()
    while pid > 0:
        yield pid
        try:
            stat = pathlib.Path(f"/proc/{pid}/stat").read_bytes()
        except OSError:  # Without /proc, only the parent is known.
            return
        pid = int(stat.rpartition(b")")[2].split()[1])
