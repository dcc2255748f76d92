"""A trace of a server's workers, which lasts as long as its call does."""

import contextlib
import json
import time
from collections.abc import Mapping
from typing import Any

from pathways_plugin.client import rpc
from pathways_plugin.client.endpoint import Endpoint
from pathways_plugin.traces import Trace
from pathways_plugin.wire import extensions


class WorkerTraces:
    def __init__(self, server: Endpoint, options: Mapping[str, Any]) -> None:
        self._stream = rpc.Stream(server, extensions.PROFILE_METHOD, {})
        try:
            self._stream.send(json.dumps(options).encode())
            self._clock_lead_ns = int(self._stream.receive()) - time.time_ns()
        except BaseException:
            self._stream.close()
            raise

    def stop(self) -> list[Trace]:
        with contextlib.closing(self._stream) as stream:
            stream.send(b"")
            starts, lead = json.loads(stream.receive()), self._clock_lead_ns
            return [Trace(name, stream.receive(), start - lead) for name, start in starts.items()]
