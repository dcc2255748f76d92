"""Traces a server's or a worker's own process, for one owner at a time, as XLA allows."""

import dataclasses
import threading
import time
from collections.abc import Mapping
from typing import Any

from pathways_plugin.common.errors import Code, StatusError, as_status
from pathways_plugin.compat import profiler
from pathways_plugin.profiling import traces

ALREADY_TRACING = StatusError(
    Code.FAILED_PRECONDITION,
    "The server is already being traced, and takes one trace at a time. Try again once that has "
    "stopped.",
)


@dataclasses.dataclass(frozen=True)
class TraceOptions:
    fields: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # A ProfileOptions' fields.
    may_chunk: bool = False  # Whether its reader can take a trace in chunks.


class Tracer:
    """Both methods can take seconds."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._lock = threading.Lock()
        self._owner: object = None
        self._session: Any = None
        self._started_ns, self._in_chunks = 0, False

    def start(self, owner: object, options: TraceOptions) -> None:
        with self._lock:
            if self._owner is not None:
                raise as_status(ALREADY_TRACING)
            self._started_ns = time.time_ns()
            self._session = profiler.start(options.fields)
            advanced = options.fields.get("advanced_configuration", {})
            self._in_chunks = options.may_chunk and profiler.wants_chunks(advanced)
            self._owner = owner

    def stop(self, owner: object) -> list[traces.Trace]:
        """Gives nothing unless `owner` is tracing."""
        with self._lock:
            if self._owner is not owner:
                return []
            session, self._session, self._owner = self._session, None, None
            data, is_chunked = profiler.stop(session, self._in_chunks)
            name = traces.process_name(self._name)
            return [traces.Trace(name, data, self._started_ns, is_chunked)]
