"""An array as a session holds it: its spec at once, its value when the job that makes it ends."""

from typing import Any

from pathways_plugin.runtime.jobs import Job
from pathways_plugin.specs import ArraySpec


class Buffer:
    """The identity of one shard's memory, which several arrays may share."""

    __slots__ = ("handles", "readers")

    def __init__(self) -> None:
        self.handles: set[int] = set()  # The session's names for the arrays that share it.
        self.readers: set[Job] = set()  # Unordered jobs that a donation has to wait for.


class Array:
    __slots__ = ("buffers", "job", "spec", "value")

    def __init__(self, spec: ArraySpec, job: Job) -> None:
        self.spec = spec
        self.job = job
        self.value: Any = None
        # Most arrays go straight from one program into the next and never need these.
        self.buffers: tuple[Buffer, ...] = ()

    def identify_buffers(self) -> tuple[Buffer, ...]:
        if not self.buffers:
            self.buffers = tuple([Buffer() for _ in self.spec.devices])
        return self.buffers
