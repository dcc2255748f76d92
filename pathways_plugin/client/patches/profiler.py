"""Makes `jax.profiler` capture the workers too.

It replaces the jaxlib module beneath `jax.profiler`, and not that module's own functions. When one
of those is a program's first JAX call, it is already running by the time that we are loaded.
The profiling code is imported late, as most programs never profile.
"""

import contextlib
import functools
import os
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import jax
from jax._src import profiler, xla_bridge
from jax._src.lib import _profile_data, _profiler

from pathways_plugin.client import servers
from pathways_plugin.client.patches import wrap
from pathways_plugin.common import storage
from pathways_plugin.common.address import Endpoint
from pathways_plugin.common.logs import logger
from pathways_plugin.common.user_folders import SCHEME
from pathways_plugin.compat import proxy


def install() -> None:
    theirs = getattr(sys.modules.get("pathwaysutils.profiling"), "_profiler_thread", None)
    if theirs or isinstance(profiler._profiler_server, _profiler.ProfilerServer):
        logger.warning(
            "jax.profiler.start_server was called before JAX had started, so XProf cannot capture "
            "the workers through it. Call jax.devices() first."
        )
    profiler._profiler = _ProfilerModule()


class _ProfilerModule:
    """jaxlib's `_profiler` module, with three functions changed."""

    def __getattr__(self, name: str) -> Any:
        return getattr(_profiler, name)

    def ProfilerSession(self, options: Any = None) -> Any:
        options, server = options or _profiler.ProfileOptions(), _current_server()
        return _Session(options, server) if server else _profiler.ProfilerSession(options)

    def start_server(self, port: int) -> Any:
        from pathways_plugin.profiling import endpoint

        return endpoint.ProfilerPort(port, _current_server)

    def export_to_xprof(self, data: Any, location: str, session_id: str = "") -> None:
        if isinstance(data, _ProfileData):
            _write(location, session_id, data.traces)
            _raise_if(data.loss)
        else:
            _profiler.export_to_xprof(data, location, session_id)


class _Session:
    """Like jaxlib's `ProfilerSession`, for this process and the workers together."""

    def __init__(self, options: Any, server: tuple[Endpoint, int]) -> None:
        from pathways_plugin.profiling.recording import Recording

        self._recording, self._run = Recording(options, server), options.session_id

    def stop(self) -> bytes:
        with _ending_the_trace_on_failure():
            captured = self._recording.stop()
            _raise_if(self._recording.loss)
            return _merge(captured)

    def stop_and_export(self, location: str) -> None:
        with _ending_the_trace_on_failure():
            _write(location, self._run, self._recording.stop())
            _raise_if(self._recording.loss)

    def stop_and_get_profile_data(self) -> Any:
        data = _ProfileData(b"")
        with _ending_the_trace_on_failure():
            data.traces, data.loss = self._recording.stop(), self._recording.loss
        return data


class _ProfileData(_profile_data.ProfileData):  # type: ignore[misc]
    """Merges its traces lazily, since most programs only export them."""

    traces: Sequence[Any]
    loss: Exception | None

    @functools.cached_property
    def _merged(self) -> Any:
        _raise_if(self.loss)
        return _profile_data.ProfileData(_merge(self.traces))

    @property
    def planes(self) -> Any:
        return self._merged.planes

    def find_plane_with_name(self, name: str) -> Any:
        return self._merged.find_plane_with_name(name)


def _current_server() -> tuple[Endpoint, int] | None:
    """The server and the session's id. It starts no backend, so `clear_backends` makes it None."""
    server = servers.of(xla_bridge._backends.get(proxy.NAME))
    return (server.endpoint, server.session_id) if server else None


def _merge(captured: Sequence[Any]) -> bytes:
    from pathways_plugin.profiling import merged_trace

    return merged_trace.merge(captured)


def _write(location: str, run: str, captured: Sequence[Any]) -> None:
    from pathways_plugin.profiling import traces

    location = location if storage.is_url(location) else os.path.abspath(location)
    write = _write_on_the_server if location.startswith(SCHEME) else None
    traces.write_run(traces.run_folder(location, run), captured, write=write)


def _write_on_the_server(path: str, data: bytes) -> None:
    from pathways_plugin.files.paths import ServerPath

    (file := ServerPath(path)).parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(data)


def _raise_if(loss: Exception | None) -> None:
    """The workers' traces were lost. The client's own is written first, where it can be."""
    if loss:
        raise jax.errors.JaxRuntimeError(str(loss))


@contextlib.contextmanager
def _ending_the_trace_on_failure() -> Iterator[None]:
    try:
        yield
    except BaseException:
        profiler._profile_state.reset()  # Or JAX would refuse to start another trace.
        raise


def take_over_from_pathwaysutils() -> None:
    """`initialize()` routes `jax.profiler` to these functions. They now lead back to JAX's."""
    theirs: Any = sys.modules["pathwaysutils.profiling"]

    @wrap(theirs, "start_trace")
    def start_trace(original: Any, log_dir: Any, *, max_num_hosts: int = 0, **options: Any) -> Any:
        return theirs._original_start_trace(log_dir, **options)

    @wrap(theirs, "stop_trace")
    def stop_trace(original: Any) -> Any:
        # pathwaysutils can still start a trace itself: through its experimental API, or in a
        # `start_trace` that was under way when we were loaded.
        return original() if theirs._profile_state.executable else theirs._original_stop_trace()

    @wrap(theirs, "start_server")
    def start_server(original: Any, port: int, requires_backend: bool = True) -> None:
        if profiler._profiler_server is not None or theirs._profiler_thread is not None:
            raise RuntimeError("Only one profiler server can be active at a time.")
        profiler._profiler_server = profiler._profiler.start_server(port)

    wrap(theirs, "stop_server")(_stop_server)


def install_stop_server() -> None:
    if jax.profiler.stop_server.__module__ == profiler.__name__:  # Or else it is pathwaysutils'.
        wrap(jax.profiler, "stop_server")(_stop_server)


def _stop_server(original: Any) -> None:
    if stop := getattr(profiler._profiler_server, "stop", None):  # Only ours has that method.
        profiler._profiler_server = None
        stop()
    else:
        original()
