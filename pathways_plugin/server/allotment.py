"""An allotment is a set of devices and the processes that own them. Each session runs in one."""

import dataclasses
import functools
import os
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from pathways_plugin.common import config
from pathways_plugin.common.credentials import Caller
from pathways_plugin.common.errors import Code, StatusError
from pathways_plugin.common.specs import Device, Platform
from pathways_plugin.common.storage import Roots
from pathways_plugin.protocol.arrays import SpecReader
from pathways_plugin.runtime.interface import Runtime
from pathways_plugin.server.activity import Identity
from pathways_plugin.server.array_table import ArrayTable
from pathways_plugin.server.limits import HOST_MEMORY_BYTES


@dataclasses.dataclass(frozen=True, eq=False)
class Tenant:
    """What an allotment knows of a session."""

    number: int
    identity: Identity
    caller: Caller
    arrays: ArrayTable
    end: Callable[[str], None]


class Allotment:
    def __init__(self, runtime: Runtime, number: int = 0) -> None:
        self.runtime, self.number = runtime, number
        self.server_ids: Sequence[int] = range(len(runtime.platform.devices))  # Of its devices.
        self.tenants: set[Tenant] = set()
        self.is_wanted = False  # Whether somebody in the queue is waiting for devices.
        self.waiting_note = ""  # For its sessions' clients, while it is in the queue itself.

    @functools.cached_property
    def specs(self) -> SpecReader:
        return SpecReader(self.runtime.platform.all_devices)

    @functools.cached_property
    def spans_workers(self) -> bool:
        return len({d.attributes["virtual_task_index"] for d in self.runtime.platform.devices}) > 1

    def server_id(self, device: int) -> int:
        """The same for every allotment that has that device. The CPU beside one is negative."""
        is_beside, index = divmod(device, len(self.server_ids))
        return ~self.server_ids[index] if is_beside else self.server_ids[index]

    def ask_memory_stats(self, device: int) -> Callable[[], dict[str, int]]:
        """Gives a function that waits for the platform's own figures. If there are none, as while
        the allotment has given way, that gives our accounts of the arrays that sessions hold."""
        wait = self.runtime.ask_memory_stats(device)
        return lambda: wait() or self._own_accounts(self.runtime.platform.all_devices[device])

    def _own_accounts(self, device: Device) -> dict[str, int]:
        place = device.id, device.memory_kinds[0]
        in_use = sum(tenant.arrays.bytes_held()[place] for tenant in self.tenants.copy())
        limit = memory_limit(device)
        return {"bytes_in_use": in_use, **({"bytes_limit": limit} if limit else {})}


def memory_limit(device: Device) -> int | None:
    return HOST_MEMORY_BYTES if device.platform == "cpu" else device.bytes_limit or None


class Allotments(Protocol):
    """A server's. allotments/manager.py has those of a server with device processes."""

    platform: Platform  # It has no devices while the server is starting.
    roots: Roots
    is_cluster: bool  # Whether this is the head of a cluster.

    def must_queue(self, devices: int, has_xla_flags: bool) -> bool:
        """Whether such a client has to make the Queue call. Raises if it could never start."""

    def admit(self, tenant: Tenant, ticket: str) -> Allotment: ...

    def release(self, allotment: Allotment, tenant: Tenant) -> None: ...

    def running(self) -> list[Allotment]: ...

    def holders(self) -> list[Allotment]:
        """Those that hold devices, with any whose processes are starting or ending."""

    def workers(self) -> list[dict[str, Any]]:
        """A row for each, as `pathways status --json` shows it."""

    def compilations(self) -> dict[str, int]: ...

    def report(self) -> dict[str, Any]: ...


class SingleProcess:
    """The `Allotments` of a server that has opened the devices itself: one, for every session."""

    def __init__(self, runtime: Runtime) -> None:
        self.platform, self.roots, self.is_cluster = runtime.platform, runtime.roots, False
        self._only, self.compilations = Allotment(runtime), runtime.compilations

    def must_queue(self, devices: int, has_xla_flags: bool) -> bool:
        if devices:
            raise StatusError(
                Code.FAILED_PRECONDITION,
                "It runs as a single process, so it cannot give a session devices of its own. "
                f"Unset {config.DEVICES}, or start it without --single-process.",
            )
        return False

    def admit(self, tenant: Tenant, ticket: str) -> Allotment:
        self._only.tenants.add(tenant)
        return self._only

    def release(self, allotment: Allotment, tenant: Tenant) -> None:
        allotment.tenants.discard(tenant)

    def running(self) -> list[Allotment]:
        return [self._only]

    holders = running

    def workers(self) -> list[dict[str, Any]]:
        who = {"host": os.uname().nodename, "pid": os.getpid()}
        return [{"rank": 0, **who, "slice": 0, "state": "ready", "losses": 0}]

    def report(self) -> dict[str, Any]:
        return {"allotments": [], "queue": [], "spares": [], "has_queue": False}
