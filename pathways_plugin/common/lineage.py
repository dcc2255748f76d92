"""This process's ancestors and age, as far as the system shows them."""

import contextlib
import getpass
import os
import re
import sys
import time
from collections.abc import Sequence
from typing import Any

import psutil

_TICK_SECONDS = 0.01  # Linux rounds a process's start down to this.


def ancestors() -> list[psutil.Process]:
    """Nearest first. The list ends at one that is hidden, as by /proc's hidepid option."""
    found = [psutil.Process()]
    with contextlib.suppress(psutil.Error):
        while parent := found[-1].parent():
            found.append(parent)
    return found[1:]


def names() -> list[str]:
    """A name for this process and then for each ancestor. Each is unique across machines."""
    found = []
    with contextlib.suppress(psutil.Error):
        for process in (psutil.Process(), *ancestors()):
            found.append(_name(process))
    return found


def name_of(pid: int) -> str:
    return _name(psutil.Process(pid))


def user_name() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A container's user may have no name.
        return str(os.getuid())


def place(names: Sequence[str]) -> dict[str, Any]:
    """The `host` and the `pid` of the process that has those names, or Nones. A client may have
    made them up."""
    parts = re.fullmatch(r"([!-~]{1,255}) ([0-9]{1,9}) \S+", "".join(names[:1]))
    return {"host": parts and parts[1], "pid": parts and int(parts[2])}


def is_running(name: str) -> bool:
    """Whether the process of that name is running on this machine."""
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(place([name])["pid"] or 0)
        return _name(process) == name and process.status() != psutil.STATUS_ZOMBIE
    return False


def started_ns() -> int:
    """When this process started, by the clock that stamps files. 0 if a sandbox hides that."""
    try:
        start = _start(psutil.Process())
    except (psutil.Error, OSError):
        return 0
    if sys.platform == "linux":
        start += _TICK_SECONDS + time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)
    return int(start * 1e9)


def _name(process: psutil.Process) -> str:
    return f"{os.uname().nodename} {process.pid} {_start(process):.2f}"


def _start(process: psutil.Process) -> float:
    """A process's start. On Linux it counts from the boot, which is timed only to the second."""
    return process.create_time() - (psutil.boot_time() if sys.platform == "linux" else 0)
