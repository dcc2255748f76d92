"""Makes `jax.profiler` capture the workers too.

The hooks sit below its functions: as a program's first JAX call, one of those is already running
by the time that we are loaded.

Upstream limit: it traces only this process.
"""

import sys
import time
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax
from jax._src import profiler
from jax._src.lib import _profile_data, _profiler

from pathways_plugin.compat.patches import wrap


class Hooks(Protocol):
    def start_workers(self, options: Any) -> Callable[[], Sequence[Any]]:
        """Gives the function that stops them, and gives their traces."""

    def write(
        self, location: str, run: str, xspace: bytes, started_ns: int, workers: Sequence[Any]
    ) -> None: ...

    def serve(self, port: int) -> Any:
        """Gives something with a `stop` method."""


class _Data(_profile_data.ProfileData):  # type: ignore[misc]
    traces: tuple[bytes, int, Sequence[Any]]


def install(hooks: Hooks) -> None:
    class Session:
        def __init__(self, options: Any) -> None:
            self._run = options.session_id
            self._stop_workers = hooks.start_workers(options)
            self._started_ns = time.time_ns()
            self._local = _profiler.ProfilerSession(options)

        def _traces(self) -> tuple[bytes, int, Sequence[Any]]:
            return self._local.stop(), self._started_ns, self._stop_workers()

        def stop(self) -> bytes:
            return self._traces()[0]

        def stop_and_export(self, location: str) -> None:
            try:
                hooks.write(location, self._run, *self._traces())
            except BaseException:
                profiler._profile_state.reset()  # Or no trace could be started again.
                raise

        def stop_and_get_profile_data(self) -> Any:
            traces = self._traces()
            data = _Data(traces[0])
            data.traces = traces
            return data

    class Library:
        """Stands in for jaxlib's module, as `jax.profiler` alone sees it."""

        ProfilerSession = Session

        def __getattr__(self, name: str) -> Any:
            return getattr(_profiler, name)

        def start_server(self, port: int) -> Any:
            return hooks.serve(port)

        def export_to_xprof(self, data: Any, location: str, session_id: str = "") -> None:
            if isinstance(data, _Data):
                hooks.write(location, session_id, *data.traces)
            else:
                _profiler.export_to_xprof(data, location, session_id)

    profiler._profiler = Library()


def take_over_from_pathwaysutils() -> None:
    """`initialize()` routes `jax.profiler` to these functions, which take only gs:// folders."""
    theirs: Any = sys.modules["pathwaysutils.profiling"]

    @wrap(theirs, "start_trace")
    def start_trace(original: Any, log_dir: Any, *, max_num_hosts: int = 0, **options: Any) -> Any:
        return theirs._original_start_trace(log_dir, **options)

    @wrap(theirs, "stop_trace")
    def stop_trace(original: Any) -> Any:
        # Their experimental API, and a call that was under way as we loaded, start their own.
        return original() if theirs._profile_state.executable else theirs._original_stop_trace()

    @wrap(theirs, "start_server")
    def start_server(original: Any, port: int, requires_backend: bool = True) -> None:
        if profiler._profiler_server is not None or theirs._profiler_thread is not None:
            raise RuntimeError("Only one profiler server can be active at a time.")
        profiler._profiler_server = profiler._profiler.start_server(port)

    @wrap(theirs, "stop_server")
    def stop_server(original: Any) -> None:
        if not _stop_our_server():
            original()


def install_stop_server() -> None:
    """JAX only drops its reference, which does nothing while the program keeps one."""
    if jax.profiler.stop_server.__module__ != profiler.__name__:
        return  # It is pathwaysutils'.

    @wrap(jax.profiler, "stop_server")
    def stop_server(original: Any) -> None:
        if not _stop_our_server():
            original()


def _stop_our_server() -> bool:
    if stop := getattr(profiler._profiler_server, "stop", None):
        profiler._profiler_server = None
        stop()
    return stop is not None
