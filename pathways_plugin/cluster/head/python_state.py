"""Keeps colocated Python from starting afresh unnoticed, after a device process is replaced.

Its objects and its modules' globals cannot leave their process. So a device process asks the head
before it first runs a function or constructs an object, and the head knows who had them before.
"""

import secrets
from collections.abc import Collection

from pathways_plugin.cluster.head.jobs import Endings
from pathways_plugin.common.errors import Code, StatusError
from pathways_plugin.protocol import extensions


class PythonState:
    """One session's. A job is known by its `Endings`."""

    def __init__(self) -> None:
        self._globals: dict[int, Endings] = {}  # The job that has them, by rank.
        self._objects: dict[tuple[int, int], Endings] = {}  # By rank and number.
        self._name = secrets.token_hex(4)

    def is_in(self, job: Endings) -> bool:
        return any(other is job for other in self._globals.copy().values())

    def claim_globals(
        self, rank: int, job: Endings, number: int, seen: Collection[str] | None
    ) -> None:
        """After a loss, every call fails until the program has seen one do so: it may never read
        the result of the first. `seen` names the losses that it has, if its client can tell."""
        had, loss = self._globals.setdefault(rank, job), f"{self._name}-{number}"
        if seen is None or loss in seen:
            self._globals[rank] = job
        if had is not job and loss not in (seen or ()):
            raise StatusError(
                Code.DATA_LOSS,
                f"Colocated Python's state {_went(rank, had)} This call was not run. Later ones "
                "find their modules as after a fresh import, on each worker that was restarted. "
                + extensions.STATE_LOSS.format(loss),
            )

    def claim_object(self, rank: int, job: Endings, uid: int) -> None:
        if (had := self._objects.setdefault((rank, uid), job)) is not job:
            raise StatusError(
                Code.DATA_LOSS,
                f"This colocated object's state {_went(rank, had)} Construct a new one.",
            )


def _went(rank: int, job: Endings) -> str:
    return f"on worker {rank} went with its device process: {job.get(rank)}."
