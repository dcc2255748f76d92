"""Launches a worker's part of a program, after a vote if its collectives span workers.

Invariants, for programs that span workers:
  * On each device they run in the order in which the head sent them. On CPU that is one at a time,
    as two would share a Gloo communicator. An accelerator has the next queued behind one that runs.
  * One starts on all its workers or on none, so a worker that cannot do its part leaves nobody
    waiting in a collective.
  * XLA cannot cancel a program. One that will never end is abandoned on its thread. Unless others
    can safely run beside it, its devices count as stuck, and the head forms a new job.
"""

import collections
import concurrent.futures
import contextlib
import re
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from pathways_plugin.callbacks.stubs import Posted
from pathways_plugin.cluster.messages import ProgramFacts
from pathways_plugin.cluster.worker import replica_groups
from pathways_plugin.cluster.worker.peers import LOSS_NOTICE_SECONDS, Network
from pathways_plugin.common import threads
from pathways_plugin.common.errors import StatusError, as_status
from pathways_plugin.common.threads import Lazy
from pathways_plugin.compat import profiler
from pathways_plugin.compat.devices import launches_can_starve
from pathways_plugin.runtime.interface import Source
from pathways_plugin.runtime.program import Program
from pathways_plugin.runtime.tasks import Done

T = TypeVar("T")

# How long a program may still take to end by itself, after a loss and after another's failure.
_LOSS_GRACE_SECONDS, _FAILURE_GRACE_SECONDS = 0.2, 2.0
_BROKEN_CONNECTION = re.compile("gloo|nccl", re.IGNORECASE)
_THREADS = 256


class _Vote(NamedTuple):
    """The key of a peer message that holds the sender's error, or None."""

    launch: int
    subject: str  # "start" or "end"
    distance: int


class _Failed(NamedTuple):
    """The key of a peer message that holds the error with which the sender's part has ended."""

    launch: int
    sender: int


class LaunchQueues:
    """For each of this worker's devices, the launches that span workers and have not ended."""

    def __init__(self, network: Network, on_stuck: Callable[[], None]) -> None:
        self.network, self.on_stuck = network, on_stuck
        self.queues = collections.defaultdict[int, collections.deque["Launch"]](collections.deque)
        self.stuck: dict[int, StatusError] = {}  # By device.
        # The outputs of launches that ran ahead, by `id`. They fail on all workers or none.
        self.early_outputs = weakref.WeakValueDictionary[int, Any]()
        self.pool = threads.Pool("launch", _THREADS, threads.exit_process)

    def is_idle(self) -> bool:
        with self.network.inbox.changed:
            return not any(self.queues.values())

    def settle(self) -> None:
        """Waits until each running launch that needs a lost worker has ended or been abandoned."""

        def is_settled() -> bool:
            launches = [launch for queue in self.queues.values() for launch in queue]
            return not any(launch._has_started and launch._loss() for launch in launches)

        with self.network.inbox.changed:
            self.network.inbox.changed.wait_for(is_settled)

    def stuck_error(self, devices: Sequence[int]) -> StatusError | None:
        return next(filter(None, map(self.stuck.get, devices)), None) if self.stuck else None


