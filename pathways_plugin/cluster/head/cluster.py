"""The `Runtime` for one allotment's device processes, on one host or many, and the one table from
their messages to their handlers.
"""

import contextlib
import dataclasses
import functools
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, assert_never

from pathways_plugin.callbacks.stubs import ClientFunctions
from pathways_plugin.cluster import messages
from pathways_plugin.cluster.head.driver import ClusterDriver
from pathways_plugin.cluster.head.hosts import Hosts
from pathways_plugin.cluster.head.jobs import Jobs, Plan
from pathways_plugin.cluster.head.layout import Layout
from pathways_plugin.cluster.head.sequencer import Answers, Sequencer
from pathways_plugin.cluster.head.tracing import ClusterTracer
from pathways_plugin.cluster.head.workers import T, Workers
from pathways_plugin.common import exit_handlers, threads
from pathways_plugin.common.errors import Code, StatusError, as_status
from pathways_plugin.common.specs import DType, Platform, Shape
from pathways_plugin.runtime.fair_share import Scheduler
from pathways_plugin.runtime.tasks import TaskContext

_MEMORY_STATS_SECONDS = 2.0
_REMEMBERED_LAYOUTS = 4096
_CLIENT_IS_GONE = StatusError(Code.CANCELLED, "The program's client is gone.")


class Cluster:
    """Work that it is given waits until `jobs.resume` has started its processes."""

    def __init__(self, hosts: Hosts, plan: Plan, scheduler: Scheduler) -> None:
        self.roots, self.scheduler = hosts.settings.roots, scheduler
        self.ready = threading.Event()  # Its first processes are up.
        self._sequencer, self._has_flags = Sequencer(), bool(plan.setup.xla_flags)
        threads.start("sequencer", self._sequencer.run, on_failure=threads.exit_process)
        self._has_run_python = False
        self.jobs = Jobs(hosts, plan, self._sequencer)
        self.jobs.on_open = self._on_open
        parts = [_part(hosts.platforms[host], own) for host, own in sorted(plan.devices.items())]
        layout = Layout(parts, self.jobs.slices)
        self._workers = workers = Workers(self._sequencer, layout, hosts.default_options)
        self.platform = layout.platform
        self.has_many_workers, self.writers = len(parts) > 1, workers.pool
        self.tracer = ClusterTracer(workers, self.jobs)
        self._layouts = functools.lru_cache(_REMEMBERED_LAYOUTS)(self._ask_layout)

    @property
    def default_options(self) -> bytes:
        return self._workers.default_options

    @property
    def uses(self) -> int:
        """It grows whenever a session sends the devices work."""
        return self._sequencer.uses

    @property
    def has_python_state(self) -> bool:
        states = self._workers.python_states.copy().values()
        return any(state.is_in(self.jobs.endings) for state in states)

    def ask_activity(self) -> Answers[messages.Activity]:
        ranks = self._workers.ranks_that_are_up()
        return self._workers.ask(ranks, messages.GetActivity(), is_use=False)

    def finish(self) -> list[Answers[Any]]:
        """Saves what killing the processes would lose: a trace, and colocated Python's output."""
        unfinished: list[Answers[Any]] = []
        if self.jobs.is_open:
            with contextlib.suppress(StatusError):  # A worker has just been lost.
                unfinished += self.tracer.stop_early()
                if self._has_run_python:
                    task = messages.RunTask(next(self._sequencer.ids), _end_python, [], [], [])
                    unfinished.append(self._workers.ask(self._workers.ranks_that_are_up(), task))
        return unfinished

    def close(self) -> None:
        """For when its sessions and its processes are gone."""
        self._sequencer.lose(self._workers.all_ranks, _CLIENT_IS_GONE)
        self._sequencer.close()
        self.jobs.close()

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
                self.jobs.end_job(job, lost, cause)
            case _:
                assert_never(message)

    def new_driver(self, on_failure: threads.OnFailure) -> ClusterDriver:
        return ClusterDriver(self._workers, on_failure)

    def default_layout(self, device: int, dtype: DType, shape: Shape) -> str:
        return self._layouts(device >= len(self.platform.devices), dtype, shape)

    def ask_memory_stats(self, device: int) -> Callable[[], dict[str, int] | None]:
        rank, answers = self._workers.layout.rank_of[device], None
        deadline = time.monotonic() + _MEMORY_STATS_SECONDS
        if self.platform.all_devices[device].platform != "cpu" and self.jobs.is_open:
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
        self._has_run_python = True
        if claim.uid is None:
            state.claim_globals(rank, self.jobs.endings, job, claim.seen_losses)
        else:
            state.claim_object(rank, self.jobs.endings, claim.uid)

    def _ask_layout(self, colocated: bool, dtype: DType, shape: Shape) -> str:
        """All workers' devices are alike, so any worker that is up can say."""
        rank, rank_of = self._workers.ranks_that_are_up()[0], self._workers.layout.rank_of
        devices = self.platform.colocated if colocated else self.platform.devices
        device = next(d.id for d in devices if rank_of[d.id] == rank)
        message = messages.GetDefaultLayout(device, dtype, shape)
        return self._workers.ask((rank,), message).result()[rank]

    def _on_open(self) -> None:
        """Only a device process can tell what the program's XLA flags do to compile options."""

        def take(answers: Answers[bytes]) -> None:
            if not answers.exception():  # If it was lost, the next job is asked.
                (self._workers.default_options,) = answers.result().values()
                self.ready.set()
                self.jobs.on_change()

        if not self._has_flags:
            self.ready.set()
        elif not self.ready.is_set():
            ranks = self._workers.ranks_that_are_up()[:1]
            self._workers.ask(ranks, messages.GetDefaultOptions()).add_done_callback(take)


def _end_python(context: TaskContext, values: list[Any]) -> list[Any]:
    exit_handlers.run()
    return []


def _part(whole: Platform, indices: Sequence[int]) -> Platform:
    """Some of a worker's devices, with the CPUs beside them. CPUs are all alike, and a device
    process can make any number."""
    if whole.name == "cpu":
        return dataclasses.replace(whole, devices=whole.devices[:1] * len(indices))
    own, beside = (
        tuple(device for index, device in enumerate(group) if index in indices)
        for group in (whole.devices, whole.colocated)
    )
    return dataclasses.replace(whole, devices=own, colocated=beside)
