"""`pathways status`"""

import argparse
import json
import shlex
import sys
import time
from collections.abc import Mapping, Sequence
from typing import Any

from pathways_plugin.cli import targets
from pathways_plugin.common import sizes
from pathways_plugin.common.errors import SetupError
from pathways_plugin.protocol import extensions, messages
from pathways_plugin.rpc import grpcio_client

_WATCH_SECONDS = 1.0
_MAX_PIDS, _FINISHED_RUNS, _MAX_CELL = 4, 10, 100
_CLEAR_SCREEN = "\x1b[H\x1b[2J"


def run(arguments: argparse.Namespace) -> None:
    with targets.named_in(arguments) as server:
        if arguments.ready:
            health = grpcio_client.call(server, messages.HEALTH_CHECK, b"", targets.TIMEOUT_SECONDS)
            if messages.HealthResponse.FromString(health).status != messages.SERVING:
                raise SetupError(f"The server at {server} is waiting for workers, or stopping.")
            return
        while True:
            reply = grpcio_client.call(
                server, extensions.STATUS_METHOD, b"", targets.TIMEOUT_SECONDS
            )
            report = json.loads(messages.StatusReport.FromString(reply).json)
            if not arguments.watch:
                print(json.dumps(report, indent=2) if arguments.json else _describe(report))
                return
            if arguments.json:
                print(json.dumps(report), flush=True)
            else:
                print(_CLEAR_SCREEN * sys.stdout.isatty() + _describe(report) + "\n", flush=True)
            time.sleep(_WATCH_SECONDS)


def _describe(report: dict[str, Any]) -> str:
    """The server may be of any release, and so lack the newer keys."""
    by_number = {session["number"]: session for session in report["sessions"]}
    allotments = [
        {
            "ALLOTMENT": allotment["number"],
            "STATE": allotment["state"],
            "FOR": _age(allotment["seconds"]),
            "DEVICES": _numbers(allotment["devices"]) + ", shared" * allotment["shared"],
            "SESSIONS": _numbers(allotment["sessions"]),
            "DEVICE PIDS": _pids(allotment.get("pids", ())),
            "": allotment["stays_because"] and f"Idle, but {allotment['stays_because']}.",
        }
        for allotment in report["allotments"]
    ]
    queue = [
        {
            "PLACE": place,
            "USER": request["user"] or "-",
            "PROGRAM": request["program"] or "-",
            "PID": _process(request),
            "WANTS": f"{request['devices']}{', shared' * request['shared']}"
            + ", again" * request["resumes"],
            "WAITED": _age(request["seconds"]),
        }
        for place, request in enumerate(report["queue"], 1)
    ]
    devices = [
        {
            "DEVICE": device["id"],
            "PLATFORM": device["platform"],
            "KIND": device["kind"],
            "IN USE": _size(device["bytes_in_use"]),
            "OF": _size(device["bytes_limit"]),
            **(_holders(device["id"], report["allotments"], by_number) if allotments else {}),
        }
        for device in report["devices"]
    ]
    workers = [
        {
            "WORKER": worker["rank"],
            "SLICE": worker["slice"],
            "HOST": worker["host"] or "-",
            "PID": worker["pid"] or "-",
            "STATE": worker["state"],
            "LOSSES": worker["losses"],
        }
        for worker in report["workers"]
    ]
    workers += [
        {
            "WORKER": "-",
            "SLICE": "-",
            "HOST": spare["host"],
            "PID": spare["pid"],
            "STATE": "spare",
            "LOSSES": "-",
        }
        for spare in report["spares"]
    ]
    is_any_detached = any(s["detached_seconds"] is not None for s in report["sessions"])
    sessions = [
        {
            "SESSION": session["number"],
            "USER": session["user"] or "-",
            "PROGRAM": session["program"] or "-",
            "PID": _process(session),
            "AGE": _age(session["age_seconds"]),
            "SHARE": f"{session['share']:g}",
            "ARRAYS": session["arrays"],
            "MEMORY": _size(session["bytes"]),
            "STEPS/S": session["steps_per_second"],
            **({"LINK": _link(session["detached_seconds"])} if is_any_detached else {}),
        }
        for session in report["sessions"]
    ]
    return "\n\n".join(
        [
            ", ".join(f"{name} {version}" for name, version in report["versions"].items()),
            *([_table(devices)] if devices else []),
            *([_table(workers)] if len(workers) > 1 or not devices else []),
            _table(sessions) if sessions else "No sessions.",
            *map(_table, filter(None, (allotments, queue, _runs(report.get("runs", []))))),
            "Compilations: {hits} from the cache, {misses} compiled.".format(
                **report["compilations"]
            )
            + _upload_cache(**report.get("upload_cache", {"bytes": 0, "bytes_limit": 0})),
            *(
                f"Another server of yours there has {_describe(other)}"
                for other in report.get("other_servers", ())
            ),
        ]
    )


