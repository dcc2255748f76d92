"""Starts this program's private server, or finds the one that a parent process started."""

import contextlib
import glob
import json
import os
import pathlib
import socket
import sys
from collections.abc import Callable, Iterator

from pathways_plugin import config, peer_memory
from pathways_plugin.address import UnixAddress
from pathways_plugin.client import helpers
from pathways_plugin.lifeline import SOCKET

_SETTINGS = "settings.json"


def find(cpu_devices: int) -> UnixAddress | None:
    """The server of this process or of an ancestor, unless this process asks for other devices."""
    wanted = _settings(cpu_devices).items()
    for pid in _lineage():
        for base in helpers.temporary_folders():
            for folder in pathlib.Path(base).glob(f"{glob.escape(helpers.prefix(pid))}*"):
                with (
                    contextlib.suppress(OSError, ValueError),
                    socket.socket(socket.AF_UNIX) as probe,
                ):
                    stat = folder.lstat()
                    private = stat.st_uid == os.getuid() and stat.st_mode & 0o777 == 0o700
                    if private and wanted <= json.loads((folder / _SETTINGS).read_text()).items():
                        probe.connect(str(folder / SOCKET))
                        return UnixAddress(str(folder / SOCKET))
    return None


def start(cpu_devices: int, cache_folder: str, meanwhile: Callable[[], object]) -> UnixAddress:
    """Waits until a new server is ready. It ends when this process does."""
    environment = {k: v for k, v in os.environ.items() if k not in ("JAX_PLATFORMS", config.TARGET)}
    if config.preloaded_modules():  # They are the program's own, so they are on its path.
        environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
    arguments = [cache_folder, str(cpu_devices)]
    server = helpers.Helper("The embedded server", "server.embedded", arguments, environment)
    peer_memory.allow_child(server.pid)
    with contextlib.suppress(OSError):  # Then it is not shared, or has failed and will say why.
        pathlib.Path(server.folder, _SETTINGS).write_text(json.dumps(_settings(cpu_devices)))
    return server.wait_until_ready(meanwhile)


def _settings(cpu_devices: int) -> dict[str, str]:
    count = {"cpu_devices": str(cpu_devices)} if cpu_devices >= 0 else {}
    return {**config.device_variables(), **count}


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