class Launch:
    """One launch that spans workers. Making it takes its place in the devices' queues."""

    def __init__(
        self, launches: LaunchQueues, number: int, ranks: Sequence[int], devices: Sequence[int]
    ) -> None:
        self._launches, self._number, self._ranks, self._devices = launches, number, ranks, devices
        self._network, self._inbox = launches.network, launches.network.inbox
        self._failures = [_Failed(number, r) for r in ranks if r != launches.network.rank]
        self._has_voted = self._has_started = self._is_launched = False
        with self._inbox.changed:
            for device in devices:
                launches.queues[device].append(self)

    def run(self, prepare: Callable[[], Callable[[], T]], has_callbacks: bool) -> T:
        """`prepare` gives the function that runs the program to its end. If it raises instead,
        this worker votes against starting."""
        try:
            program, error = self._agree_on(prepare, False), None
            try:
                outputs = self._run_watched(program, has_callbacks)
            except StatusError as failure:
                error = failure
            # After a callback has failed on one worker, all have computed with its dummy results.
            if error := self._vote("end", error) if has_callbacks else error:
                raise as_status(error)
            return outputs
        finally:
            self._leave_queues()

    def run_ahead(self, prepare: Callable[[], Callable[[], list[Any]]]) -> list[Any]:
        """Here `prepare`'s function only launches the program. The last of its outputs is the
        completion, whose `posted` tells how the program ends."""
        try:
            outputs = self._run_watched(self._agree_on(prepare, True), False)
        except BaseException:
            self._leave_queues()
            raise
        wait, ended = outputs[-1].block_until_ready, Posted()

        def watch() -> None:
            error = None
            try:
                self._run_watched(wait, False)
            except StatusError as failure:
                error = as_status(failure)
            self._leave_queues()
            ended.end(error)

        with self._inbox.changed:
            self._is_launched, outputs[-1].posted = True, ended
            self._inbox.changed.notify_all()
        self._launches.pool.submit(watch)
        return outputs

    def can_be_left_behind(self) -> bool:
        """Whether later programs are safe beside this one, if a loss has left it hanging."""
        return False

    def decline(self, error: StatusError | None) -> None:
        """Votes against, if `run` was never called, as when an argument has failed."""
        if not self._has_voted:
            with contextlib.suppress(StatusError):
                self._vote_to_start(error)
            self._leave_queues()

    def _agree_on(self, prepare: Callable[[], T], runs_ahead: bool) -> T:
        try:
            program, error = prepare(), None
        except Exception as failure:
            error = as_status(failure)
        error = self._vote_to_start(error, runs_ahead)
        with self._inbox.changed:
            if error := error or self._loss():
                raise as_status(error)
            self._has_started = True
        return program

    def _vote_to_start(
        self, error: StatusError | None, runs_ahead: bool = False
    ) -> StatusError | None:
        def is_next(queue: collections.deque[Launch]) -> bool:
            return queue[0] is self or (runs_ahead and queue[0]._is_launched and queue[1] is self)

        self._has_voted, queues = True, self._launches.queues
        with profiler.Span("pathways.gang"):
            with self._inbox.changed:
                self._inbox.changed.wait_for(
                    lambda: all(is_next(queues[device]) for device in self._devices)
                )
            error = self._loss() or error or self._launches.stuck_error(self._devices)
            return self._vote("start", error)

    def _vote(self, subject: str, error: StatusError | None) -> StatusError | None:
        """A dissemination barrier: gives any worker's error, after log2(n) rounds."""
        ranks, distance = self._ranks, 1
        position = ranks.index(self._network.rank)
        while distance < len(ranks):
            key = _Vote(self._number, subject, distance)
            self._network.send(ranks[(position + distance) % len(ranks)], key, error)
            theirs = self._inbox.wait(key, ranks)
            error, distance = error or theirs, distance * 2
        return error and as_status(error)

    def _run_watched(self, program: Callable[[], T], has_callbacks: bool) -> T:
        """Runs it on another thread, which can be abandoned if another worker fails or is lost."""
        running, inbox = concurrent.futures.Future[T](), self._inbox

        def run() -> None:
            try:
                running.set_result(program())
            except Exception as error:
                running.set_exception(as_status(error))
            with inbox.changed:
                inbox.changed.notify_all()

        def trouble() -> StatusError | None:
            return self._loss() or next(filter(None, map(inbox.messages.get, self._failures)), None)

        self._launches.pool.submit(run)
        with inbox.changed:
            inbox.changed.wait_for(lambda: running.done() or trouble())
            inbox.changed.wait_for(lambda: running.done() or self._loss(), _FAILURE_GRACE_SECONDS)
        if not running.done() and self._loss():
            concurrent.futures.wait([running], _LOSS_GRACE_SECONDS)
        if not running.done() and (error := trouble()):
            self._mark_stuck(error)
            raise as_status(error)
        if failure := running.exception():
            raise self._after_own_failure(as_status(failure), has_callbacks)
        if error := self._loss():  # NCCL may have given up, and left anything in the results.
            raise error
        return running.result()

    def _after_own_failure(self, error: StatusError, has_callbacks: bool) -> StatusError:
        """Tells the others, which may be left in a collective, and gives the error to report.

        The job survives only if all fail alike. That is settled before this returns, so that the
        head holds work back before the client hears of the error and sends more.
        """
        inbox, own = self._inbox, _Failed(self._number, self._network.rank)
        for other in self._failures:
            self._network.send(other.sender, own, error)
        is_broken = _BROKEN_CONNECTION.search(error.message) is not None

        def all_failed_alike() -> bool:
            return not is_broken and all(key in inbox.messages for key in self._failures)

        if is_broken or not has_callbacks:  # A failed callback lets the program run to its end.
            with inbox.changed:
                inbox.changed.wait_for(
                    lambda: self._loss() or all_failed_alike(), LOSS_NOTICE_SECONDS
                )
            if not all_failed_alike():
                self._mark_stuck(self._loss() or error)
        return self._loss() or error

    def _loss(self) -> StatusError | None:
        return self._inbox.loss(self._ranks)

    def _mark_stuck(self, error: StatusError) -> None:
        if not (self._loss() and self.can_be_left_behind()):
            self._launches.stuck.update(dict.fromkeys(self._devices, error))
            self._launches.on_stuck()

    def _leave_queues(self) -> None:
        with self._inbox.changed:
            for device in self._devices:
                self._launches.queues[device].remove(self)
            for key in self._failures:
                self._inbox.messages.pop(key, None)
            self._inbox.changed.notify_all()


