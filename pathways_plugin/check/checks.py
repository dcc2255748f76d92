"""The checks. Each gives a few words on what it saw, or raises `Failed` or `Skipped`."""

import dataclasses
import importlib.util
import json
import pathlib
import shutil
import tempfile
import time
from collections.abc import Callable, Sequence

from pathways_plugin.check.processes import Failed, Skipped
from pathways_plugin.check.trial import CheckedServer, Trial
from pathways_plugin.common import config

_LOOPING_SECONDS = 0.5  # For the loop to get from the head to the devices.


@dataclasses.dataclass(frozen=True)
class Check:
    name: str
    run: Callable[[Trial, CheckedServer], str]
    seconds: float = 30


def of_programs(losses: Sequence[float] | None, folder: pathlib.Path | None) -> list[Check]:
    """`losses` are plain JAX's, and `folder` is one that the server sees too."""

    def results(trial: Trial, server: CheckedServer) -> str:
        if not losses:
            raise Skipped("plain JAX gave nothing to compare with")
        return _run(trial, server, "results", json.dumps(losses))

    def checkpoints(trial: Trial, server: CheckedServer) -> str:
        if not (importlib.util.find_spec("orbax") and importlib.util.find_spec("orbax.checkpoint")):
            raise Skipped("Orbax is not installed: pip install orbax-checkpoint")
        if not folder:
            raise Skipped("give --checkpoints a folder that the server's machines share with this")
        own = tempfile.mkdtemp(prefix="pathways-check-", dir=folder)
        trial.callback(shutil.rmtree, own, ignore_errors=True)
        shutil.copymode(folder, own)  # The server may run under another account.
        return _run(trial, server, "checkpoints", own, **{config.PERSISTENCE: "1"})

    return [
        Check("results match plain JAX", results, 40),
        Check("collectives", lambda trial, server: _run(trial, server, "collectives")),
        Check("transfers", lambda trial, server: _run(trial, server, "transfers")),
        Check("checkpoints", checkpoints, 40),
    ]


def _run(trial: Trial, server: CheckedServer, *arguments: str, **variables: str) -> str:
    return trial.program(server, *arguments, **variables).says("done", trial.deadline)


def _own_devices(trial: Trial, server: CheckedServer) -> str:
    if not (before := server.status())["has_queue"]:
        raise Skipped("this server gives no session devices of its own")
    if server.endpoint.is_over_ssh and before["devices"][0]["platform"] == "cpu":
        raise Skipped("over ssh, each program makes CPU devices of its own")
    count = _count_to_ask(before["devices"])
    program = trial.program(server, "hold", **{config.DEVICES: str(count)})
    ids = program.says("holding", trial.deadline)
    held = [a["devices"] for a in server.status()["allotments"] if not a["shared"]]
    if ids != str(list(range(count))) or count not in map(len, held):
        raise Failed(f"it asked for {count}, saw the devices {ids}, and the server lent {held}")
    program.resume()
    program.says("done", trial.deadline)
    return f"{config.DEVICES}={count}"


def _count_to_ask(devices: Sequence[dict[str, object]]) -> int:
    return len(devices) if devices[0]["platform"] == "tpu" else 1  # TPUs cannot be divided.


def _idle_session(trial: Trial, server: CheckedServer) -> str:
    devices = server.status()["devices"]
    idle = trial.program(server, "hold", **{config.DEVICES: str(len(devices))})
    idle.says("holding", trial.deadline)
    other = trial.program(server, "hold", **{config.DEVICES: str(_count_to_ask(devices))})
    other.says("holding", trial.deadline)
    states = [a["state"] for a in server.status()["allotments"] if not a["shared"]]
    if "spilled" not in states:
        raise Failed(f"two sessions have the same device: their allotments are {states}")
    other.resume()
    other.says("done", trial.deadline)
    start = time.monotonic()
    idle.resume()
    idle.says("done", trial.deadline)
    return f"it was back with its array after {time.monotonic() - start:.1f} s"


def _endless_loop(trial: Trial, server: CheckedServer) -> str:
    def steps() -> dict[int, int]:
        return {session["number"]: session["steps"] for session in server.status()["sessions"]}

    sharing = {config.SHARE: "1"}
    bystander, looper = (trial.program(server, name, **sharing) for name in ("hold", "loop"))
    bystander.says("holding", trial.deadline)
    looper.says("compiled", trial.deadline)
    before = steps()
    looper.resume()
    (number,) = trial.wait_for(
        lambda: [n for n, count in steps().items() if count > before[n]], "the loop to start"
    )
    time.sleep(_LOOPING_SECONDS)
    start = time.monotonic()
    server.kill_session(number)
    bystander.resume()
    if "pathways kill" not in (error := looper.says("ended", trial.deadline)):
        raise Failed(f"the loop ended with another error: {error}")
    bystander.says("done", trial.deadline)
    return f"another session went on with its array after {time.monotonic() - start:.1f} s"


def _killed_worker(when: str) -> Callable[[Trial, CheckedServer], str]:
    def run(trial: Trial, server: CheckedServer) -> str:
        assert server.process
        program = trial.program(server, "outlive_worker", when)
        program.says("ready", trial.deadline)
        worker = server.status()["workers"][0]
        server.process.descendant(worker["pid"]).kill()
        trial.wait_for(
            lambda: server.status()["workers"][0]["losses"] > worker["losses"], "the head to notice"
        )
        program.resume()
        return program.says("done", trial.deadline)

    return run


OWN_DEVICES = Check("devices of its own", _own_devices)
# These two lists would harm other sessions, so they are only for servers that we started.
OF_SHARING = [
    Check("an idle session gives way", _idle_session, 45),
    Check("an endless loop is killed", _endless_loop, 45),
]
OF_LOSSES = [
    Check("a worker is killed", _killed_worker("between"), 45),
    Check("a worker is killed mid-step", _killed_worker("during"), 45),
]
