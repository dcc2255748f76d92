"""Keeps colocated Python from starting afresh unnoticed, after a device process is replaced.

Its objects and its modules' globals cannot leave their process. So a device process asks the head
before it first runs a function or constructs an object, and the head knows who had it before.
"""

from pathways_plugin.cluster.head.members import Endings
from pathways_plugin.common.errors import Code, StatusError

_ANY_FUNCTION = ""  # One that has never run may read what another has set.


class PythonState:
    """One session's."""

    def __init__(self) -> None:
        # The job that has had each, by rank and by a function's key or an object's number.
        self._jobs: dict[tuple[int, str | int], Endings] = {}

    def is_in(self, job: Endings) -> bool:
        return any(other is job for other in self._jobs.copy().values())

    def claim(self, rank: int, key: str | int, job: Endings) -> None:
        """An object that was lost fails for good. A function fails once, as it may have no state
        and there is no way to construct another."""
        names = [(rank, key)] if isinstance(key, int) else [(rank, key), (rank, _ANY_FUNCTION)]
        earlier = [had for name in names if (had := self._jobs.setdefault(name, job)) is not job]
        if not earlier:
            return
        cause = f"on worker {rank} went with its device process: {earlier[0].get(rank)}."
        if isinstance(key, int):
            raise StatusError(
                Code.DATA_LOSS, f"This colocated object's state {cause} Construct a new one."
            )
        self._jobs.update(dict.fromkeys(names, job))
        raise StatusError(
            Code.DATA_LOSS,
            f"Colocated Python's state {cause} This call was not run. The next will find its "
            "globals as after a fresh import, and needs new colocated objects.",
        )
