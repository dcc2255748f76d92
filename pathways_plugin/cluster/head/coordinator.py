"""jax.distributed's coordination service, which the head runs for its workers: one for each job."""

from typing import Any

from pathways_plugin.common import threads
from pathways_plugin.compat import distributed
from pathways_plugin.rpc import sockets


class Coordinator:
    def __init__(self, host: str) -> None:
        self._host = host
        self._service: Any = None

    def restart(self, processes: int) -> int:
        """Gives the new service's port."""
        with sockets.listen_anywhere(self._host) as probe:
            port: int = probe.getsockname()[1]
        address = f"[{self._host}]:{port}" if ":" in self._host else f"{self._host}:{port}"
        service = distributed.start_coordinator(address, processes)
        self.close()
        self._service = service
        return port

    def close(self) -> None:
        old, self._service = self._service, None
        if old:  # On a thread, as it waits for the calls of processes that may be frozen.
            threads.start("coordinator", old.shutdown, on_failure=threads.carry_on)
