"""Runs as they are recorded on disk, where a server of any later release finds them.

Each has a folder named by its number, with `run.json`, its log and, once it is over, `ending.json`.
"""

import contextlib
import dataclasses
import json
import os
import pathlib
import shutil
import time
from typing import Any

from pathways_plugin.common import credentials, lineage
from pathways_plugin.runs import log

GRACE_SECONDS = 30  # From SIGTERM to SIGKILL.
_KEPT_RUNS, _KEPT_BYTES = 100, 2**30  # Of each user's finished runs.


@dataclasses.dataclass(frozen=True)
class Run:
    folder: pathlib.Path
    facts: dict[str, Any]

    @property
    def number(self) -> int:
        return int(self.folder.name)

    @property
    def owner(self) -> str:
        """The name of the token that started it. The server's own has none."""
        return str(self.facts["owner"])

    def is_running(self) -> bool:
        return not (self.folder / "ending.json").exists() and lineage.is_running(
            self.facts["supervisor"]
        )

    def signal(self, number: int) -> None:
        if self.is_running():
            with contextlib.suppress(ProcessLookupError):
                os.kill(lineage.place([self.facts["supervisor"]])["pid"], number)

    def report(self) -> dict[str, Any]:
        ending: dict[str, Any] = {"state": "running", "exit_status": None, "time": time.time()}
        if not self.is_running():
            ending = _read(self.folder / "ending.json") or {**ending, "state": "lost", "time": None}
        return {
            "number": self.number,
            **{key: self.facts[key] for key in ("user", "command", "started")},
            "folder": self.facts["working_folder" if ending["state"] == "running" else "folder"],
            "state": ending["state"],
            "exit_status": ending["exit_status"],
            "seconds": ending["time"] and round(ending["time"] - self.facts["started"], 1),
        }


def numbers(folder: pathlib.Path) -> list[int]:
    try:
        return sorted(int(name) for name in os.listdir(folder) if name.isdecimal())
    except OSError:
        return []


def find(folder: pathlib.Path, number: int) -> Run | None:
    facts = _read(folder / str(number) / "run.json")
    return Run(folder / str(number), facts) if facts else None


def everything(folder: pathlib.Path) -> list[Run]:
    return [run for number in numbers(folder) if (run := find(folder, number))]


def begin(folder: pathlib.Path, facts: dict[str, Any]) -> None:
    credentials.write_privately(folder / "run.json", json.dumps(facts))


def end(folder: pathlib.Path, exit_status: int, was_killed: bool) -> None:
    state = "killed" if was_killed else "exited"
    ending = {"state": state, "exit_status": exit_status, "time": time.time()}
    credentials.write_privately(folder / "ending.json", json.dumps(ending))


def trim(folder: pathlib.Path, owner: str) -> None:
    finished = [run for run in everything(folder) if run.owner == owner and not run.is_running()]
    total = 0
    for count, run in enumerate(reversed(finished), 1):
        with contextlib.suppress(FileNotFoundError):  # Another server may be trimming too.
            if (total := total + log.size(run.folder)) > _KEPT_BYTES or count > _KEPT_RUNS:
                shutil.rmtree(run.folder)


def _read(file: pathlib.Path) -> Any:
    try:
        return json.loads(file.read_text())
    except (OSError, ValueError):
        return None
