"""The queue's records: what each process has asked for, and each allotment's claim on devices."""

import dataclasses
import enum
from collections.abc import Callable, Mapping, Sequence

from pathways_plugin.allotments import placement
from pathways_plugin.allotments.placement import Slots
from pathways_plugin.common.credentials import ADMIN, Caller


@dataclasses.dataclass(frozen=True)
class Setup:
    """The settings that a program brings for its device processes."""

    xla_flags: str = ""
    variables: Mapping[str, str] = dataclasses.field(default_factory=dict)
    jax_settings: str = ""  # JSON, or nothing.
    cpu_devices: int = 0  # On a user's own server, how many to make if it has only CPUs.


@dataclasses.dataclass(frozen=True, eq=False)
class Request:
    """One process's, from when it asks for devices until its session ends."""

    user: str = ""
    program: str = ""
    caller: Caller = ADMIN
    lineage: Sequence[str] = ()  # Names the process, and then its ancestors.
    devices: int = 0  # Its PATHWAYS_DEVICES, if it has set that.
    setup: Setup = dataclasses.field(default_factory=Setup)
    show: Callable[[bytes], None] | None = None  # Takes what its device processes print.

    def descends_from(self, other: "Request") -> bool:
        """Whether the other is this same process, or an ancestor with the same user's token."""
        is_related = any(name in self.lineage for name in other.lineage[:1])
        return is_related and other.caller.is_same_user(self.caller)


@dataclasses.dataclass(frozen=True)
class Spillage:
    """What an idle allotment would need in order to give way, by machine."""

    needed: Mapping[str, int]  # Bytes of host memory.
    free: Mapping[str, int]


class State(enum.Enum):
    """The values are what `pathways status` shows."""

    WAITING = "waiting"
    STARTING = "starting"
    RUNNING = "running"
    SPILLING = "spilling"
    SPILLED = "spilled"
    ENDING = "ending"


@dataclasses.dataclass(eq=False)
class Claim:
    """Only the `Line` changes it."""

    maker: Request
    count: int  # Of devices. 0 means all of them.
    is_shared: bool
    since: float  # When it last got devices, gave them up, or joined the line.
    requests: list[Request] = dataclasses.field(default_factory=list)
    state: State = State.WAITING
    slots: Slots = frozenset()  # The devices that its clients have seen, if any have.
    held: Slots = frozenset()  # The devices that it holds, until its processes are gone.
    last_used: float = 0.0
    goes_first: bool = False  # It is a child, and others in line may be waiting for its parent.
    is_asked: bool = False  # Whether an `Ask` is outstanding, or has been answered in `spillage`.
    spillage: Spillage | None = None
    # The host memory that its spill under way may take, by machine.
    promised: Mapping[str, int] = dataclasses.field(default_factory=dict)
    stays_because: str = ""  # Why it did not give way when it was last asked.
    waits_because: str = ""  # Why others may pass it in line. Empty if it only waits for devices.

    @property
    def owner(self) -> str:
        return self.maker.caller.owner(self.maker.user)

    @property
    def hosts(self) -> set[int]:
        return set(placement.by_host(self.held))

    def suits(self, request: Request) -> bool:
        """Whether it has whatever count and settings that asks for."""
        pairs = zip(vars(request.setup).values(), vars(self.maker.setup).values(), strict=True)
        has_settings = all(not asked or asked == own for asked, own in pairs)
        return has_settings and request.devices in (0, self.count or len(self.slots))
