"""Makes `jax.profiler` capture the workers too.

The hooks sit below its functions: as a program's first JAX call, one of those is already running
by the time that we are loaded.

Upstream limit: it traces only this process.
"""

import contextlib
import functools
import sys
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import jax
from jax._src import profiler, xla_bridge
from jax._src.lib import _profile_data, _profiler

from pathways_plugin.compat.patches import wrap


class Hooks(Protocol):
    def record(self, options: Any) -> Any:
        """Gives something whose `stop` gives the traces, or None if no server of ours is in use."""

    def merge(self, traces: Sequence[Any]) -> bytes: ...

    def write(self, location: str, run: str, captured: Sequence[Any]) -> None: ...

    def serve(self, port: int) -> Any:
        """Gives something with a `stop` method."""


def install(hooks: Hooks) -> None:
    class Data(_profile_data.ProfileData):  # type: ignore[misc]
        """Most programs only export it, so its traces are merged when they are first looked at."""

        traces: Sequence[Any]

        @functools.cached_property
        def _merged(self) -> Any:
            return _profile_data.ProfileData(hooks.merge(self.traces))

        @property
        def planes(self) -> Any:
            return self._merged.planes

        def find_plane_with_name(self, name: str) -> Any:
            return self._merged.find_plane_with_name(name)

    class Session:
        def __init__(self, recording: Any, run: str) -> None:
            self._recording, self._run = recording, run

        def stop(self) -> bytes:
            with _ending_the_trace_on_failure():
                return hooks.merge(self._recording.stop())

        def stop_and_export(self, location: str) -> None:
            with _ending_the_trace_on_failure():
                hooks.write(location, self._run, self._recording.stop())

        def stop_and_get_profile_data(self) -> Any:
            data = Data(b"")
            with _ending_the_trace_on_failure():
                data.traces = self._recording.stop()
            return data

    class Library:
        """Stands in for jaxlib's module, as `jax.profiler` alone sees it."""

        def __getattr__(self, name: str) -> Any:
            return getattr(_profiler, name)

        def ProfilerSession(self, options: Any = None) -> Any:
            options = options or _profiler.ProfileOptions()
            if recording := hooks.record(options):
                return Session(recording, options.session_id)
            return _profiler.ProfilerSession(options)

        def start_server(self, port: int) -> Any:
            return hooks.serve(port)

        def export_to_xprof(self, data: Any, location: str, session_id: str = "") -> None:
            if isinstance(data, Data):
                hooks.write(location, session_id, data.traces)
            else:
                _profiler.export_to_xprof(data, location, session_id)

    profiler._profiler = Library()


@contextlib.contextmanager
def _ending_the_trace_on_failure() -> Iterator[None]:
    try:
        yield
    except BaseException:
        profiler._profile_state.reset()  # Or no trace could be started again.
        raise


def attribute_of_each_backend(name: str) -> list[Any]:
    """Without starting any."""
    return [getattr(client, name, None) for client in xla_bridge._backends.copy().values()]


def has_another_server() -> bool:
    """jaxlib's own, or that of pathwaysutils."""
    theirs = getattr(sys.modules.get("pathwaysutils.profiling"), "_profiler_thread", None)
    return bool(theirs) or isinstance(profiler._profiler_server, _profiler.ProfilerServer)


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
