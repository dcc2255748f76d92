"""The `Runtime` for device processes on one host or many, and the one table from a worker's
messages to their handlers.
"""

import contextlib
import dataclasses
import functools
import threading
import time
from collections.abc import Callable, Collection
from typing import Any, assert_never

from pathways_plugin.callbacks.stubs import ClientFunctions
from pathways_plugin.cluster import messages
from pathways_plugin.cluster.head.driver import ClusterDriver
from pathways_plugin.cluster.head.layout import Layout
from pathways_plugin.cluster.head.members import Endings, Settings
from pathways_plugin.cluster.head.membership_service import MembershipService
from pathways_plugin.cluster.head.sequencer import Answers, Sequencer
from pathways_plugin.cluster.head.workers import T, Workers
from pathways_plugin.common import threads
from pathways_plugin.common.errors import Code, StatusError, as_status
from pathways_plugin.common.specs import DType, Platform, Shape
from pathways_plugin.profiling import tracer, traces
from pathways_plugin.runtime.fair_share import CPU_PATIENCE_SECONDS, Scheduler

_MEMORY_STATS_SECONDS = 2.0
_REMEMBERED_LAYOUTS = 4096
_CLIENT_IS_GONE = StatusError(Code.CANCELLED, "The program's client is gone.")


class Cluster:
    """Its platform has no devices until `ready` is set."""

    def __init__(self, settings: Settings) -> None:
        self.platform, self.default_options = Platform("", "", (), {}), b""
        self.roots, self.scheduler = settings.roots, Scheduler()
        self.ready = threading.Event()
        self._sequencer = Sequencer()
        self._workers = Workers(self._sequencer, settings.workers)
        self.membership = MembershipService(settings, self._sequencer, self._on_first_job)
        self.has_many_workers, self.writers = settings.workers > 1, self._workers.pool
        self.tracer = _Tracer(self._workers, self.membership)
        self._layouts = functools.lru_cache(_REMEMBERED_LAYOUTS)(self._ask_layout)
        threads.start("sequencer", self._sequencer.run, on_failure=threads.exit_process)
        threads.start("heartbeats", self.membership.watch, on_failure=threads.exit_process)

    @property
    def uses(self) -> int:
        """It grows whenever a session sends the devices work."""
        return self._sequencer.uses

    @property
    def has_python_state(self) -> bool:
        states = self._workers.python_states.copy().values()
        return any(state.is_in(self.membership.endings) for state in states)

    def ask_activity(self) -> Answers[messages.Activity]:
        ranks = self._workers.ranks_that_are_up()
        return self._workers.ask(ranks, messages.GetActivity(), is_use=False)

    def close(self) -> None:
        """For when its sessions and its processes are gone."""
        self._sequencer.lose(self._workers.all_ranks, _CLIENT_IS_GONE)
        self._sequencer.close()
        self.membership.close()

    def receive(self, rank: int, job: int, message: messages.ToHead) -> None:
        """From a device process, on its connection's thread. It must not wait."""
        match message:
            case messages.Answer():
                self._sequencer.take_answer(rank, message)
            case messages.RunCallback(program, index, arguments, execution):
                self._reply(
                    rank, message, lambda: self._client(program).call(index, arguments, execution)
                )
            case messages.PostCallback():
                self._post(rank, message)
            case messages.RunCompilerHook(program, name, data):
                self._reply(
                    rank, message, lambda: self._client(program).call_compiler_hook(name, data)
                )
            case messages.ClaimState():
                self._reply(rank, message, lambda: self._claim_state(rank, job, message))
            case messages.NeedsNewJob(cause, lost):
                self.membership.end_job(job, lost, cause)
            case _:
                assert_never(message)

    def new_driver(self, on_failure: threads.OnFailure) -> ClusterDriver:
        return ClusterDriver(self._workers, on_failure)

    def default_layout(self, device: int, dtype: DType, shape: Shape) -> str:
        return self._layouts(device >= len(self.platform.devices), dtype, shape)

    def ask_memory_stats(self, device: int) -> Callable[[], dict[str, int] | None]:
        rank, answers = self._workers.layout.rank_of[device], None
        deadline = time.monotonic() + _MEMORY_STATS_SECONDS
        if self.platform.all_devices[device].platform != "cpu" and self.membership.is_open:
            with contextlib.suppress(StatusError):  # That worker is lost.
                answers = self._workers.ask((rank,), messages.GetMemoryStats(device), is_use=False)

        def wait() -> dict[str, int] | None:
            try:
                return answers.result(deadline - time.monotonic())[rank] if answers else None
            except (StatusError, TimeoutError):
                return None

        return wait

    def compilations(self) -> dict[str, int]:
        counts = self._workers.compilations.copy().values()
        return {kind: sum(count[kind] for count in counts) for kind in ("hits", "misses")}

    def workers(self) -> list[dict[str, Any]]:
        return self.membership.report()

    def _reply(self, rank: int, query: messages.Query[T], find_out: Callable[[], T]) -> None:
        def reply() -> None:
            outcome: T | StatusError
            try:
                outcome = find_out()
            except Exception as error:
                outcome = as_status(error)
            self._sequencer.send_urgent(messages.Reply(query.number, outcome), (rank,))
            self._sequencer.flush()

        self._workers.pool.submit(reply)

    def _post(self, rank: int, query: messages.PostCallback) -> None:
        def reply(error: BaseException | None) -> None:
            self._sequencer.send_urgent(messages.Reply(query.number, error), (rank,))
            self._sequencer.flush()

        try:
            posted = self._client(query.program).post(query.index, query.arguments, query.execution)
        except StatusError as error:
            reply(as_status(error))
        else:
            posted.add_done_callback(lambda done: reply(done.exception()))

    def _client(self, program: int) -> ClientFunctions:
        if (found := self._workers.programs.get(program)) is None:
            raise as_status(_CLIENT_IS_GONE)
        return found

    def _claim_state(self, rank: int, job: int, claim: messages.ClaimState) -> None:
        if (state := self._workers.python_states.get(claim.session)) is None:
            raise as_status(_CLIENT_IS_GONE)
        if claim.uid is None:
            state.claim_globals(rank, self.membership.endings, job, claim.seen_losses)
        else:
            state.claim_object(rank, self.membership.endings, claim.uid)

    def _ask_layout(self, colocated: bool, dtype: DType, shape: Shape) -> str:
        """All workers' devices are alike, so any worker that is up can say."""
        rank, rank_of = self._workers.ranks_that_are_up()[0], self._workers.layout.rank_of
        devices = self.platform.colocated if colocated else self.platform.devices
        device = next(d.id for d in devices if rank_of[d.id] == rank)
        message = messages.GetDefaultLayout(device, dtype, shape)
        return self._workers.ask((rank,), message).result()[rank]

    def _on_first_job(self, layout: Layout, default_options: bytes) -> None:
        if layout.platform.name == "cpu":
            self.scheduler = Scheduler(CPU_PATIENCE_SECONDS)
        self._workers.layout = layout
        self.default_options = self._workers.default_options = default_options
        self.platform = layout.platform
        self.ready.set()


