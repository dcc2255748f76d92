"""What `jax.profiler` does differently against our server."""

import os
from collections.abc import Callable, Sequence
from typing import Any

from pathways_plugin.client.servers import Server
from pathways_plugin.common import storage
from pathways_plugin.common.address import Endpoint
from pathways_plugin.common.logs import logger
from pathways_plugin.compat import imports
from pathways_plugin.protocol import extensions


class Hooks:
    """Each imports what it needs, as most programs never profile."""

    def __init__(self) -> None:
        self.newest: tuple[Endpoint, int] | None = None

    def server(self) -> tuple[Endpoint, int] | None:
        """With the session's id. There is none once `clear_backends` has ended the session."""
        from pathways_plugin.compat.patches import profiler

        sessions = profiler.attribute_of_each_backend(extensions.SESSION_ATTRIBUTE)
        return self.newest if self.newest and self.newest[1] in sessions else None

    def record(self, options: Any) -> Any:
        from pathways_plugin.profiling.recording import Recording

        return (server := self.server()) and Recording(options, server)

    def merge(self, traces: Sequence[Any]) -> bytes:
        from pathways_plugin.profiling import merged_trace

        return merged_trace.merge(traces)

    def write(self, location: str, run: str, captured: Sequence[Any]) -> None:
        from pathways_plugin.profiling import traces

        location = location if storage.is_url(location) else os.path.abspath(location)
        traces.write_run(traces.run_folder(location, run), captured)

    def serve(self, port: int) -> Any:
        from pathways_plugin.profiling import endpoint

        return endpoint.Endpoint(port, self.server)


_hooks = Hooks()


def switch_on(server: Server, attempt: Callable[[str, Callable[[], None]], None]) -> None:
    """For each new client. `attempt` installs a feature, and warns if that fails."""
    from pathways_plugin.compat.patches import profiler

    is_installed, _hooks.newest = _hooks.newest, (server.endpoint, server.session_id)
    if is_installed:
        return
    if profiler.has_another_server():
        logger.warning(
            "jax.profiler.start_server was called before JAX had started, so XProf cannot capture "
            "the workers through it. Call jax.devices() first."
        )
    profiler.install(_hooks)
    profiler.install_stop_server()
    imports.when_imported(
        "pathwaysutils.profiling",
        lambda: attempt("pathwaysutils' profiler", profiler.take_over_from_pathwaysutils),
    )
