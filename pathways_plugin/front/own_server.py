"""Where a user's own servers are on an `ssh://` host, and how one starts and exits.

They have their sockets in one private folder. There is a server for each installation and each
environment, since a running one cannot take on another's. Only the holder of a server's lock starts
it, opens a link to it, or lets it exit, so no program meets a server that is going.
"""

import contextlib
import fcntl
import hashlib
import itertools
import os
import pathlib
import re
import shutil
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator

import pathways_plugin
from pathways_plugin.common import child_process, config, socket_folder
from pathways_plugin.common.address import UnixAddress
from pathways_plugin.common.errors import SetupError

_NAMES_TO_TRY = 16  # Another account may have taken a folder's name.
# The variables that differ between two logins. With one that is missing here, each program would
# get a server of its own, which is only slower.
_OF_ONE_LOGIN = re.compile(
    "SSH_.*|.*SESSION.*|LC_.*|LANG|TERM|DISPLAY|KRB5CCNAME|REMOTEHOST|XDG_RUNTIME_DIR|SHLVL|_"
)
_PACKAGES = re.compile(r"(jax|libtpu|pathways).*\.dist-info")
_POLL_SECONDS = 0.25


def socket_path(command: str) -> pathlib.Path:
    """`command` stands for the client's PATHWAYS_SSH_COMMAND."""
    settings = sorted(item for item in os.environ.items() if not _OF_ONE_LOGIN.fullmatch(item[0]))
    folders = filter(os.path.isdir, sys.path)
    packages = sorted(n for f in folders for n in os.listdir(f) if _PACKAGES.fullmatch(n))
    installed = pathways_plugin.__file__, os.stat(pathways_plugin.__file__).st_mtime_ns
    return _folder() / _short_name(command, settings, packages, sys.executable, installed)


def others(own: pathlib.Path) -> list[pathlib.Path]:
    return [path for path in own.parent.glob("*") if path != own and path.is_socket()]


@contextlib.contextmanager
def locked(path: pathlib.Path) -> Iterator[None]:
    """Each server's lock is one byte of a single file, so that none is left behind."""
    with open(path.with_name("lock"), "a") as lock:
        fcntl.lockf(lock, fcntl.LOCK_EX, 1, int(path.name, 16))
        yield


def start(path: pathlib.Path) -> None:
    """Returns once it is ready. It is a daemon, so that it outlives any one ssh."""
    flags = ["--own", "--listen", str(UnixAddress(str(path))), "--allow-python"]
    flags += ["--link-timeout", str(config.LINK_TIMEOUTS[1])]  # Each client has its own.
    with open(log_of(path), "w+") as log:
        server = subprocess.Popen(
            [*child_process.python_command("__main__"), "serve", *flags],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=log,
            env={"CUDA_DEVICE_ORDER": "PCI_BUS_ID", **os.environ},  # As nvidia-smi numbers them.
            close_fds=False,  # It inherits the lock that keeps its installation from being removed.
            start_new_session=True,
        )
        assert server.stdout
        is_ready = any(config.TARGET.encode() in line for line in server.stdout)
    with open(log_of(path), "rb") as said:
        shutil.copyfileobj(said, sys.stderr.buffer)
    sys.stderr.flush()
    if not is_ready:
        raise SetupError(f"The server did not start. It exited with {server.wait()}.")


def log_of(path: pathlib.Path) -> pathlib.Path:
    return path.with_suffix(".log")


def exit_when_idle(
    path: pathlib.Path, seconds: float, is_used: Callable[[], object], stop: Callable[[], object]
) -> None:
    last_used = time.monotonic()
    while True:
        time.sleep(_POLL_SECONDS)
        if is_used():
            last_used = time.monotonic()
        elif time.monotonic() - last_used >= seconds:
            with contextlib.suppress(FileNotFoundError), locked(path):  # It is being restored.
                if not is_used():
                    stop()


class SessionNumbers(Iterator[int]):
    """Numbers above `last` that none of the user's other servers gives, so that `pathways kill`
    needs no more. The counter is the length of a file, as appending is atomic."""

    def __init__(self, folder: pathlib.Path, last: int) -> None:
        self._file, self._last, self._lock = folder / "sessions", last, threading.Lock()

    def __next__(self) -> int:
        with self._lock:
            self._last += 1
            with contextlib.suppress(OSError), open(self._file, "ab", buffering=0) as counter:
                counter.write(b"." * max(self._last - counter.tell(), 1))
                self._last = max(self._last, counter.tell())
            return self._last


def _folder() -> pathlib.Path:
    """Its name depends on the machine too, as machines may share their temporary folder."""
    problem = "its path is too long for a socket"
    for parent, index in itertools.product(socket_folder.parents(), range(_NAMES_TO_TRY)):
        name = _short_name(os.getuid(), os.uname().nodename, index)[:8]
        try:
            (folder := pathlib.Path(parent, f"pathways-ssh-{name}")).mkdir(0o700, exist_ok=True)
            if socket_folder.is_private(folder):
                with locked(folder / "0"):  # It raises if the disk has no locks.
                    return folder
        except OSError as error:
            problem = str(error)
    raise SetupError(
        f"No temporary folder can hold the server's socket: {problem}. Set TMPDIR for "
        "non-interactive shells there, to a folder on a local disk."
    )


def _short_name(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:12]
