"""The `Runtime` for this process's own devices."""

import ctypes
import functools
import gc
import hashlib
import importlib
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any

from pathways_plugin.callbacks.stubs import CallbackStubs, ClientFunctions
from pathways_plugin.colocated.functions import BeforeMaking, Functions
from pathways_plugin.colocated.modules import count_as_used
from pathways_plugin.common import threads
from pathways_plugin.common.errors import Code, SetupError, StatusError, as_status
from pathways_plugin.common.specs import DType, Shape
from pathways_plugin.common.storage import Roots
from pathways_plugin.compat import client_calls, devices, executables, kernels, profiler
from pathways_plugin.compat.shards import Shards
from pathways_plugin.profiling.tracer import Tracer
from pathways_plugin.runtime.before_launch import GlooGroups, check_room
from pathways_plugin.runtime.cache import ProgramCache, Recipe
from pathways_plugin.runtime.driver import LocalDriver
from pathways_plugin.runtime.fair_share import PATIENCE_SECONDS, Scheduler
from pathways_plugin.runtime.interface import CacheSettings, Source
from pathways_plugin.runtime.program import LaunchLocks, Program
from pathways_plugin.runtime.tasks import TaskContext

_RELEASE_DELAY_SECONDS = 0.2  # Lets an ended session's queued work fail first.
_MISSING_TARGET = ("No FFI handler registered", "No registered implementation for")
_PRELOAD_ADVICE = (
    " Custom calls run on the server, so it has to import the module that registers this one: "
    "start it with `pathways serve --preload MODULE`, or set PATHWAYS_PRELOAD=MODULE for an "
    "embedded server."
)


