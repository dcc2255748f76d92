"""The server's side of the Runs call: starts runs, and lets their owners read and end them."""

import contextlib
import functools
import json
import os
import pathlib
import shlex
import shutil
import signal
import subprocess
import time
from collections.abc import Callable, Sequence
from typing import Any

from absl import logging

from pathways_plugin.common import child_process, config, lineage, threads
from pathways_plugin.common.credentials import Caller
from pathways_plugin.common.errors import Code, StatusError, invalid
from pathways_plugin.common.user_folders import PROJECTS, UserFolder
from pathways_plugin.common.users import Users
from pathways_plugin.files import trees
from pathways_plugin.rpc.exchange import Exchange, Fields
from pathways_plugin.runs import folders, log, records, transfer
from pathways_plugin.runs.manifest import LINK, Manifest

_POLL_SECONDS = 0.05
_NOTES_SHOWN = 5
_SIDE_FOLDER = (
    "a run with other code is using {folder}. This one has links to what is there, and what it "
    "adds moves there as it ends."
)


class Runs:
    """Any thread may call any method."""

    def __init__(
        self,
        folder: pathlib.Path,
        users: Users,
        new_number: Callable[[], int],
        target_for: Callable[[Caller], str],
    ) -> None:
        """`target_for` gives an address at which every client counts as that caller."""
        self._folder, self._users = folder, users
        self._new_number, self._target_for = new_number, target_for
        self.supervisors: dict[str, subprocess.Popen[bytes]] = {}  # This server's, by their names.

    def start(self, exchange: Exchange, caller: Caller, request: Fields) -> None:
        with contextlib.ExitStack() as on_failure:
            # First, so that it starts while the files are on their way.
            supervisor, name = self._start_supervisor(caller)
            on_failure.callback(supervisor.kill)
            files, contents = transfer.receive(exchange, caller)
            record = self._new_record()
            on_failure.callback(shutil.rmtree, record)
            (user := UserFolder.of(caller)).make()
            projects, number = os.path.join(user.path, PROJECTS), int(record.name)
            source, inside = request["source"], request["working_folder"]
            main, tree, kept = folders.take(projects, source, files, contents, name, number, inside)
            trees.make_folder(working := trees.place(tree, inside) if inside else tree)
            plan = {
                **{key: request[key] for key in ("command", "packages", "source", "terminals")},
                "record": str(record),
                "projects": projects,
                "tree": tree,
                "holder": name,
                "working_folder": working,
                "variables": self._variables(request, caller, tree, working, number),
            }
            facts = {
                "owner": caller.name,
                "user": caller.name or request["user"],
                "command": request["command"],
                "folder": user.name_of(os.path.join(main, inside).rstrip("/")),
                "working_folder": user.name_of(working),
                "started": time.time(),
                "supervisor": name,
            }
            assert supervisor.stdout
            if not supervisor.stdout.read(1):
                raise StatusError(Code.UNKNOWN, "The run could not start. See the server's log.")
            records.begin(record, facts)
            _tell(supervisor, f"{json.dumps(plan)}\n".encode())
            on_failure.pop_all()
        logging.info("Run %d was started by %s.", number, caller)
        notes = [_SIDE_FOLDER.format(**facts)] * (tree != main) + _notes(tree, files, kept)
        exchange.send(number=number, folder=facts["working_folder"], notes=notes)
        records.trim(self._folder, caller.name)

    def send_log(self, exchange: Exchange, run: records.Run, follow: bool) -> None:
        for record in log.read(run.folder, lambda: not (follow and run.is_running())):
            if record:
                exchange.send(record[1], descriptor=record[0])
            else:
                exchange.pause(_POLL_SECONDS)
        exchange.send(**run.report())

    def find(self, number: int, caller: Caller, verb: str) -> records.Run | None:
        run = records.find(self._folder, number)
        if run and not _may_use(caller, run):
            logging.info("Refused to let %s %s run %d.", caller, verb, number)
            raise StatusError(
                Code.PERMISSION_DENIED,
                f"{caller} may not {verb} run {number}. Only its owner or an admin may.",
            )
        return run

    def kill(self, run: records.Run) -> None:
        """Returns once it has ended."""
        if not run.is_running():
            raise invalid(f"Run {run.number} has ended already. `pathways logs` has its output.")
        run.signal(signal.SIGTERM)
        deadline = time.monotonic() + 1.5 * records.GRACE_SECONDS
        while run.is_running():
            if time.monotonic() > deadline:
                raise StatusError(
                    Code.ABORTED,
                    f"Run {run.number} was killed, but has a process that has yet to end. It may "
                    "be stuck in a driver or on a disk.",
                )
            time.sleep(_POLL_SECONDS)

    def report(self, caller: Caller) -> list[dict[str, Any]]:
        return [run.report() for run in records.everything(self._folder) if _may_use(caller, run)]

    def stop_all(self) -> None:
        for supervisor in self.supervisors.copy().values():
            supervisor.terminate()

    def output_of(self, processes: Sequence[str]) -> Callable[[bytes], None] | None:
        """What adds to the log of the run that has one of those processes, if any does."""
        supervisor = next(filter(None, map(self.supervisors.get, processes)), None)
        return functools.partial(_tell, supervisor) if supervisor else None

    def _start_supervisor(self, caller: Caller) -> tuple["subprocess.Popen[bytes]", str]:
        supervisor = subprocess.Popen(
            child_process.python_command("runs.supervisor"),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=config.without_settings(),
            start_new_session=True,
        )
        self.supervisors[name := lineage.name_of(supervisor.pid)] = supervisor
        stop_watching = self._users.watch(caller, supervisor.terminate)

        def reap() -> None:
            supervisor.wait()
            with contextlib.suppress(BrokenPipeError), supervisor:  # Closes its pipes.
                stop_watching()
                del self.supervisors[name]

        threads.start("run", reap, on_failure=supervisor.terminate)
        return supervisor, name

    def _new_record(self) -> pathlib.Path:
        config.state_folder().mkdir(0o700, parents=True, exist_ok=True)
        self._folder.mkdir(0o700, parents=True, exist_ok=True)
        while True:
            with contextlib.suppress(FileExistsError):
                (record := self._folder / str(self._new_number())).mkdir(0o700)
                return record

    def _variables(
        self, request: Fields, caller: Caller, tree: str, working: str, number: int
    ) -> dict[str, str]:
        def paths(key: str) -> list[str]:
            return [os.path.normpath(os.path.join(tree, name)) for name in request["packages"][key]]

        given = request["variables"]
        path = [*paths("python_path"), *filter(None, [given.get("PYTHONPATH")])]
        return {
            "PYTHONUNBUFFERED": "1",
            **({"TERM": "xterm-256color"} if any(request["terminals"]) else {}),
            **given,
            **({"PYTHONPATH": os.pathsep.join(path)} if path else {}),
            "PWD": working,
            config.TARGET: self._target_for(caller),
            config.RUN: str(number),
            config.RUN_PATH: os.pathsep.join(paths("import_folders")),
        }


def _tell(supervisor: "subprocess.Popen[bytes]", data: bytes) -> None:
    assert supervisor.stdin
    with contextlib.suppress(BrokenPipeError, ValueError):  # It has ended.
        supervisor.stdin.write(data)
        supervisor.stdin.flush()


def _may_use(caller: Caller, run: records.Run) -> bool:
    return caller.is_admin or caller.name == run.owner


def _notes(tree: str, files: Manifest, kept: list[str]) -> list[str]:
    notes = [
        f"your {name} was not used, as an earlier run wrote a file of that name. To use yours, "
        f"run `pathways run -- rm {shlex.quote(name)}` in the project's top folder."
        for name in kept
    ]
    notes += [
        f"{name} is a {content}, which {os.uname().nodename} does not have."
        for name, (content, _) in files.items()
        if content.startswith(LINK) and not os.path.exists(os.path.join(tree, name))
    ]
    rest = len(notes) - _NOTES_SHOWN
    return notes[:_NOTES_SHOWN] + [f"and {rest} more like those."] * (rest > 0)
