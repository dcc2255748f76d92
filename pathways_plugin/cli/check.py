"""`pathways check`"""

import argparse
import contextlib
import os
import pathlib
import shutil
import sys
import tempfile

from pathways_plugin.check import plans
from pathways_plugin.check.report import Report
from pathways_plugin.check.trial import CheckedServer
from pathways_plugin.cli import targets
from pathways_plugin.common import config, socket_folder
from pathways_plugin.common.errors import SetupError


def run(arguments: argparse.Namespace) -> None:
    target = arguments.target or os.environ.get(config.TARGET)
    if target and arguments.platform:
        raise SetupError(
            f"--platform is for the servers that this command starts, but {target} is running "
            f"already. Leave out --platform, or else the target and {config.TARGET}."
        )
    folder = _writable_folder("--checkpoints", arguments.checkpoints)
    logs = _writable_folder("--logs", arguments.logs)
    with contextlib.ExitStack() as stack:
        scratch = pathlib.Path(socket_folder.make("pathways-check-"))
        stack.callback(shutil.rmtree, scratch, ignore_errors=True)
        report = Report(logs or scratch)
        if target:
            server = CheckedServer(target, stack.enter_context(targets.named_in(arguments)))
            print(f"Checking {server.endpoint}, which has {plans.describe(server)}.", flush=True)
            plans.check_running_server(report, server, folder)
        else:
            print("Checking this machine, with servers of its own.", flush=True)
            plans.check_this_machine(report, arguments.platform, scratch, folder or scratch)
    print(report.summary())
    sys.exit(1 if report.counts["FAILED"] else 0)


def _writable_folder(flag: str, text: str | None) -> pathlib.Path | None:
    if text is None:
        return None
    if "://" in text:
        raise SetupError(f"{flag} is {text!r}. Give a folder of this machine's, and not a bucket.")
    folder = pathlib.Path(os.path.abspath(os.path.expanduser(text)))
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise SetupError(
            f"Cannot write in {flag} {text}: {error.strerror}. Name another."
        ) from None
    return folder
