"""Starts this program's private server, or finds the one that a parent process started."""

import contextlib
import glob
import json
import os
import pathlib
import socket
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from pathways_plugin.common import child_process, config, lineage, socket_folder
from pathways_plugin.common.address import Endpoint, UnixAddress
from pathways_plugin.common.parent_watch import SETTINGS, SOCKET
from pathways_plugin.protocol import extensions
from pathways_plugin.transfers import shared_memory


def find(jax_settings: Mapping[str, Any]) -> Iterator[Endpoint]:
    """The embedded servers of this process's ancestors that have the devices that it asks for."""
    wanted = {**config.device_variables(), **jax_settings, "protocol": extensions.PROTOCOL}.items()
    for ancestor in lineage.ancestors():
        for base in socket_folder.parents():
            for folder in pathlib.Path(base).glob(
                f"{glob.escape(child_process.prefix(ancestor.pid))}*"
            ):
                with contextlib.suppress(OSError, ValueError):
                    if socket_folder.is_private(folder) and wanted <= _settings_of(folder).items():
                        yield Endpoint(UnixAddress(str(folder / SOCKET)), is_private=True)


def _settings_of(folder: pathlib.Path) -> dict[str, Any]:
    """Raises if its server has gone."""
    with socket.socket(socket.AF_UNIX) as probe:
        probe.connect(str(folder / SOCKET))
    return dict(json.loads((folder / SETTINGS).read_text()))


def start(jax_settings: Mapping[str, Any], meanwhile: Callable[[], object]) -> Endpoint:
    """Starts a new server, calls `meanwhile`, and waits until the server is ready."""
    environment = {k: v for k, v in os.environ.items() if k not in ("JAX_PLATFORMS", config.TARGET)}
    if config.preloaded_modules():  # The server has to find them where this program would.
        environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
    server = child_process.ChildProcess(
        "The embedded server", "front.embedded", [json.dumps(jax_settings)], environment
    )
    shared_memory.allow_child(server.pid)
    return Endpoint(server.wait_until_ready(meanwhile), close=server.release, is_private=True)
