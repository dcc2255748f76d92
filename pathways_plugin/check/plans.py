"""Which checks run on which server."""

import contextlib
import functools
import json
import pathlib
from collections.abc import Sequence
from typing import Any

from pathways_plugin.check import checks
from pathways_plugin.check.checks import Check
from pathways_plugin.check.processes import Failed, Skipped, wait_for
from pathways_plugin.check.report import Report
from pathways_plugin.check.trial import CheckedServer, Trial
from pathways_plugin.common import threads

_START_SECONDS = 45.0
_LEAVE_SECONDS = 3.0  # For the last check's session to end.


def check_this_machine(
    report: Report, platform: str | None, sockets: pathlib.Path, folder: pathlib.Path
) -> None:
    """Starts a server and a cluster of local workers, and checks the two at the same time."""
    facts = _run_plain_jax(report, platform or "")
    flags = ["--cpu-devices", "2", "--idle-timeout", "1"]
    flags += ["--platform", platform] if platform else []
    of_programs, count = checks.of_programs(facts.get("losses"), folder), facts.get("count", 1)
    workers = str(count if count % 2 and count > 1 else 2)  # They need equal shares of the GPUs.
    on_cluster = [*of_programs, *checks.OF_LOSSES, checks.OWN_DEVICES]

    def check_cluster() -> None:
        if facts.get("platform", "cpu") not in ("cpu", "gpu"):
            return report.skip("cluster", "every check", "workers cannot divide these devices")
        shape = ["--local-workers", workers, "--slices", workers]
        listen = ["--listen", f"unix:{sockets}/cluster"]
        return _on_own_server(report, "cluster", [*flags, *shape, *listen], on_cluster)

    cluster = threads.start("cluster-checks", check_cluster, on_failure=threads.exit_process)
    on_one = [*of_programs, checks.OWN_DEVICES, *checks.OF_SHARING]
    _on_own_server(report, "one server", [*flags, "--listen", f"unix:{sockets}/one"], on_one)
    cluster.join()


def check_running_server(
    report: Report, server: CheckedServer, folder: pathlib.Path | None
) -> None:
    """As an ordinary session, and only while that makes nobody give way or wait in line."""
    facts = _run_plain_jax(report, "cpu")  # This machine's GPUs may be the server's.

    def run(check: Check, trial: Trial) -> str:
        def is_free() -> bool:
            status = server.status()
            shares = check is not checks.OWN_DEVICES and status["devices"][0]["platform"] == "cpu"
            others = [a for a in status["allotments"] if a["sessions"]]
            return not status["queue"] and all(shares and a["shared"] for a in others)

        try:
            wait_for(is_free, "", trial.deadline - check.seconds + _LEAVE_SECONDS)
        except Failed:
            raise Skipped("other sessions have the devices, or wait for them") from None
        return check.run(trial, server)

    for check in (*checks.of_programs(facts.get("losses"), folder), checks.OWN_DEVICES):
        report.run("the server", check.name, check.seconds, functools.partial(run, check))
    for check in (*checks.OF_SHARING, *checks.OF_LOSSES):
        report.skip("the server", check.name, "it could harm others' work, so it takes no target")


def _run_plain_jax(report: Report, platform: str) -> dict[str, Any]:
    facts: dict[str, Any] = {}

    def run(trial: Trial) -> str:
        program = trial.plain_program("plain", JAX_PLATFORMS=platform)
        facts.update(json.loads(program.says("facts", trial.deadline)))
        return program.says("done", trial.deadline)

    report.run("plain JAX", "trains", _START_SECONDS, run)
    return facts


def _on_own_server(report: Report, where: str, flags: Sequence[str], todo: list[Check]) -> None:
    """A check that fails may leave its server stuck, so the rest get a new one."""
    remaining, starts = list(todo), 0
    while remaining:
        starts += 1
        with contextlib.ExitStack() as owner:
            name = "starts" if starts == 1 else f"starts again ({starts})"
            if not (server := _start_server(report, where, name, flags, owner)):
                break
            while remaining:
                check = remaining.pop(0)
                run = functools.partial(_call, check, server)
                if not report.run(where, check.name, check.seconds, run, server.process):
                    break
    for check in remaining:
        report.skip(where, check.name, "the server did not start")


def _call(check: Check, server: CheckedServer, trial: Trial) -> str:
    return check.run(trial, server)


def _start_server(
    report: Report, where: str, name: str, flags: Sequence[str], owner: contextlib.ExitStack
) -> CheckedServer | None:
    started: list[CheckedServer] = []

    def start(trial: Trial) -> str:
        started.append(trial.start_server(flags, owner))
        return describe(started[0])

    return started[0] if report.run(where, name, _START_SECONDS, start) else None


def describe(server: CheckedServer) -> str:
    status = server.status()
    devices, workers = status["devices"], len(status["workers"])
    kinds = ", ".join(sorted({device["kind"] for device in devices}))
    return f"{len(devices)} x {kinds}" + f" on {workers} workers" * (workers > 1)