class WorkerProgram:
    """A program as a worker holds it. Its signature describes only this worker's part."""

    def __init__(
        self,
        launches: LaunchQueues,
        source: Source,
        facts: ProgramFacts,
        compiled: Lazy[Program],
        ranks: list[int],
        own_devices: tuple[int, ...],
        on_cpu: bool,
    ) -> None:
        self.on_cpu = on_cpu
        self.source, self.facts, self.compiled, self.ranks = source, facts, compiled, ranks
        self.signature = facts.signature.on(own_devices)
        self.needs_vote = facts.has_collectives and len(ranks) > 1
        self._launches = launches

    def launch(self, arguments: list[Any], with_completion: bool, nested: bool) -> list[Any]:
        """For a program that needs no vote."""
        if error := self._launches.stuck_error(self.signature.devices):
            raise as_status(error)
        return self.compiled.get().launch(arguments, with_completion, nested)


class VotedLaunch(Launch):
    """Takes the place of a `WorkerProgram` for one launch that needs a vote."""

    def __init__(self, launches: LaunchQueues, number: int, program: WorkerProgram) -> None:
        super().__init__(launches, number, program.ranks, program.signature.devices)
        self._program, self.signature = program, program.signature

    def launch(self, arguments: list[Any], with_completion: bool, nested: bool) -> list[Any]:
        program, early = self._program, self._launches.early_outputs
        runs_ahead = may_run_ahead(program)

        def prepare() -> Callable[[], list[Any]]:
            compiled = program.compiled.get()
            for argument in arguments:  # One that has failed must show before the vote, not after.
                if not (runs_ahead and id(argument) in early):
                    argument.block_until_ready()

            def run() -> list[Any]:
                outputs = compiled.launch(arguments, True, False)
                if runs_ahead:
                    early.update({id(output): output for output in outputs[:-1]})
                    return outputs
                outputs[-1].block_until_ready()
                return outputs if outputs[-1].posted else [*outputs[:-1], Done()]

            return run

        return (
            self.run_ahead(prepare)
            if runs_ahead
            else self.run(prepare, program.facts.has_callbacks)
        )

    def can_be_left_behind(self) -> bool:
        """An accelerator's queue would stay blocked, and XLA runs one CPU program on several local
        devices at a time. A collective among only some devices could be left half done, on a
        communicator that the survivors go on to use."""
        program = self._program
        if not program.on_cpu or len(self.signature.devices) > 1 or program.facts.has_callbacks:
            return False
        is_safe = not launches_can_starve("cpu")
        return is_safe and replica_groups.are_all_whole(program.compiled.get().text())


def may_run_ahead(program: WorkerProgram) -> bool:
    return not (program.on_cpu or program.facts.has_callbacks)
