"""An allotment is a set of devices and the processes that own them. Each session runs in one."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

from pathways_plugin.common import config
from pathways_plugin.common.credentials import Caller
from pathways_plugin.common.errors import Code, StatusError
from pathways_plugin.common.specs import Device
from pathways_plugin.protocol.arrays import SpecReader
from pathways_plugin.runtime.interface import Runtime
from pathways_plugin.server.array_table import ArrayTable
from pathways_plugin.server.limits import HOST_MEMORY_BYTES

SHARED = 0  # The number of the allotment of all the devices, for sessions that ask for none.


@dataclasses.dataclass(frozen=True, eq=False)
class Tenant:
    """What an allotment knows of a session."""

    number: int
    user: str
    program: str
    arrays: ArrayTable
    end: Callable[[str], None]
    caller: Caller
    lineage: Sequence[str]


class Allotment:
    def __init__(self, runtime: Runtime, number: int = SHARED) -> None:
        self.runtime, self.number = runtime, number
        self.tenants: set[Tenant] = set()
        self.is_wanted = False  # Whether somebody in the queue is waiting for devices.
        self.waiting_note = ""  # For its sessions' clients, while it is in the queue itself.

    @functools.cached_property
    def specs(self) -> SpecReader:
        return SpecReader(self.runtime.platform.all_devices)

    @functools.cached_property
    def spans_workers(self) -> bool:
        return len({d.attributes["virtual_task_index"] for d in self.runtime.platform.devices}) > 1

    def ask_memory_stats(self, device: int) -> Callable[[], dict[str, int]]:
        """Gives a function that waits for the platform's own figures. If there are none, as while
        the allotment has given way, that gives our accounts of the arrays that sessions hold."""
        wait = self.runtime.ask_memory_stats(device)
        return lambda: wait() or self._own_accounts(self.runtime.platform.all_devices[device])

    def _own_accounts(self, device: Device) -> dict[str, int]:
        place = device.id, device.memory_kinds[0]
        in_use = sum(tenant.arrays.bytes_held()[place] for tenant in self.tenants.copy())
        limit = HOST_MEMORY_BYTES if device.platform == "cpu" else device.bytes_limit
        return {"bytes_in_use": in_use, **({"bytes_limit": limit} if limit else {})}


class Allotments:
    """Those of a server that is one process: only the shared one. allotments/manager.py has the
    subclass for every other server."""

    def __init__(self, shared: Allotment) -> None:
        self.shared = shared
        self.has_workers = False  # Whether this is the head of a cluster.

    def must_queue(self, devices: int) -> bool:
        """Whether a client that asks for that many, or for none, has to make the Queue call."""
        if devices:
            raise StatusError(
                Code.FAILED_PRECONDITION,
                "It runs as a single process, so it cannot give a session devices of its own. "
                f"Unset {config.DEVICES}, or start it without --single-process.",
            )
        return False

    def admit(self, tenant: Tenant, ticket: str, caller: Caller) -> Allotment:
        self.shared.tenants.add(tenant)
        return self.shared

    def release(self, allotment: Allotment, tenant: Tenant) -> None:
        allotment.tenants.discard(tenant)

    def running(self) -> list[Allotment]:
        return [self.shared]

    def holder_of(self, device: int) -> tuple[Allotment, int] | None:
        """Also gives the device's id in that allotment."""
        return self.shared, device

    def compilations(self) -> dict[str, int]:
        return self.shared.runtime.compilations()

    def report(self) -> dict[str, list[dict[str, Any]]]:
        return {"allotments": [], "queue": [], "spares": []}
