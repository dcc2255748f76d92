"""What `pathways status` shows."""

import os
import time
from typing import Any

from pathways_plugin import versions
from pathways_plugin.server.session import Host


def status(host: Host) -> dict[str, Any]:
    platform, cache = host.machine.platform, host.machine.cache
    return {
        "versions": versions.installed(),
        "devices": [
            {
                "id": device.id,
                "platform": device.platform,
                "kind": device.kind,
                "bytes_in_use": host.memory_stats(device.id).get("bytes_in_use"),
            }
            for device in platform.devices
        ],
        "workers": [{"pid": os.getpid(), "slice": 0, "state": "ready"}],
        "sessions": [
            {
                "number": session.number,
                "age_seconds": round(time.monotonic() - session.started, 1),
                "arrays": len(session.arrays),
                "programs": len(session.programs),
                "bytes": session.bytes_held(),
            }
            for session in host.sessions.copy().values()
        ],
        "compilations": {"hits": cache.hits, "misses": cache.misses},
    }
