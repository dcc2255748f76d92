"""The head's record of each worker, and the rules for letting one in."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Protocol

from pathways_plugin.cluster import membership_pb2 as pb
from pathways_plugin.cluster.head.sequencer import Outbox
from pathways_plugin.common.errors import Code, StatusError
from pathways_plugin.common.specs import Platform
from pathways_plugin.common.storage import Roots

Endings = dict[int, str]  # Of one job: why each rank's device process has ended, once it has.


@dataclasses.dataclass(frozen=True)
class Settings:
    workers: int
    slices: int
    timeout: float
    host: str  # Where jax.distributed's coordinator listens.
    roots: Roots
    # For workers that do not say otherwise.
    platform: str | None = None
    cpu_devices: int | None = None
    preload: Sequence[str] = ()
    local_workers: int = 0
    # Whether sessions outlive the loss of a slice. If not, `on_crash` has to end them.
    is_elastic: bool = True
    allotment: int = 0  # The shared one is 0.
    token: str = dataclasses.field(default="", repr=False)


class Supervisor(Protocol):
    """The call from one worker's supervisor. Neither method waits."""

    def send(self, message: pb.ToSupervisor) -> None: ...

    def hang_up(self, reason: str) -> None: ...


@dataclasses.dataclass(eq=False)
class Member:
    supervisor: Supervisor
    wanted_rank: int | None
    platform: Platform
    host: str
    pid: int
    address: str
    rank: int = -1  # A spare has none.
    port: int = 0  # Where its next device process takes other workers' connections.
    commands: int = 0  # How many it has been sent.
    missed_heartbeats: int = 0
    ticket: str = ""  # What its device process has to show, while that is joining a job.
    outbox: Outbox | None = None
    has_devices: bool = False  # From `Form` until `Vacated`.
    is_cut_off: bool = False  # Its device process's call has closed.
    leaving: pb.Leaving | None = None  # It has been warned, and offers its arrays.
    successor: "Member | None" = None  # The spare that is to take them.
    is_fetching: bool = False  # Of such a spare.


def check_rank(wanted: int | None, count: int) -> None:
    if wanted is not None and wanted not in range(count):
        raise refusal(f"This worker's rank is {wanted}, but the head has ranks 0 to {count - 1}.")


def check_devices(theirs: Platform, other: Platform, wanted: str | None) -> None:
    def summary(platform: Platform) -> str:
        runs = itertools.groupby(device.kind for device in platform.devices)
        return f"{', '.join(f'{len(list(run))} x {kind}' for kind, run in runs)} ({platform.name})"

    if summary(theirs) != summary(other):
        raise refusal(
            f"This worker has {summary(theirs)}, but the cluster's have {summary(other)}."
        )
    if wanted not in (None, theirs.name, "gpu" if theirs.name in ("cuda", "rocm") else None):
        raise refusal(f"This worker has {summary(theirs)}, but the head wants {wanted}.")


def refusal(message: str) -> StatusError:
    return StatusError(Code.FAILED_PRECONDITION, message)
