"""A private temporary folder for a Unix socket, which has to last as long as a long run does."""

import contextlib
import os
import pathlib
import re
import tempfile
import threading
import time
from collections.abc import Callable

from pathways_plugin.common import threads
from pathways_plugin.common.address import MAX_SOCKET_PATH_BYTES
from pathways_plugin.common.errors import SetupError

_NAME_BYTES = 38  # The length of the folder's name and its socket's together.
_CHECK_SECONDS = 0.2
_TOUCH_SECONDS = 60.0
_REPAIR_SECONDS = 2.0


def make(prefix: str) -> str:
    return tempfile.mkdtemp(prefix=prefix, dir=parents()[0])


def parents() -> list[str]:
    """The temporary folders in which a socket's path is short, and means nothing special to ssh."""
    room = MAX_SOCKET_PATH_BYTES - _NAME_BYTES
    folders = dict.fromkeys([tempfile.gettempdir(), "/tmp"])
    return [f for f in folders if len(os.fsencode(f)) <= room and not re.search(r"[:%$\\]", f)]


def is_private(folder: pathlib.Path) -> bool:
    stat = folder.lstat()
    return stat.st_uid == os.getuid() and stat.st_mode & 0o777 == 0o700


def wait_for(socket_path: str) -> None:
    """Gives `keep`, in the process that serves the socket, time to restore it."""
    deadline = time.monotonic() + _REPAIR_SECONDS
    while not os.path.exists(socket_path) and time.monotonic() < deadline:
        time.sleep(_CHECK_SECONDS)


def keep(socket_path: str, listen_again: Callable[[], object] | None = None) -> Callable[[], None]:
    """Protects a socket from cleaners of temporary files. Gives the function that stops doing so.

    Most cleaners go by age, so the files are touched. After one that does not, the folder is made
    again and `listen_again` is called.
    """
    folder, stopped = pathlib.Path(socket_path).parent, threading.Event()

    def look_after() -> None:
        touched = time.time()  # The wall clock, as cleaners use: it runs while a laptop sleeps.
        while not stopped.wait(_CHECK_SECONDS):
            with contextlib.suppress(OSError, SetupError):  # The cleaner may still be at work.
                if listen_again and not os.path.exists(socket_path):
                    folder.mkdir(0o700, parents=True, exist_ok=True)
                    if is_private(folder):
                        listen_again()
                if time.time() - touched > _TOUCH_SECONDS:
                    touched = time.time()
                    for path in (folder, *folder.iterdir()):
                        os.utime(path)

    def stop() -> None:
        stopped.set()
        thread.join()

    thread = threads.start("socket-folder", look_after, on_failure=threads.carry_on)
    return stop
