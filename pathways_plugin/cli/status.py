"""`pathways status`"""

import argparse
import json
from collections.abc import Sequence
from typing import Any

import grpc

from pathways_plugin.cli import targets
from pathways_plugin.errors import SetupError
from pathways_plugin.wire import extensions, messages

_TIMEOUT_SECONDS = 10


def run(arguments: argparse.Namespace) -> None:
    server = targets.named_in(arguments)
    options = [("grpc.enable_http_proxy", int(not server.is_local))]
    try:
        with grpc.insecure_channel(str(server), options) as channel:
            ask: Any = channel.unary_unary(extensions.STATUS_METHOD)
            reply = ask(b"", timeout=_TIMEOUT_SECONDS)
    except grpc.RpcError as error:
        raise SetupError(f"No `pathways serve` answers at {server}: {error.details()}") from None
    report = json.loads(messages.StatusReport.FromString(reply).json)
    print(json.dumps(report, indent=2) if arguments.json else _describe(report))


def _describe(report: dict[str, Any]) -> str:
    devices = [
        [device["id"], device["platform"], device["kind"], _size(device["bytes_in_use"])]
        for device in report["devices"]
    ]
    sessions = [
        [s["number"], f"{s['age_seconds']:.0f} s", s["arrays"], s["programs"], _size(s["bytes"])]
        for s in report["sessions"]
    ]
    return "\n\n".join(
        [
            ", ".join(f"{name} {version}" for name, version in report["versions"].items()),
            _table(["DEVICE", "PLATFORM", "KIND", "IN USE"], devices),
            _table(["SESSION", "AGE", "ARRAYS", "PROGRAMS", "MEMORY"], sessions)
            if sessions
            else "No sessions.",
            "Compilations: {hits} from the cache, {misses} compiled.".format(
                **report["compilations"]
            ),
        ]
    )


def _table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    cells = [[str(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def _size(count: int | None) -> str:
    if count is None:
        return "unknown"
    for unit, size in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count} B"
