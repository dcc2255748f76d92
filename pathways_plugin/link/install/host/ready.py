"""Finds an environment that is ready, and holds on to it.

- An environment is whole once it has a file called `ready`, whose time is that of its last use.
- Whatever runs from one holds a shared lock on that file, through an inherited descriptor.
- It has a note of each pair of client and host that chose it, so that they need not choose again.
"""

import binascii
import fcntl
import os

DRIVER_FILE = "/proc/driver/nvidia/version"


def folder() -> str:
    base = os.environ.get("XDG_CACHE_HOME", "")
    return (
        f"{base if os.path.isabs(base) else os.path.expanduser('~/.cache')}/pathways/environments"
    )


def driver() -> str:
    try:
        with open(DRIVER_FILE) as file:
            return file.readline()
    except OSError:
        return ""


def note(stamp: str) -> str:
    """The note's name. Hosts may share a home folder, and a new driver may want another build."""
    return f"note-{stamp}-{binascii.crc32(ascii((*os.uname(), driver())).encode()):x}"


def recall(stamp: str) -> "str | None":
    try:
        paths, name = [entry.path for entry in os.scandir(folder())], note(stamp)
        return next(
            (path for path in paths if os.path.exists(f"{path}/{name}") and use(path)), None
        )
    except OSError:
        return None


def use(environment: str) -> bool:
    """If it is whole, keeps it from being removed while this process or an heir of it lives."""
    try:
        descriptor = os.open(f"{environment}/ready", os.O_RDONLY)
    except FileNotFoundError:
        return False
    try:  # noqa: SIM105
        fcntl.flock(descriptor, fcntl.LOCK_SH)
    except OSError:
        pass  # The disk has no locks, which cache.py allows for.
    # It may have been removed before we had the lock, or have lost the Python that it links to.
    if not all(
        os.path.exists(f"{environment}/{name}") for name in ("ready", "bin/python", "bin/pathways")
    ):
        os.close(descriptor)
        return False
    os.set_inheritable(descriptor, True)
    try:  # noqa: SIM105
        os.utime(descriptor)
    except OSError:
        pass  # A read-only one still runs.
    return True
