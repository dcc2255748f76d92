"""Launches programs whose collectives span workers.

Invariants:
  * On each device, such programs run one at a time, in the order in which the head sent them.
  * The workers vote before each. It starts on all of them or on none, so one that cannot do its
    part leaves nobody waiting in a collective.
  * XLA cannot cancel a program. One that will never end is abandoned on its thread, its devices are
    jammed, and the head forms a new job.
"""

import collections
import concurrent.futures
import contextlib
import re
from collections.abc import Callable, Sequence
from typing import Any

from pathways_plugin.cluster.worker.inbox import Mailbox
from pathways_plugin.cluster.worker.peers import Peers
from pathways_plugin.common.errors import StatusError, as_status
from pathways_plugin.compat import profiler

# How long a program may still take to end by itself, after a loss and after another's failure.
_LOSS_GRACE_SECONDS, _FAILURE_GRACE_SECONDS = 0.2, 2.0
_NEWS_SECONDS = 2.0  # A collective can notice a dead worker before the head has said so.
_BROKEN_CONNECTION = re.compile("gloo|nccl", re.IGNORECASE)
_THREADS = 256


class Gangs:
    def __init__(self, peers: Peers, mailbox: Mailbox, on_jam: Callable[[], None]) -> None:
        self.peers, self.mailbox, self.on_jam = peers, mailbox, on_jam
        self.lanes = collections.defaultdict[int, collections.deque["Gang"]](collections.deque)
        self.jammed: dict[int, StatusError] = {}
        self.threads = concurrent.futures.ThreadPoolExecutor(_THREADS, "gang")

    def is_idle(self) -> bool:
        with self.mailbox.changed:
            return not any(self.lanes.values())

    def check_not_jammed(self, devices: Sequence[int]) -> None:
        for device in devices if self.jammed else ():
            if error := self.jammed.get(device):
                raise as_status(error)


class Gang:
    """One launch. Making it takes its place in the order."""

    def __init__(
        self, gangs: Gangs, key: int, ranks: Sequence[int], devices: Sequence[int]
    ) -> None:
        self._gangs, self._key, self._ranks, self._devices = gangs, key, ranks, devices
        self._mailbox, self._has_voted = gangs.mailbox, False
        with self._mailbox.changed:
            for device in devices:
                gangs.lanes[device].append(self)

    def launch(
        self, prepare: Callable[[], Callable[[], list[Any]]], may_fail_late: bool
    ) -> list[Any]:
        """`prepare` gives the function that runs the program to its end."""
        try:
            try:
                run, error = prepare(), None
            except Exception as failure:
                error = as_status(failure)
            if error := self._vote_to_start(error):
                raise as_status(error)
            try:
                outputs = self._run(run, may_fail_late)
            except StatusError as failure:
                error = failure
            # After a failed callback the others have computed with filler, and must not keep that.
            if error := self._vote("end", error) if may_fail_late else error:
                raise as_status(error)
            return outputs
        finally:
            self._leave()

    def decline(self, error: StatusError | None) -> None:
        """For when its job has ended, in case that was without launching."""
        if not self._has_voted:
            with contextlib.suppress(StatusError):
                self._vote_to_start(error)
            self._leave()

    def _vote_to_start(self, error: StatusError | None) -> StatusError | None:
        self._has_voted, lanes = True, self._gangs.lanes
        with profiler.Span("pathways.gang"):
            with self._mailbox.changed:
                self._mailbox.changed.wait_for(
                    lambda: all(lanes[d][0] is self for d in self._devices)
                )
            jams = (self._gangs.jammed.get(device) for device in self._devices)
            error = self._mailbox.loss(self._ranks) or error or next(filter(None, jams), None)
            return self._vote("start", error)

    def _vote(self, name: str, error: StatusError | None) -> StatusError | None:
        """Anybody's error. What each knows doubles in every round."""
        ranks, peers, distance = self._ranks, self._gangs.peers, 1
        place = ranks.index(peers.rank)
        while distance < len(ranks):
            peers.send(ranks[(place + distance) % len(ranks)], (self._key, name, distance), error)
            theirs = self._mailbox.wait((self._key, name, distance), ranks)
            error, distance = error or theirs, distance * 2
        return error and as_status(error)

    def _run(self, run: Callable[[], list[Any]], may_fail_late: bool) -> list[Any]:
        mailbox, abort = self._mailbox, (self._key, "abort")
        running = self._gangs.threads.submit(run)
        running.add_done_callback(lambda _: self._notify())
        with mailbox.changed:
            mailbox.changed.wait_for(
                lambda: running.done() or abort in mailbox.mail or mailbox.loss(self._ranks)
            )
            loss, theirs = mailbox.loss(self._ranks), mailbox.mail.pop(abort, None)
        if not running.done():
            concurrent.futures.wait(
                [running], _LOSS_GRACE_SECONDS if loss else _FAILURE_GRACE_SECONDS
            )
        if not running.done():
            error = mailbox.loss(self._ranks) or theirs
            self._jam(error)
            raise as_status(error)
        if failure := running.exception():
            raise self._on_failure(as_status(failure), may_fail_late)
        return running.result()

    def _on_failure(self, error: StatusError, may_fail_late: bool) -> StatusError:
        """The head hears of a jam before the client hears of the error, and sends more work."""
        mailbox, peers = self._mailbox, self._gangs.peers
        others = set(self._ranks) - {peers.rank}
        for rank in others:
            peers.send(rank, (self._key, "abort"), error)
            peers.send(rank, (self._key, "failed", peers.rank), error)

        def all_failed_alike() -> bool:
            return not is_broken and all((self._key, "failed", r) in mailbox.mail for r in others)

        is_broken = _BROKEN_CONNECTION.search(error.message) is not None
        if is_broken or not may_fail_late:
            with mailbox.changed:
                mailbox.changed.wait_for(
                    lambda: mailbox.loss(self._ranks) or all_failed_alike(), _NEWS_SECONDS
                )
            if not all_failed_alike():
                self._jam(mailbox.loss(self._ranks) or error)
        return mailbox.loss(self._ranks) or error

    def _jam(self, error: StatusError) -> None:
        self._gangs.jammed.update(dict.fromkeys(self._devices, error))
        self._gangs.on_jam()

    def _leave(self) -> None:
        with self._mailbox.changed:
            for device in self._devices:
                self._gangs.lanes[device].remove(self)
            self._mailbox.changed.notify_all()

    def _notify(self) -> None:
        with self._mailbox.changed:
            self._mailbox.changed.notify_all()