class Machine:
    def __init__(
        self,
        backend: Any,
        cache: ProgramCache,
        roots: Roots | None = None,
        rank: int = 0,
        cluster_devices: Sequence[Any] | None = None,
    ) -> None:
        """On a worker, `cluster_devices` has every device of the cluster, in order of id."""
        cpus = [] if cluster_devices else devices.colocated_cpus(backend)
        self.name = f"worker{rank}"
        self.platform = devices.describe(backend, cpus)
        self.roots = roots or Roots()
        self.tracer = Tracer(self.name)
        self.default_options = devices.default_compile_options()
        self.cache = cache
        self._devices = cluster_devices or [*backend.local_devices(), *cpus]
        self._identity = devices.compiler_identity(backend)
        self.scheduler = Scheduler(PATIENCE_SECONDS) if backend.platform == "cpu" else Scheduler()
        self.shards = Shards(self._devices)
        local = self.shards.own(range(len(self._devices)))
        self.locks = LaunchLocks(local, devices.launches_can_starve(backend.platform))
        self._gloo_groups = GlooGroups()

    def new_driver(
        self, on_failure: threads.OnFailure, before_making: BeforeMaking = lambda uid, seen: None
    ) -> LocalDriver:
        context = TaskContext(self.name, self.shards, self.roots, threading.Event())
        functions = functools.partial(Functions, self._devices, before_making)
        return LocalDriver(context, self.locks, self.compile, functions, on_failure)

    def compilations(self) -> dict[str, int]:
        return {"hits": self.cache.hits, "misses": self.cache.misses}

    def compile(self, source: Source, client: ClientFunctions) -> Program:
        """Blocks for as long as the compiler takes."""
        for name, value in executables.overrides(source.options):
            if isinstance(value, str):
                self.roots.admit_xla_option(name, value)
        with profiler.Span("pathways.compile") as span:
            program = self._compile(source, client)
            span.set_metadata(program=program.signature.name)
        if program.has_callbacks:
            program.for_nested_launches = threads.Lazy(lambda: self._compile(source, client, True))
        return program

    def _compile(self, source: Source, client: ClientFunctions, nested: bool = False) -> Program:
        kernels.load_those_named_in(source.module)
        targets = [self._devices[i] for i in source.devices]
        if source.is_compiled:
            loaded = executables.deserialize(source.module, source.options or None, targets, [])
            return self._program(loaded, source, None)
        module, calls, stubs = executables.parse(source.module), None, None
        if client_calls.may_be_in(source.module):
            calls = client_calls.ClientCalls(module, client.call_compiler_hook)
            if calls.callback_results:
                # Several devices' calls may wait for each other, so they cannot take turns.
                alone = calls.callback_results if len(targets) == 1 else calls.on_one_device
                may_post = () if nested else alone
                stubs = CallbackStubs(client, calls.callback_results, may_post, nested)
        callbacks = stubs.callables() if stubs else []

        def compile_program() -> Program:
            try:
                executable = executables.compile_module(module, source.options, targets, callbacks)
            except Exception as error:
                raise _with_advice(as_status(error)) from None
            return self._program(executable, source, stubs)

        def load(data: bytes) -> Program:
            executable = executables.deserialize(data, source.options, targets, callbacks)
            return self._program(executable, source, stubs)

        if calls and calls.hooks:  # Not cached, as it depends on the client's Python hooks.
            return self.cache.bypass(compile_program)
        # Whoever asks XLA for a dump needs the compiler to run, whatever an earlier process did.
        dumps = b"xla_dump_" in self._identity + source.options
        settings = CacheSettings(is_enabled=False) if dumps else source.cache
        key = self._key(source, module)
        return self.cache.get(Recipe(key, compile_program, load, not callbacks, settings))

    def _program(self, executable: Any, source: Source, stubs: CallbackStubs | None) -> Program:
        ids = source.devices
        return Program(executable, ids, self.shards, self.locks, stubs, self._preparation)

    def _preparation(self, compiled: executables.Compiled) -> Callable[[], None] | None:
        signature = compiled.signature
        targets = [self._devices[i] for i in signature.devices]
        own = {i: self._devices[i] for i in self.shards.own(signature.devices)}
        if targets[0].platform == "cpu" and len(own) < len(targets):
            return functools.partial(self._gloo_groups.connect, targets, compiled.groupings)
        if targets[0].platform == "gpu" and len(own) > 1:
            return functools.partial(check_room, own, signature)
        return None

    def default_layout(self, device: int, dtype: DType, shape: Shape) -> str:
        return devices.default_layout(self._devices[device], dtype, shape)

    def memory_stats(self, device: int) -> dict[str, int] | None:
        return self._devices[device].memory_stats()  # type: ignore[no-any-return]

    def ask_memory_stats(self, device: int) -> Callable[[], dict[str, int] | None]:
        stats = self.memory_stats(device)
        return lambda: stats

    def _key(self, source: Source, module: Any) -> str:
        places = [(i, self._devices[i].id, *self.shards.own([i])) for i in source.devices]
        program = executables.without_source_lines(module)
        parts = (
            self._identity,
            program,
            source.options,
            repr(places).encode(),
            source.user.encode(),
        )
        return hashlib.sha256(b"".join(hashlib.sha256(p).digest() for p in parts)).hexdigest()


def preload(modules: Sequence[str]) -> None:
    """Imports the modules of --preload, which register custom calls."""
    before = set(sys.modules)
    for module in modules:
        try:
            importlib.import_module(module)
        except Exception as error:
            raise SetupError(
                f"Cannot preload the module {module!r}: {type(error).__name__}: {error}. "
                "It has to be installed for the server, or on its PYTHONPATH."
            ) from None
    count_as_used(sys.modules.keys() - before)


def release_memory_soon() -> None:
    """Gives the host memory of an ended session's arrays back to the system."""

    def release() -> None:
        gc.collect()
        devices.release_host_memory()
        if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # Only glibc has it.
            trim(0)

    threads.call_later(_RELEASE_DELAY_SECONDS, release, threads.carry_on)


def _with_advice(error: StatusError) -> StatusError:
    if any(text in error.message for text in _MISSING_TARGET):
        return StatusError(Code.FAILED_PRECONDITION, error.message + _PRELOAD_ADVICE)
    return error
