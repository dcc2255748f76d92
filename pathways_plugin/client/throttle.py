"""Makes a program wait when it has run far enough ahead of the devices.

Nothing can cancel a step once it is sent, so the lead is what an interrupted program has to wait
for. Like plain JAX, we always allow 32 steps. More may be on their way, if a slow link would
otherwise stand idle. Every few steps we send a mark (protocol/marks.py), whose answer says that the
steps before it have ended, and how long they took.
"""

import collections
import dataclasses
import threading
from collections.abc import Callable, Hashable

from pathways_plugin.common.address import Endpoint
from pathways_plugin.common.errors import StatusError
from pathways_plugin.protocol import marks
from pathways_plugin.transfers.client import TransferStream

# Starts the plugin program for the lane of that number. Gives the function that waits until jaxlib
# has read the server's reply to it.
SendMark = Callable[[int], Callable[[], None]]

_PLAIN_LEAD = 32
# For steps so short that 32 would leave the server idle while an answer travels. So many go from
# one mark to the next, behind as many again. A higher number would cost the client threads, and
# time when a function's steps suddenly grow long.
_QUICK_LEAD = 64
_MARKS_IN_A_LEAD = 4
_ROUND_TRIPS = 2  # Of work on the link: steps and answers travel in bursts.
_MARK_SECONDS = 0.02  # Of work. Marking shorter steps that often would slow them down.
_UNKNOWN_SECONDS = 1.0  # What a function is taken to cost until it has been timed.
_SHORTEST_SECONDS = 20e-6  # jaxlib's client cannot send steps any faster.
_REMEMBERED_FUNCTIONS = 4096


@dataclasses.dataclass
class _Mark:
    number: int
    steps: list[Hashable]  # The function of each step since the previous mark.
    counts: collections.Counter[Hashable]
    wait_for_reply: Callable[[], None]


class Throttle:
    def __init__(self, server: Endpoint, session_id: int, max_queued_steps: int) -> None:
        self._server, self._session_id = server, session_id
        self._lead = min(_PLAIN_LEAD, max_queued_steps)
        self._gap = max(self._lead // _MARKS_IN_A_LEAD, 1)  # In steps, between marks.
        self._quick_lead = min(_QUICK_LEAD, max_queued_steps)
        self._lock, self._is_marking = threading.RLock(), False
        self._lane: TransferStream | None = None
        self._round_trip = 0.0
        self._seconds: dict[Hashable, float] = {}  # Of a step, by its function.
        self._unmarked: list[Hashable] = []
        self._unmarked_seconds = 0.0
        self._marks: collections.deque[_Mark] = collections.deque()
        self._marks_sent = 0
        self.is_in_a_quick_run = False

    def count_step(self, function: Hashable) -> bool:
        """Whether it is time to call `mark_and_wait`."""
        self._unmarked.append(function)
        self._unmarked_seconds += self._seconds.get(function, _UNKNOWN_SECONDS)
        self.is_in_a_quick_run = quick = self._unmarked_seconds <= _MARK_SECONDS
        return len(self._unmarked) >= (self._quick_lead if quick else self._gap)

    def mark_and_wait(self, send_mark: SendMark) -> None:
        with self._lock:
            if self._is_marking:  # This is a signal handler's step, in the middle of our wait.
                return
            try:
                self._is_marking = True
                self._mark_and_wait(send_mark)
            except StatusError:  # The session is over, which jaxlib's client reports.
                self.close()
            except BaseException:  # After Ctrl-C, half of an answer may have been read.
                self.close()
                raise
            finally:
                self._is_marking = False

    def close(self) -> None:
        lane, self._lane, self._marks_sent = self._lane, None, 0
        self._marks.clear()
        if lane:
            lane.close()

    def _mark_and_wait(self, send_mark: SendMark) -> None:
        steps, self._unmarked, self._unmarked_seconds = self._unmarked, [], 0.0
        if not self._lane:
            self._lane = TransferStream(self._server, self._session_id)
            self._round_trip = self._lane.time_round_trip()
            if self._round_trip < _MARK_SECONDS:  # A busy machine can look like a slow link.
                self._round_trip = min(self._lane.time_round_trip() for _ in range(3))
        self._marks_sent += 1
        wait_for_reply = send_mark(self._lane.number)
        self._marks.append(
            _Mark(self._marks_sent, steps, collections.Counter(steps), wait_for_reply)
        )
        while not self._has_room():
            self._take_answer(*marks.ANSWER.unpack(self._lane.next_answer()))

    def _has_room(self) -> bool:
        """For the steps up to the next mark."""
        lead = sum(len(mark.steps) for mark in self._marks)
        if lead + self._gap <= self._lead:
            return True
        seconds = sum(
            count * self._seconds.get(function, _UNKNOWN_SECONDS)
            for mark in self._marks
            for function, count in mark.counts.items()
        )
        on_the_link = _ROUND_TRIPS * self._round_trip * lead / seconds
        return lead <= max(on_the_link, self._quick_lead * (seconds <= _MARK_SECONDS))

    def _take_answer(self, number: int, timed: int, each: float) -> None:
        if len(self._seconds) > _REMEMBERED_FUNCTIONS:
            self._seconds.clear()
        while self._marks and self._marks[0].number <= number:
            if (mark := self._marks.popleft()).number == number:
                seconds = max(each, _SHORTEST_SECONDS)
                self._seconds.update(dict.fromkeys(mark.steps[-timed:], seconds))
                # jaxlib starts a thread for every reply in a backlog, and keeps them all.
                mark.wait_for_reply()
