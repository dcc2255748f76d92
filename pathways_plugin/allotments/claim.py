"""One allotment's claim on the server's devices, from its first request until its processes end."""

import collections
import enum
import time
from collections.abc import Callable

from absl import logging

from pathways_plugin.allotments import placement
from pathways_plugin.allotments.placement import Slots
from pathways_plugin.cluster import membership_pb2 as pb
from pathways_plugin.cluster import messages
from pathways_plugin.cluster.head.cluster import Cluster
from pathways_plugin.cluster.head.sequencer import Answers
from pathways_plugin.common import config, sizes
from pathways_plugin.common.errors import StatusError
from pathways_plugin.server.allotment import SHARED, Allotment

_SPARE_MEMORY = 0.1  # The part of a host's free memory that a spill has to leave.


class State(enum.Enum):
    """The values are what `pathways status` shows."""

    RUNNING = "running"
    SPILLING = "spilling"  # It holds its devices until its processes have exited.
    SPILLED = "spilled"
    ENDING = "ending"


class Claim:
    """Only the manager uses it, with its lock held."""

    def __init__(
        self, cluster: Cluster, number: int, owner: str, on_change: Callable[[], None]
    ) -> None:
        """`owner` is the user whose limit it counts towards."""
        self.cluster, self.allotment, self.owner = cluster, Allotment(cluster, number), owner
        self.is_shared = number == SHARED
        self.name = self.xla_flags = ""  # Of the program that asked for it.
        self.state, self.held = State.RUNNING, Slots()
        self.last_held = Slots()  # Now, or before it gave way.
        self.since = self.last_used = time.monotonic()
        self.failure = ""  # Why its sessions had to end.
        self.stays_because = ""  # Why it did not give way when it was last asked.
        self._uses, self._on_change = cluster.uses, on_change
        self._activity: Answers[messages.Activity] | None = None
        self._may_have_spilled = self.wants_devices = False
        cluster.membership.on_change, cluster.membership.on_crash = on_change, self._on_crash

    @property
    def shape(self) -> placement.Shape:
        return placement.shape_of(self.last_held)

    def update(self) -> None:
        """Catches up with what its sessions and its processes have done."""
        membership, uses = self.cluster.membership, self.cluster.uses
        is_starting = self.state is State.RUNNING and not (membership.is_open or membership.is_down)
        if uses != self._uses or is_starting:
            self.last_used, self._activity, self.stays_because = time.monotonic(), None, ""
        if uses != self._uses and self.state in (State.SPILLING, State.SPILLED):
            self.wants_devices = self._may_have_spilled = True
        self._uses = uses
        if self.state in (State.SPILLING, State.ENDING) and not membership.has_devices():
            self.held = frozenset()
            if self.state is State.SPILLING:
                self.state, self.since = State.SPILLED, time.monotonic()
        if self._may_have_spilled and self.is_shared and not self.allotment.tenants:
            self._may_have_spilled = self.wants_devices = False
            membership.drop_arrays()

    def take(self, held: Slots) -> None:
        self.state, self.held, self.last_held = State.RUNNING, held, held
        self.since = self.last_used = time.monotonic()
        self._may_have_spilled = self.wants_devices = False
        self.cluster.membership.resume(
            None if self.is_shared else [*placement.by_host(held).values()]
        )

    def loan_from(self, host: int) -> pb.Lend:
        return pb.Lend(
            allotment=self.allotment.number,
            rank=sorted(self.shape).index(host),
            local_devices=placement.by_host(self.last_held)[host],
            xla_flags=self.xla_flags,
        )

    def can_give_way(self) -> bool:
        """Whether spilling now would lose nothing. It asks the workers, so at first it says no."""
        if not self.allotment.tenants or self.cluster.membership.is_down:
            return True
        if self.cluster.has_python_state:
            return self._stay("its colocated objects and globals cannot be moved")
        if self.cluster.tracer.is_tracing:
            return self._stay("it is being profiled")
        if not self._activity:
            try:
                self._activity = self.cluster.ask_activity()
            except StatusError:  # A worker has just been lost.
                return False
            self._activity.add_done_callback(lambda _: self._on_change())
        if not self._activity.done():
            return False
        if self._activity.exception() or any(a.is_busy for a in self._activity.result().values()):
            return self._stay("")
        needed = collections.Counter[str]()
        for worker in self._activity.result().values():
            needed[worker.host] += worker.spill_bytes
            if needed[worker.host] > worker.free_bytes * (1 - _SPARE_MEMORY):
                return self._stay(
                    f"its {sizes.show(needed[worker.host])} of arrays do not fit in the "
                    f"{sizes.show(worker.free_bytes)} of host memory that {worker.host} has free"
                )
        return True

    def forget_activity(self) -> None:
        """An answer must not be acted on long after it was given."""
        self._activity = None

    def give_way(self) -> None:
        if self.allotment.tenants:
            logging.info("Allotment %d is idle, and gives way.", self.allotment.number)
        self.state, self._activity, self._may_have_spilled = State.SPILLING, None, True
        self.cluster.membership.suspend()
        self.update()

    def end(self) -> None:
        self.state, self.wants_devices = State.ENDING, False
        self.cluster.membership.stop()

    def _stay(self, reason: str) -> bool:
        if reason and reason != self.stays_because:
            logging.info("Allotment %d is idle, but stays: %s.", self.allotment.number, reason)
        self.last_used, self._activity, self.stays_because = time.monotonic(), None, reason
        return False

    def _on_crash(self, reason: str) -> None:
        """On a worker's connection, without the manager's lock."""
        if self.failure and not self.is_shared:
            return
        self.failure = f"{reason[:1].lower()}{reason[1:]}"
        ending = f"This session has lost its devices and its arrays: {self.failure}. "
        ending += "The server's log may say more."
        if self.is_shared and len(self.allotment.tenants) > 1:
            ending += (
                " Another session may be the cause, as they shared that process. With "
                f"{config.DEVICES}, a session has its own."
            )
        for tenant in self.allotment.tenants.copy():
            tenant.end(ending)
        self._on_change()