class _Tracer:
    """Traces every worker that is up."""

    def __init__(self, workers: Workers, membership: MembershipService) -> None:
        self._workers, self._membership, self._lock = workers, membership, threading.Lock()
        self._endings: Endings = {}  # Of the job in which the trace began.
        self._ranks: Collection[int] = ()
        self._owner: object = None

    @property
    def is_tracing(self) -> bool:
        return self._owner is not None

    def start(self, owner: object, options: tracer.TraceOptions) -> None:
        with self._lock:
            if self._owner is not None:
                raise as_status(tracer.ALREADY_TRACING)
            self._ranks = self._ask_all(messages.StartTrace(options)).keys()
            self._owner, self._endings = owner, self._membership.endings

    def stop(self, owner: object) -> list[traces.Trace]:
        with self._lock:
            if self._owner is not owner:
                return []
            self._owner, now = None, time.time_ns()
            answers = self._ask_all(messages.StopTrace())
            for rank in self._ranks:
                if (cause := self._endings.get(rank)) and not answers.get(rank, (0, []))[1]:
                    raise StatusError(
                        Code.DATA_LOSS,
                        f"The trace of worker {rank} went with its device process: {cause}.",
                    )
        return [  # Shifted from each worker's clock to the head's.
            dataclasses.replace(trace, started_ns=trace.started_ns + now - their_now)
            for _, (their_now, captured) in sorted(answers.items())
            for trace in captured
        ]

    def _ask_all(self, message: messages.Call[T]) -> dict[int, T]:
        return self._workers.ask(self._workers.ranks_that_are_up(), message).result()
