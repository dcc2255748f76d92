"""This process's devices, shared by all sessions."""

import dataclasses
import hashlib
import math
import threading
from collections.abc import Iterable
from typing import Any

from pathways_plugin.compat import client_calls, devices, executables, kernels, profiler
from pathways_plugin.compat.shards import Shards
from pathways_plugin.errors import Code, StatusError, as_status
from pathways_plugin.runtime.cache import ProgramCache, Recipe
from pathways_plugin.runtime.functions import Functions
from pathways_plugin.runtime.program import Program
from pathways_plugin.runtime.stand_ins import ClientFunctions, StandIns
from pathways_plugin.runtime.tracer import Tracer
from pathways_plugin.runtime.turns import Turns
from pathways_plugin.specs import DType, Shape
from pathways_plugin.storage import Roots

# A CPU can run others' programs beside a long one, and an accelerator cannot.
_CPU_TURN_PATIENCE_SECONDS = 1.0

_MISSING_TARGET = ("No FFI handler registered", "No registered implementation for")
_PRELOAD_ADVICE = (
    " Custom calls run on the server, so it has to import the module that registers this one: "
    "start it with `pathways serve --preload MODULE`, or set PATHWAYS_PRELOAD=MODULE for an "
    "embedded server."
)


@dataclasses.dataclass(frozen=True)
class Source:
    module: bytes  # MLIR bytecode: a StableHLO portable artifact, or this jaxlib's own.
    options: bytes  # An xla.CompileOptionsProto.
    devices: tuple[int, ...]


class Machine:
    def __init__(self, backend: Any, cache: ProgramCache, roots: Roots | None = None) -> None:
        cpus = devices.colocated_cpus(backend)
        self.platform = devices.describe(backend, cpus)
        self.roots = roots or Roots()
        self.tracer = Tracer()
        self.default_options = devices.default_compile_options()
        self.jaxlib_version = devices.JAXLIB_VERSION
        self.cache = cache
        self._devices = [*backend.local_devices(), *cpus]
        self._identity = devices.compiler_identity(backend)
        self._one_at_a_time = devices.launches_can_starve(backend)
        self._launch_locks = [threading.Lock() for _ in self._devices]
        self.turns = Turns(_CPU_TURN_PATIENCE_SECONDS if backend.platform == "cpu" else math.inf)
        self.shards = Shards(self._devices)

    def launch_locks(self, ids: Iterable[int]) -> list[threading.Lock]:
        locks = self._launch_locks
        return locks if self._one_at_a_time else [locks[i] for i in sorted(ids)]

    def compile(self, source: Source, client: ClientFunctions) -> Program:
        """Blocks for as long as the compiler takes."""
        with profiler.Span("pathways.compile") as span:
            program = self._compile(source, client)
            span.set_metadata(program=program.signature.name)
        return program

    def _compile(self, source: Source, client: ClientFunctions) -> Program:
        kernels.load_those_named_in(source.module)
        module = calls = stand_ins = None
        if client_calls.may_be_in(source.module):
            module = executables.parse(source.module)
            calls = client_calls.ClientCalls(module, client.call_compiler_hook)
            if calls.callback_results:
                stand_ins = StandIns(client, calls.callback_results)
        callbacks = stand_ins.callables() if stand_ins else []
        targets = [self._devices[i] for i in source.devices]

        def compile_program() -> Program:
            parsed = module or executables.parse(source.module)
            try:
                executable = executables.compile_module(parsed, source.options, targets, callbacks)
            except Exception as error:
                raise _with_advice(as_status(error)) from None
            return self._program(executable, source.devices, stand_ins)

        def load(data: bytes) -> Program:
            executable = executables.deserialize(data, source.options, targets, callbacks)
            return self._program(executable, source.devices, stand_ins)

        if calls and calls.hooks:  # The result depends on code in the client.
            return self.cache.bypass(compile_program)
        return self.cache.get(Recipe(self._key(source), compile_program, load, not callbacks))

    def deserialize(self, data: bytes, options: bytes | None, ids: tuple[int, ...]) -> Program:
        kernels.load_those_named_in(data)
        executable = executables.deserialize(data, options, [self._devices[i] for i in ids], [])
        return self._program(executable, ids, None)

    def functions(self) -> Functions:
        return Functions(self._devices)

    def default_layout(self, device: int, dtype: DType, shape: Shape) -> str:
        return devices.default_layout(self._devices[device], dtype, shape)

    def memory_stats(self, device: int) -> dict[str, int] | None:
        return self._devices[device].memory_stats()  # type: ignore[no-any-return]

    def _program(self, executable: Any, ids: tuple[int, ...], calls: StandIns | None) -> Program:
        return Program(
            executable, ids, self.shards, self.launch_locks(ids), calls, self._one_at_a_time
        )

    def _key(self, source: Source) -> str:
        parts = (self._identity, source.module, source.options, repr(source.devices).encode())
        return hashlib.sha256(b"".join(hashlib.sha256(p).digest() for p in parts)).hexdigest()


def _with_advice(error: StatusError) -> StatusError:
    if any(text in error.message for text in _MISSING_TARGET):
        return StatusError(Code.FAILED_PRECONDITION, error.message + _PRELOAD_ADVICE)
    return error
