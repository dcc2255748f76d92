"""`pathways run`"""

import argparse
import contextlib
import math
import os
import pathlib
import shlex
import signal
import time
from typing import Any

from pathways_plugin.cli import logs, targets
from pathways_plugin.common import config, lineage, threads
from pathways_plugin.common.address import Endpoint
from pathways_plugin.common.errors import Code, SetupError, StatusError
from pathways_plugin.protocol import extensions
from pathways_plugin.rpc import exchange
from pathways_plugin.runs import packages, project, transfer

_USUAL_SIZE = 80, 24
_ANSWER_SECONDS = 2.0  # After this long with no answer to a Ctrl-C, the next one ends this command.


def run(arguments: argparse.Namespace) -> None:
    if not arguments.words:
        raise SetupError("Give the command after `--`, as in `pathways run -- python train.py`.")
    target, folder = targets.text_in(arguments), pathlib.Path.cwd()
    found = project.read(project.find_root(folder))
    request = {
        "action": "start",
        "protocol": extensions.PROTOCOL,
        "user": lineage.user_name(),
        "source": str(found.root),
        "working_folder": "/".join(folder.relative_to(found.root).parts),
        "command": arguments.words,
        "variables": config.for_a_run(arguments.env),
        "packages": packages.describe(found, folder, arguments.packages),
        "terminals": [None, None] if arguments.detach else _terminals(),
    }
    with targets.reach(target, resumes=True) as server:
        with exchange.call(server, extensions.RUNS_METHOD) as call:
            call.send(**request)
            transfer.send(call, found.files, found.contents)
            number = (answer := call.receive()[0])["number"]
        del found
        if not arguments.detach:
            signal.signal(signal.SIGINT, _Interrupter(server, number))
        again = f"`pathways logs {shlex.quote(target)} {number} --follow`"
        logs.say(f"run {number} is in {answer['folder']}; {again} shows it from anywhere")
        for note in answer["notes"]:
            logs.say(note)
        if arguments.detach:
            print(number)
            return
        try:
            ending = logs.show(server, number, follow=True)
        except StatusError as error:
            if error.code != Code.UNAVAILABLE:
                raise
            raise SetupError(
                f"The connection to {server} has ended. Run {number} goes on unless the server has "
                f"stopped, and {again} shows it."
            ) from None
    logs.exit_as(ending)


def _terminals() -> list[Any]:
    """The size of each output that is a terminal. If both are one file there is just one, which
    keeps their lines in order."""

    def size(descriptor: int) -> Any:
        if os.isatty(descriptor):
            return tuple(found) if all(found := os.get_terminal_size(descriptor)) else _USUAL_SIZE
        return None

    return [size(1)] if os.path.sameopenfile(1, 2) else [size(1), size(2)]


class _Interrupter:
    """Handles Ctrl-C. It uses a thread, as the link may be down, and this one shows the output."""

    def __init__(self, server: Endpoint, number: int) -> None:
        self._server, self._number = server, number
        self._unanswered_since = math.inf

    def __call__(self, *_: object) -> None:
        if time.monotonic() - self._unanswered_since > _ANSWER_SECONDS:
            raise SetupError(
                f"{self._server} does not answer, so run {self._number} may not have got the "
                "Ctrl-C. `pathways status` shows whether it goes on."
            )
        self._unanswered_since = min(self._unanswered_since, time.monotonic())
        threads.start("interrupt", self._send, on_failure=threads.carry_on)

    def _send(self) -> None:
        with (
            contextlib.suppress(StatusError),
            exchange.call(self._server, extensions.RUNS_METHOD) as call,
        ):
            call.send(action="interrupt", number=self._number)
            call.receive()
        self._unanswered_since = math.inf
