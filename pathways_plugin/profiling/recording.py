"""One trace of this process and of its server's workers, taken together."""

import time
from typing import Any

from pathways_plugin.common.address import Endpoint
from pathways_plugin.common.errors import Code, StatusError, as_status
from pathways_plugin.common.logs import logger
from pathways_plugin.compat import profiler
from pathways_plugin.profiling import traces
from pathways_plugin.profiling.worker_traces import WorkerTraces
from pathways_plugin.protocol import extensions
from pathways_plugin.rpc import client as rpc


class Recording:
    def __init__(
        self, options: Any, server: tuple[Endpoint, int] | None, may_chunk: bool = True
    ) -> None:
        """`options` is a `jax.profiler.ProfileOptions`. `server` comes with the session's id."""
        # XLA would wait for that time too, but only here, and the workers would start early.
        time.sleep(max(0, options.start_timestamp_ns - time.time_ns()) / 1e9)
        self._fields = profiler.fields_for_workers(options)
        self._chunks = may_chunk and profiler.wants_chunks(options.advanced_configuration)
        self._workers = self._start_workers(*server) if server else None
        self._started_ns = time.time_ns()
        self.loss: StatusError | None = None  # After `stop`: what took the workers' traces.
        try:
            self._local = profiler.Session(options)
        except BaseException:
            self._abandon_workers()
            raise

    def stop(self) -> list[traces.Trace]:
        """This process's trace comes first."""
        try:
            data, is_chunked = profiler.stop(self._local, self._chunks)
        except BaseException:
            self._abandon_workers()
            raise
        ours = traces.Trace(traces.process_name("client"), data, self._started_ns, is_chunked)
        if not self._workers:
            return [ours]
        try:
            theirs = self._workers.stop()
        except StatusError as error:  # Keeps the client's trace, which may show what went wrong.
            logger.warning("this profile will lack the workers' traces: %s", error.message)
            self.loss = as_status(error) if error.code == Code.DATA_LOSS else None
            return [ours]
        if ours.is_chunked and not all(trace.is_chunked for trace in theirs):
            logger.warning(
                "the server could not apply %s to the workers' traces. Upgrade JAX there.",
                profiler.CONTINUOUS,
            )
        return [ours, *theirs]

    def _start_workers(self, server: Endpoint, session: int) -> WorkerTraces | None:
        options = {**self._fields, "session": session, "may_chunk": self._chunks}
        headers = {extensions.SESSION_HEADER: str(session)}
        try:
            return WorkerTraces(rpc.Stream(server, extensions.PROFILE_METHOD, headers), options)
        except StatusError as error:
            if error.code == Code.ALREADY_EXISTS:  # pathwaysutils is tracing them for us.
                return None
            if error.code == Code.PERMISSION_DENIED:  # Another user's arrival is no reason to fail.
                logger.warning("this profile will lack the workers' traces: %s", error.message)
                return None
            raise RuntimeError(f"Cannot trace the Pathways workers: {error.message}") from None

    def _abandon_workers(self) -> None:
        if self._workers:
            self._workers.abandon()
