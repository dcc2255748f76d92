"""XLA's profiler."""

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


def start(host_tracer_level: int, advanced_configuration: Mapping[str, Any]) -> Any:
    """Its `stop` gives a serialised XSpace."""
    if not hasattr(_profiler, "export_to_xprof"):
        _exporter()
    return _session(host_tracer_level, advanced_configuration)


def _session(host_tracer_level: int, advanced_configuration: Mapping[str, Any]) -> Any:
    options = _profiler.ProfileOptions()
    options.python_tracer_level = 0  # It would slow the server down, and show only our own code.
    options.host_tracer_level = host_tracer_level
    options.advanced_configuration = dict(advanced_configuration)
    return _profiler.ProfilerSession(options)


def timeline(xspace: bytes) -> dict[str, Any]:
    """In Chrome's format. jaxlib converts only as it exports."""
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
    session = _session(0, {})
    session.stop()
    return session
