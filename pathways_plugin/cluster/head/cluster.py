"""The workers' devices, as a server sees them."""

import concurrent.futures
import dataclasses
import functools
import threading
import time
import weakref
from collections.abc import Mapping
from typing import Any

from pathways_plugin.callbacks.stubs import ClientFunctions
from pathways_plugin.cluster.frames import Message
from pathways_plugin.cluster.head.driver import ClusterDriver
from pathways_plugin.cluster.head.layout import Layout, Ranks
from pathways_plugin.cluster.head.membership_service import Roster, Settings
from pathways_plugin.cluster.head.programs import RemoteProgram
from pathways_plugin.cluster.head.sequencer import Answers, Sequencer
from pathways_plugin.common.errors import Code, StatusError, as_status
from pathways_plugin.common.specs import DType, Platform, Shape
from pathways_plugin.profiling import tracer, traces
from pathways_plugin.runtime.fair_share import CPU_PATIENCE_SECONDS, Scheduler
from pathways_plugin.runtime.interface import Executable, Source

_HELPER_THREADS = 1024  # They start as they are needed. Each callback under way takes one.
_MEMORY_STATS_SECONDS = 2.0
_REMEMBERED_LAYOUTS = 4096


class Cluster:
    """Its platform has no devices until `ready` is set."""

    def __init__(self, settings: Settings) -> None:
        self.platform, self.default_options = Platform("", "", (), {}), b""
        self.roots, self.scheduler = settings.roots, Scheduler()
        self.sequencer, self.ready = Sequencer(), threading.Event()
        self.roster = Roster(settings, self.sequencer, self._on_first_job)
        self.tracer = _Tracer(self)
        self.all_ranks = tuple(range(settings.workers))
        # The programs and sessions' drivers whose methods workers can call, by id.
        self.callees = weakref.WeakValueDictionary[int, RemoteProgram | ClusterDriver]()
        self.helpers = concurrent.futures.ThreadPoolExecutor(_HELPER_THREADS, "answer")
        self.layout: Layout
        self._compilations: dict[int, Mapping[str, int]] = {}
        self._layouts = functools.lru_cache(_REMEMBERED_LAYOUTS)(self._ask_layout)

    def new_driver(self) -> ClusterDriver:
        return ClusterDriver(self)

    def compile(self, source: Source, client: ClientFunctions) -> Executable:
        return RemoteProgram(self, source, client)

    def default_layout(self, device: int, dtype: DType, shape: Shape) -> str:
        return self._layouts(device >= len(self.platform.devices), dtype, shape)

    def memory_stats(self, device: int) -> dict[str, int] | None:
        if self.platform.all_devices[device].platform == "cpu":
            return None
        rank = self.layout.rank_of[device]
        try:
            stats: dict[str, int] | None = self.ask((rank,), "memory_stats", device).result(
                _MEMORY_STATS_SECONDS
            )[rank]
        except (StatusError, TimeoutError):
            return None
        return stats

    def compilations(self) -> dict[str, int]:
        counts = self._compilations.copy().values()
        return {kind: sum(count[kind] for count in counts) for kind in ("hits", "misses")}

    def workers(self) -> list[dict[str, Any]]:
        return self.roster.report()

    def note_compilations(self, rank: int, counts: Mapping[str, int]) -> None:
        self._compilations[rank] = counts

    def ranks_that_are_up(self) -> Ranks:
        """Or, if there are none, ranks that give the error."""
        clock = self.sequencer.clock
        return (
            tuple(r for r in self.all_ranks if not self.sequencer.loss((r,), clock))
            or self.all_ranks
        )

    def devices_like(self, devices: tuple[int, ...]) -> tuple[int, ...]:
        """As many of that kind on workers that are up, or else none."""
        everything, clock = self.platform.all_devices, self.sequencer.clock
        alive = [
            d for d in everything if not self.sequencer.loss((self.layout.rank_of[d.id],), clock)
        ]
        ids = tuple(d.id for d in alive if d.kind == everything[devices[0]].kind)
        return ids[: len(devices)] if len(ids) >= len(devices) else ()

    def ask(self, ranks: Ranks, name: str, *arguments: Any) -> Answers:
        return self.sequencer.ask(
            ranks, self.sequencer.clock, lambda call: [(ranks, (name, call, *arguments))]
        )

    def receive(self, rank: int, job: int, message: Message) -> None:
        """From a device process. It must not wait."""
        match message:
            case "answer", call, answer, error:
                self.sequencer.answer(rank, call, answer, error)
            case "call", number, callee, method, arguments:
                self.helpers.submit(self._answer_worker, rank, number, callee, method, arguments)
            case ("jammed",):
                self.roster.jam(job)
            case "cut_off", other, error:
                self.roster.jam(job, ("lost", (rank, other), error))
            case "gave_up", error:
                self.roster.jam(job, ("lost", (rank,), error))

    def _answer_worker(
        self, rank: int, number: int, callee: int, method: str, arguments: Any
    ) -> None:
        try:
            if (found := self.callees.get(callee)) is None:
                raise StatusError(Code.CANCELLED, "The program's client is gone.")
            outcome = getattr(found, method)(*arguments)
        except Exception as error:
            outcome = as_status(error)
        self.sequencer.interrupt(("mail", number, outcome), (rank,))

    def _ask_layout(self, colocated: bool, dtype: DType, shape: Shape) -> str:
        rank = self.ranks_that_are_up()[0]
        devices = self.platform.colocated if colocated else self.platform.devices
        device = next(d.id for d in devices if self.layout.rank_of[d.id] == rank)
        return str(self.ask((rank,), "default_layout", device, dtype, shape).result()[rank])

    def _on_first_job(self, layout: Layout, default_options: bytes) -> None:
        if layout.platform.name == "cpu":
            self.scheduler = Scheduler(CPU_PATIENCE_SECONDS)
        self.layout, self.default_options, self.platform = layout, default_options, layout.platform
        self.ready.set()


class _Tracer:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster, self._lock = cluster, threading.Lock()
        self._owner: object = None

    def start(self, owner: object, options: tracer.TraceOptions) -> None:
        with self._lock:
            if self._owner is not None:
                raise as_status(tracer.ALREADY_TRACING)
            self._cluster.ask(self._cluster.ranks_that_are_up(), "start_trace", options).result()
            self._owner = owner

    def stop(self, owner: object) -> list[traces.Trace]:
        with self._lock:
            if self._owner is not owner:
                return []
            self._owner, now = None, time.time_ns()
            answers = self._cluster.ask(self._cluster.ranks_that_are_up(), "stop_trace").result()
        return [  # Each worker says when it was asked, by its own clock.
            dataclasses.replace(trace, started_ns=trace.started_ns + now - asked)
            for _, (asked, captured) in sorted(answers.items())
            for trace in captured
        ]
