"""`pathways logs`, and the showing of a run's output for `pathways run`."""

import argparse
import os
import re
import signal
import sys
from typing import Any

from pathways_plugin.cli import targets
from pathways_plugin.common.address import Endpoint
from pathways_plugin.common.errors import SetupError
from pathways_plugin.protocol import extensions
from pathways_plugin.rpc import exchange

_TAIL_BYTES = 2**12
_MISSING_MODULE = re.compile(r"No module named '?([\w.]+)")
_MISSING_FILE = re.compile(r"No such file or directory: '([^'/][^']*)'")


def run(arguments: argparse.Namespace) -> None:
    with targets.named_in(arguments, resumes=True) as server:
        ending = show(server, arguments.number, arguments.follow)
    if arguments.follow:
        exit_as(ending)


def show(server: Endpoint, number: int, follow: bool) -> dict[str, Any]:
    """Gives the run's state at the end of what it has shown."""
    tail = b""
    with exchange.call(server, extensions.RUNS_METHOD) as call:
        call.send(action="log", number=number, follow=follow)
        while "descriptor" in (record := call.receive())[0]:
            _write(record[0]["descriptor"], record[1])
            tail = (tail + record[1])[-_TAIL_BYTES:]
    if record[0]["exit_status"]:
        _suggest_a_cure(tail.decode(errors="replace"))
    return record[0]


def exit_as(ending: dict[str, Any]) -> None:
    if ending["state"] == "lost":
        raise SetupError(
            f"Run {ending['number']} left no exit status. Its machine was restarted, its disk was "
            "full, or the process that looked after it was killed."
        )
    if ending["state"] == "killed":
        say(f"run {ending['number']} was killed")
    sys.exit(ending["exit_status"])


def say(text: str) -> None:
    print(f"pathways: {text}", file=sys.stderr, flush=True)


def _write(descriptor: int, data: bytes) -> None:
    try:
        with open(descriptor, "wb", closefd=False) as file:
            file.write(data)
    except BrokenPipeError:  # As after `| head`.
        os._exit(128 + signal.SIGPIPE)


def _suggest_a_cure(output: str) -> None:
    if modules := _MISSING_MODULE.findall(output):
        say(_cure(modules[-1]))
    elif files := list(filter(os.path.exists, _MISSING_FILE.findall(output))):
        say(
            f"{files[-1]} is here, but git may ignore it, and then it is not sent. `pathways cp` "
            "can put it in the run's folder."
        )


def _cure(module: str) -> str:
    from pathways_plugin.runs import packages

    if "." in module:
        return (
            f"if {module} is a file of your project, git may ignore it. `git add -f` has it sent."
        )
    if name := packages.provider_of(module):
        return (
            f"here, {module} is from the package {name}. Add that to the project's "
            f"requirements.txt or pyproject.toml, or give `--with {name}`."
        )
    return (
        f"if {module} is from a package, add that to the project's requirements.txt or "
        "pyproject.toml, or name it with --with. If it is your own, it has to be in the project, "
        "and not ignored by git."
    )
