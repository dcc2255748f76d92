"""Writes the traces of several processes as one run, laid out as XProf expects."""

import dataclasses
import gzip
import json
import os
import pathlib
import re
import time
from collections.abc import Callable, Sequence
from typing import Any

from pathways_plugin.common import storage
from pathways_plugin.compat import profiler


@dataclasses.dataclass(frozen=True)
class Trace:
    name: str
    xspace: bytes
    started_ns: int  # By this machine's clock. Its events are counted from then.
    is_chunked: bool = False  # Then `xspace` is a Riegeli file of several, which can pass 2 GB.


def process_name(role: str) -> str:
    """With the role, since a client and a worker may share a host. JAX uses the host alone."""
    return f"{role}-{os.uname().nodename}"


def run_folder(location: str, run: str) -> str:
    return f"{location.rstrip('/')}/plugins/profile/{run or time.strftime('%Y_%m_%d_%H_%M_%S')}"


def write_run(
    folder: str,
    traces: Sequence[Trace],
    with_timeline: bool = True,
    write: Callable[[str, bytes], None] | None = None,
) -> None:
    """One file for each process, and one timeline of them all: JAX expects only one a run."""
    write = write or _write
    names = [re.sub(r"[^\w.-]", "_", trace.name) for trace in traces]
    for name, trace in zip(names, traces, strict=True):
        write(f"{folder}/{name}.xplane.{'riegeli' if trace.is_chunked else 'pb'}", trace.xspace)
    # Plain JAX makes no timeline of chunks either.
    if with_timeline and not any(trace.is_chunked for trace in traces):
        timeline = json.dumps(_merge(traces)).encode()
        write(f"{folder}/{names[0]}.trace.json.gz", gzip.compress(timeline, compresslevel=3))


def _merge(traces: Sequence[Trace]) -> dict[str, Any]:
    first = min(trace.started_ns for trace in traces)
    events, pids = [], dict[tuple[str, int], int]()
    for trace in traces:
        timeline = profiler.timeline(trace.xspace)
        for event in filter(None, timeline["traceEvents"]):
            event["pid"] = pids.setdefault((trace.name, event["pid"]), len(pids) + 1)
            if "ts" in event:
                event["ts"] += (trace.started_ns - first) / 1000
            elif event["name"] == "process_name":
                event["args"]["name"] = f"{trace.name} {event['args']['name']}"
            events.append(event)
    return {**timeline, "traceEvents": events}


def _write(location: str, data: bytes) -> None:
    if storage.is_url(location):
        import tensorstore

        store = tensorstore.KvStore.open(storage.kvstore(storage.resolve(location))).result()
        store.write(b"", data).result()
    else:
        path = pathlib.Path(location)
        os.makedirs(path.parent, exist_ok=True)
        path.unlink(missing_ok=True)  # Or writing would follow a link, out of --storage-root.
        path.write_bytes(data)
