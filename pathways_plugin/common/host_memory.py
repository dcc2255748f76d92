"""How much more host memory this process may take."""

import contextlib
import pathlib

import psutil

_CGROUPS = pathlib.Path("/sys/fs/cgroup")


def available() -> int:
    """The least that the machine and the process's control groups (version 2) have left."""
    rooms = [int(psutil.virtual_memory().available)]
    with contextlib.suppress(OSError):
        own = pathlib.Path("/proc/self/cgroup").read_text().rpartition("0::/")[2].strip()
        for group in (pathlib.Path(own), *pathlib.Path(own).parents):
            with contextlib.suppress(OSError, ValueError):  # "max" means that it has no limit.
                rooms.append(_room_in(_CGROUPS / group))
    return max(min(rooms), 0)  # A group can be over its limit for a moment.


def _room_in(group: pathlib.Path) -> int:
    limit, used = (int((group / name).read_text()) for name in ("memory.max", "memory.current"))
    figures = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
    return limit - used + int(figures["inactive_file"])  # The kernel can drop that cache.
