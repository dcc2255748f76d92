"""What `pathways status` shows."""

import time
from typing import Any

from pathways_plugin.common import versions
from pathways_plugin.server.session import Server


def report(server: Server) -> dict[str, Any]:
    platform, draining = (
        server.runtime.platform,
        {"state": "draining"} if server.is_draining else {},
    )
    holders = [server.allotments.holder_of(device.id) for device in platform.devices]
    # All are asked first, so that the waits for a silent worker's devices overlap.
    asked = [holder[0].ask_memory_stats(holder[1]) if holder else dict for holder in holders]
    return {
        "versions": versions.installed(),
        "devices": [
            {
                "id": device.id,
                "platform": device.platform,
                "kind": device.kind,
                "worker": device.attributes["virtual_task_index"],
                "allotment": holder[0].number if holder else None,
                "bytes_in_use": memory.get("bytes_in_use"),
                "bytes_limit": memory.get("bytes_limit"),
            }
            for device, holder, wait in zip(platform.devices, holders, asked, strict=True)
            for memory in [wait()]
        ],
        "workers": [worker | draining for worker in server.runtime.workers()],
        "sessions": [
            {
                "number": session.number,
                "allotment": session.allotment.number,
                "user": session.identity.user,
                "program": session.identity.program,
                "share": session.identity.share,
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
        **server.allotments.report(),
        "compilations": server.allotments.compilations(),
    }
