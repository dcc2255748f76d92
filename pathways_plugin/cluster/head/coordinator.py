"""jax.distributed's coordination service, which the head runs for its workers: one for each job."""

from typing import Any

from pathways_plugin.common import threads
from pathways_plugin.common.address import TcpAddress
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
        service = distributed.start_coordinator(str(TcpAddress(self._host, port)), processes)
        self.close()
        self._service = service
        return port

    def close(self) -> None:
        old, self._service = self._service, None
        if old:  # On a thread, as it waits for the calls of processes that may be frozen.
            threads.start("coordinator", old.shutdown, on_failure=threads.carry_on)
