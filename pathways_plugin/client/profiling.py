"""What `jax.profiler` does differently against our server."""

import os
from collections.abc import Callable, Sequence
from typing import Any

from pathways_plugin import storage
from pathways_plugin.client.servers import Server
from pathways_plugin.compat import imports
from pathways_plugin.errors import Code, StatusError
from pathways_plugin.log import logger


def switch_on(server: Server, attempt: Callable[[str, Callable[[], None]], None]) -> None:
    """`attempt` installs a feature, and warns if that fails."""
    from pathways_plugin.compat.patches import profiler

    profiler.install(Hooks(server))
    profiler.install_stop_server()
    imports.when_imported(
        "pathwaysutils.profiling",
        lambda: attempt("pathwaysutils' profiler", profiler.take_over_from_pathwaysutils),
    )


class Hooks:
    """Each imports what it needs, as most programs never profile."""

    def __init__(self, server: Server) -> None:
        self._server = server

    def start_workers(self, options: Any) -> Callable[[], Sequence[Any]]:
        from pathways_plugin.client.worker_traces import WorkerTraces

        settings = {
            "session": self._server.session_id,
            "host_tracer_level": options.host_tracer_level,
            "advanced_configuration": dict(options.advanced_configuration),
        }
        try:
            workers = WorkerTraces(self._server.endpoint, settings)
        except StatusError as error:
            if error.code == Code.ALREADY_EXISTS:  # pathwaysutils is tracing them for us.
                return list
            raise RuntimeError(f"Cannot trace the Pathways workers: {error.message}") from None

        def stop() -> Sequence[Any]:
            try:
                return workers.stop()
            except StatusError as error:  # The client's trace may show what went wrong.
                logger.warning("this profile will lack the workers' traces: %s", error.message)
                return []

        return stop

    def write(
        self, location: str, run: str, xspace: bytes, started_ns: int, workers: Sequence[Any]
    ) -> None:
        from pathways_plugin import traces

        location = location if storage.is_url(location) else os.path.abspath(location)
        ours = traces.Trace(traces.process_name("client"), xspace, started_ns)
        traces.write_run(traces.run_folder(location, run), [ours, *workers])

    def serve(self, port: int) -> Any:
        from pathways_plugin.client.profiling_endpoint import Endpoint

        return Endpoint(port)
