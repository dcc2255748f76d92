"""XLA's profiler."""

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
    options = _profiler.ProfileOptions()
    options.python_tracer_level = 0  # It would slow the server down, and show only our own code.
    options.host_tracer_level = host_tracer_level
    options.advanced_configuration = dict(advanced_configuration)
    return _profiler.ProfilerSession(options)


def timeline(xspace: bytes) -> dict[str, Any]:
    """In Chrome's format. jaxlib converts only as it exports, which only a session can do."""
    options = _profiler.ProfileOptions()
    options.python_tracer_level = options.host_tracer_level = 0
    with tempfile.TemporaryDirectory() as folder:
        if hasattr(_profiler, "export_to_xprof"):
            _export(_profile_data.ProfileData.from_serialized_xspace(xspace), folder)
        else:
            exporter = _profiler.ProfilerSession(options)
            exporter.stop()
            exporter.export(xspace, folder)
        (file,) = pathlib.Path(folder).rglob("*.trace.json.gz")
        return dict(json.loads(gzip.decompress(file.read_bytes()).decode(errors="replace")))


_export: Any = getattr(_profiler, "export_to_xprof", None)  # Newer than jax 0.10.
