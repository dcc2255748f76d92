"""Which of this machine's GPUs are in use outside this server, for one that is a user's own.

nvidia-smi shows a process only once it has opened its GPU, which takes seconds. So each server
also reserves the GPUs that it gives out, by binding a name in Linux's abstract socket namespace.
That needs no file that all accounts can write, and it ends with the server.
"""

import contextlib
import csv
import os
import socket
import subprocess
import time
from collections.abc import Collection, Sequence

import psutil

from pathways_plugin.cluster.worker import gpus

_FRESH_SECONDS = 1.0
_ANSWER_SECONDS = 20.0


class HostGpus:
    """A GPU is named by its index among the server's devices."""

    def __init__(self, platform: str, ordinals: Sequence[int]) -> None:
        names = ["".join(gpus.only(platform, [n], os.environ).values()).strip() for n in ordinals]
        listed = _query("gpu", "index,uuid")
        self._uuids = [
            next((uuid for index, uuid in listed if name == index or uuid.startswith(name)), name)
            for name in names
        ]
        self._reserved: dict[int, socket.socket] = {}
        self._users: dict[int, str] = {}
        self._surveyed_at = -_FRESH_SECONDS

    def survey(self) -> dict[int, str]:
        """Who uses each GPU that is not free, or "" for this server. It may take seconds."""
        if time.monotonic() - self._surveyed_at >= _FRESH_SECONDS:
            # In a container, nvidia-smi lists no process of the others'.
            users = {
                uuid: "a process that fills half of its memory"
                for uuid, used, total in _query("gpu", "uuid,memory.used,memory.total")
                if used.isdigit() and total.isdigit() and 2 * int(used) > int(total)
            }
            users |= {uuid: _name(pid) for uuid, pid in _query("compute-apps", "gpu_uuid,pid")}
            self._users = {i: users[uuid] for i, uuid in enumerate(self._uuids) if uuid in users}
            # The process on a GPU that we hold is ours, and may be gone by the time this is used.
            self._users |= dict.fromkeys(self._reserved, "")
            self._surveyed_at = time.monotonic()
        return self._users

    def reserve(self, wanted: Collection[int]) -> dict[int, str]:
        """Reserves those and releases the rest. Gives who has those that it could not."""
        for index in self._reserved.keys() - wanted:
            self._reserved.pop(index).close()
        for index in wanted - self._reserved.keys():
            sock = socket.socket(socket.AF_UNIX)
            try:
                sock.bind(f"\0pathways-gpu-{self._uuids[index]}")
                self._reserved[index] = sock
            except OSError:
                sock.close()
        return dict.fromkeys(wanted - self._reserved.keys(), "a program of another server")


def _query(what: str, fields: str) -> list[list[str]]:
    """Nothing if nvidia-smi is missing or fails."""
    command = ["nvidia-smi", f"--query-{what}={fields}", "--format=csv,noheader,nounits"]
    try:
        output = subprocess.check_output(command, text=True, timeout=_ANSWER_SECONDS)
    except (OSError, subprocess.SubprocessError):
        return []
    rows = csv.reader(output.splitlines(), skipinitialspace=True)
    return [row for row in rows if len(row) == len(fields.split(","))]


def _name(pid: str) -> str:
    with contextlib.suppress(psutil.Error, ValueError):
        return f"process {pid} of {psutil.Process(int(pid)).username()}"
    return f"process {pid}"
