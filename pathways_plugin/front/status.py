"""What `pathways status` shows."""

import collections
import time
from collections.abc import Callable
from typing import Any

from pathways_plugin.common import lineage, versions
from pathways_plugin.common.specs import Device
from pathways_plugin.server.allotment import memory_limit
from pathways_plugin.server.session import Server


def report(server: Server) -> dict[str, Any]:
    allotments, draining = server.allotments, {"state": "draining"} if server.is_draining else {}
    # All are asked first, so that the waits for a silent worker's devices overlap.
    asked = collections.defaultdict[int, dict[int, Callable[[], dict[str, int]]]](dict)
    for holder in allotments.holders():
        for own, id in enumerate(holder.server_ids):
            asked[id][holder.number] = holder.ask_memory_stats(own)
    return {
        "versions": versions.installed(),
        "devices": [
            _device(device, {number: wait() for number, wait in asked[device.id].items()})
            for device in allotments.platform.devices
        ],
        "workers": [worker | draining for worker in allotments.workers()],
        "sessions": [
            {
                "number": session.number,
                "allotment": session.allotment.number,
                "user": session.identity.user,
                "program": session.identity.program,
                **lineage.place(session.identity.lineage),
                "share": session.identity.share or 1.0,
                "steps": session.dispatcher.steps,
                "steps_per_second": round(session.steps_per_second(), 1),
                "age_seconds": round(time.monotonic() - session.started, 1),
                "detached_seconds": (since := session.detached_seconds) and round(since, 1),
                "arrays": len(session.arrays),
                "programs": len(session.programs),
                "bytes": session.bytes_held(),
            }
            for session in server.sessions.copy().values()
        ],
        **allotments.report(),
        "compilations": allotments.compilations(),
    }


def _device(device: Device, memory: dict[int, dict[str, int]]) -> dict[str, Any]:
    """`memory` has the figures of each of its holders, oldest first."""
    first = next(iter(memory.values()), {})
    return {
        "id": device.id,
        "platform": device.platform,
        "kind": device.kind,
        "worker": device.attributes["virtual_task_index"],
        "allotment": next(iter(memory), None),
        "bytes_in_use": sum(figures.get("bytes_in_use", 0) for figures in memory.values()),
        "bytes_limit": first.get("bytes_limit", memory_limit(device)),
    }
