"""Starts and stops XLA's profiler, and converts its traces, in the client or in a worker."""

import functools
import gzip
import json
import pathlib
import tempfile
from collections.abc import Mapping
from typing import Any

from jax._src.lib import _profile_data, _profiler

# A span lasts from when it is made until its `with` block ends, or until it is dropped.
Span = _profiler.TraceMe
is_tracing = _profiler.TraceMe.is_enabled
Options, Session = _profiler.ProfileOptions, _profiler.ProfilerSession

CONTINUOUS = "enable_continuous_profiling"
# The options that workers do not get. The client decides when a trace begins and ends and where it
# goes. Python's tracer would slow a server down, and show mostly our own code.
_OF_THE_CLIENT = {"python_tracer_level", "start_timestamp_ns", "duration_ms", "repository_path",
                  "session_id"}  # fmt: skip


def fields_for_workers(options: Any) -> dict[str, Any]:
    names = [name for name, field in vars(Options).items() if isinstance(field, property)]
    return {name: getattr(options, name) for name in names if name not in _OF_THE_CLIENT}


def wants_chunks(advanced_configuration: Mapping[str, Any]) -> bool:
    """Whether continuous profiling is on, which makes a trace in chunks. jaxlib 0.10 has none."""
    return bool(advanced_configuration.get(CONTINUOUS)) and hasattr(_profiler, "export_to_xprof")


def start(fields: Mapping[str, Any]) -> Any:
    """Starts a worker's trace. `fields` comes from the client's `fields_for_workers`."""
    if not hasattr(_profiler, "export_to_xprof"):
        _exporter()  # Made now, as it cannot be during the trace.
    return _session(fields)


def stop(session: Any, in_chunks: bool) -> tuple[bytes, bool]:
    """Gives the trace, and whether it is a file of chunks instead of one serialised XSpace.
    jaxlib makes such a file only by exporting to a folder."""
    if not in_chunks:
        return session.stop(), False
    with tempfile.TemporaryDirectory() as folder:
        session.stop_and_export(folder)
        (file,) = pathlib.Path(folder).rglob("*.xplane.*")
        return file.read_bytes(), file.suffix == ".riegeli"


def _session(fields: Mapping[str, Any]) -> Any:
    options = Options()
    options.python_tracer_level = 0
    for name, value in fields.items():
        setattr(options, name, value)
    return Session(options)


def timeline(xspace: bytes) -> dict[str, Any]:
    """The trace in Chrome's JSON format, which jaxlib makes only by exporting to a folder."""
    with tempfile.TemporaryDirectory() as folder:
        if hasattr(_profiler, "export_to_xprof"):
            _profiler.export_to_xprof(
                _profile_data.ProfileData.from_serialized_xspace(xspace), folder
            )
        else:
            _exporter().export(xspace, folder)
        (file,) = pathlib.Path(folder).rglob("*.trace.json.gz")
        return dict(json.loads(gzip.decompress(file.read_bytes()).decode(errors="replace")))


@functools.cache
def _exporter() -> Any:
    """In jaxlib 0.10 only a session can export, and none can be made during a trace."""
    session = _session({"host_tracer_level": 0})
    session.stop()
    return session
