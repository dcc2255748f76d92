"""Keeps a copy of a program's project on the server, for its colocated functions to import."""

import contextlib
import json
import os
import select
import shutil
import subprocess
import tempfile
from typing import Any

from pathways_plugin.common import cache_folder, child_process, config, lineage
from pathways_plugin.common.credentials import Caller
from pathways_plugin.rpc.exchange import Exchange
from pathways_plugin.runs import folders, transfer

_POLL_SECONDS = 0.2


def serve(exchange: Exchange, caller: Caller) -> None:
    """Takes the project again after each edit, and deletes the copy when the call ends."""
    with contextlib.ExitStack() as stack:
        tree = os.path.realpath(stack.enter_context(_new_folder()))
        sent: folders.Sent = {}
        environments: dict[str, list[str]] = {}

        def record(now: folders.Sent) -> None:
            nonlocal sent
            sent = now

        while True:
            packages = exchange.receive()[0]["packages"]
            folders.update(tree, sent, *transfer.receive(exchange, caller), record)
            if (key := json.dumps(packages)) not in environments:
                environments[key] = _hold_environment(exchange, stack, packages, tree)
            exchange.send(tree=tree, path=environments[key])


def _new_folder() -> "tempfile.TemporaryDirectory[str]":
    """Its name has this process's, so that a later server can tell whether it was left behind."""
    cache_folder.make_private(parent := config.cache_folder() / "colocated")
    for old in parent.iterdir():
        name = old.name.rpartition("+")[0]
        if lineage.place([name])["host"] == os.uname().nodename and not lineage.is_running(name):
            shutil.rmtree(old, ignore_errors=True)
    return tempfile.TemporaryDirectory(prefix=f"{lineage.name_of(os.getpid())}+", dir=parent)


def _hold_environment(
    exchange: Exchange, stack: contextlib.ExitStack, packages: dict[str, Any], tree: str
) -> list[str]:
    """Gives its folder of packages, if it needs one that can be made. The client shows why not."""
    if not (packages["requirements"] or packages["wheels"] or packages["own"]):
        return []
    process = subprocess.Popen(
        child_process.python_command("runs.environment"),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env=config.without_settings(),
    )
    stack.enter_context(process)
    stack.callback(process.terminate)
    assert process.stdin and process.stdout
    process.stdin.write(f"{json.dumps({'packages': packages, 'tree': tree})}\n".encode())
    process.stdin.flush()
    held = b""
    while True:
        while not select.select([process.stdout], [], [], _POLL_SECONDS)[0]:
            exchange.pause(0)
        if not (more := os.read(process.stdout.fileno(), 2**16)):
            return []
        *lines, held = (held + more).split(b"\n")
        for line in lines:
            if line.startswith(b'"'):
                return [json.loads(line)]
            exchange.send(line, is_note=True)
