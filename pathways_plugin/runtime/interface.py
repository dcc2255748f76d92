"""What a server needs of its devices, whether they are this process's or a cluster's."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

from pathways_plugin.callbacks.stubs import ClientFunctions
from pathways_plugin.colocated.functions import FunctionSource
from pathways_plugin.common.errors import StatusError
from pathways_plugin.common.specs import (
    ArraySpec,
    Attributes,
    DType,
    HostArray,
    Platform,
    Shape,
    Signature,
)
from pathways_plugin.common.storage import Roots
from pathways_plugin.profiling import traces
from pathways_plugin.profiling.tracer import TraceOptions
from pathways_plugin.runtime.fair_share import Scheduler
from pathways_plugin.runtime.tasks import Task

Value = Any  # A driver's own handle on an array, which may not be computed yet.
OnEnd = Callable[[StatusError | None], None]


@dataclasses.dataclass(frozen=True)
class Source:
    module: bytes  # MLIR bytecode: a StableHLO portable artifact, or this jaxlib's own.
    options: bytes  # An xla.CompileOptionsProto.
    devices: tuple[int, ...]
    is_compiled: bool = False  # Then `module` is a serialised executable, and may have no options.


class Executable(Protocol):
    signature: Signature

    def cost_analysis(self) -> Attributes: ...

    def text(self) -> str: ...


class Staged(Protocol):
    """The dense bytes of a shard, in the host memory of other machines."""

    def __len__(self) -> int: ...

    def write(self, offset: int, data: memoryview, then: Callable[[], None]) -> None:
        """Calls back on a thread that may wait, once the data has left. It raises nothing."""

    def pieces(self) -> Iterator[memoryview]:
        """Waits for each, and raises if they are lost."""


class Staging(Protocol):
    """Lets a head pass on shards that it has no memory for."""

    def suits(self, spec: ArraySpec) -> bool:
        """Whether downloads of such an array should be staged."""

    def make_room(self, devices: tuple[int, ...], size: int) -> Staged:
        """Once it is written, `Driver.put` takes it as the part for those devices."""

    def take_shard(
        self, value: Value, spec: ArraySpec, receive: Callable[[Staged], None], end: OnEnd
    ) -> bool: ...


Part = HostArray | Staged


class Driver(Protocol):
    """One session's hands on the devices. A method with `end` gives true if it will call that
    later, and false if it has done its work already."""

    upload_cost: int  # What a byte on its way to the devices adds to the session's backlog.
    has_cheap_completions: bool  # Whether every launch can afford one.

    @property
    def staging(self) -> Staging | None:
        """None if the devices are this process's."""

    def before_launch(self) -> None:
        """On the thread that is about to launch a program in order."""

    def launch(
        self, program: Any, arguments: list[Value], with_completion: bool, nested: bool
    ) -> list[Value]:
        """The outputs and, if asked for, a value that is ready when the program ends."""

    def put(self, spec: ArraySpec, parts: Sequence[Any]) -> Value: ...

    def regroup(self, spec: ArraySpec, picks: Sequence[tuple[Value, ArraySpec, int]]) -> Value: ...

    def copy(self, value: Value, source: ArraySpec, spec: ArraySpec, may_share: bool) -> Value: ...

    def reshard(self, value: Value, source: ArraySpec, spec: ArraySpec) -> Value: ...

    def when_ready(self, values: Sequence[Value], end: OnEnd) -> bool: ...

    def fetch(
        self, value: Value, spec: ArraySpec, receive: Callable[[HostArray], None], end: OnEnd
    ) -> bool: ...

    def perform(
        self,
        task: Task,
        values: list[Value],
        outputs: Sequence[ArraySpec],
        receive: Callable[[Sequence[Value]], None],
        end: OnEnd,
    ) -> bool: ...

    def load_function(self, source: FunctionSource) -> Task: ...

    def close(self) -> None: ...


class Tracing(Protocol):
    def start(self, owner: object, options: TraceOptions) -> None: ...

    def stop(self, owner: object) -> list[traces.Trace]: ...


class Devices(Protocol):
    platform: Platform
    roots: Roots
    scheduler: Scheduler
    default_options: bytes

    @property
    def tracer(self) -> Tracing: ...

    def new_driver(self) -> Driver: ...

    def compile(self, source: Source, client: ClientFunctions) -> Executable: ...

    def default_layout(self, device: int, dtype: DType, shape: Shape) -> str: ...

    def memory_stats(self, device: int) -> dict[str, int] | None: ...

    def compilations(self) -> dict[str, int]: ...

    def workers(self) -> list[dict[str, Any]]:
        """For the status report."""