def _runs(runs: Sequence[Mapping[str, Any]]) -> list[dict[str, object]]:
    finished = [run["number"] for run in runs if run["state"] != "running"]
    hidden = set(finished[:-_FINISHED_RUNS])
    return [
        {
            "RUN": run["number"],
            "USER": _printable(run["user"]),
            "STATE": f"exited with {run['exit_status']}"
            if run["state"] == "exited"
            else run["state"],
            "STARTED": time.strftime("%b %d %H:%M", time.localtime(run["started"])),
            "FOR": "-" if run["seconds"] is None else _age(run["seconds"]),
            "FOLDER": _printable(run["folder"]),
            "COMMAND": _printable(shlex.join(run["command"])),
        }
        for run in runs
        if run["number"] not in hidden
    ]


def _printable(text: str) -> str:
    text = "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)
    return text if len(text) <= _MAX_CELL else f"{text[: _MAX_CELL - 3]}..."


def _upload_cache(bytes: int, bytes_limit: int) -> str:
    text = f"\nYour uploads: {sizes.show(bytes)} kept, of at most {sizes.show(bytes_limit)}."
    return text if bytes_limit else ""


def _process(program: Mapping[str, Any]) -> str:
    return f"{program['pid']} on {program['host']}" if program.get("pid") else "-"


def _pids(pids: Sequence[int]) -> str:
    return ",".join(map(str, pids[:_MAX_PIDS])) + ",..." * (len(pids) > _MAX_PIDS) or "-"


def _holders(
    device: int, allotments: Sequence[Mapping[str, Any]], sessions: Mapping[int, Any]
) -> dict[str, str]:
    def name(allotment: Mapping[str, Any]) -> str:
        first = next(filter(None, map(sessions.get, allotment["sessions"])), None)
        return (
            f"{first['program'] or '-'} ({first['user'] or '-'})" if first else allotment["state"]
        )

    if not (own := [allotment for allotment in allotments if device in allotment["devices"]]):
        return {"HELD BY": "-", "FOR": "-"}
    return {"HELD BY": ", ".join(map(name, own)), "FOR": _age(max(a["seconds"] for a in own))}


def _numbers(numbers: Sequence[int]) -> str:
    if len(numbers) > 2 and numbers[-1] - numbers[0] == len(numbers) - 1:
        return f"{numbers[0]}-{numbers[-1]}"
    return ",".join(map(str, numbers)) or "-"


def _table(rows: Sequence[Mapping[str, object]]) -> str:
    cells = [list(rows[0]), *([str(cell) for cell in row.values()] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def _size(count: int | None) -> str:
    return "-" if count is None else sizes.show(count)


def _link(detached_seconds: float | None) -> str:
    if detached_seconds is None:
        return "up"
    since = time.strftime("%b %d %H:%M:%S", time.localtime(time.time() - detached_seconds))
    return f"detached since {since}"


def _age(seconds: float) -> str:
    minutes, rest = divmod(int(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}"
