"""A trace of a server's workers, which lasts as long as its call does."""

import contextlib
import json
import time
from collections.abc import Mapping
from typing import Any, Protocol

from pathways_plugin.profiling.traces import Trace
from pathways_plugin.protocol import extensions, handshake


class _Stream(Protocol):
    def send(self, message: bytes, /) -> None: ...

    def receive(self) -> Any: ...

    def close(self) -> None: ...


class WorkerTraces:
    def __init__(self, stream: _Stream, options: Mapping[str, Any]) -> None:
        """Takes over `stream`, a new call to `PROFILE_METHOD`."""
        self._stream = stream
        try:
            self._stream.send(json.dumps({**options, "protocol": extensions.PROTOCOL}).encode())
            clock, _, protocol = bytes(self._stream.receive()).partition(b" ")
            self._clock_offset_ns = int(clock) - time.time_ns()
            handshake.check_protocol(server=int(protocol or 0))
        except BaseException:
            self._stream.close()
            raise

    def stop(self) -> list[Trace]:
        with contextlib.closing(self._stream) as stream:
            stream.send(b"")
            return [self._receive(*entry) for entry in json.loads(stream.receive()).items()]

    def abandon(self) -> None:
        self._stream.close()

    def _receive(self, name: str, about: Any) -> Trace:
        data = b"".join(self._stream.receive() for _ in range(about["pieces"]))
        return Trace(name, data, about["started_ns"] - self._clock_offset_ns, about["is_chunked"])
