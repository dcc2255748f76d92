"""Backpressure: makes a program wait when it is too many steps ahead of the devices.

Nothing can cancel a step once it is sent, so after Ctrl-C a program has to wait for them all. Like
plain JAX, we always allow 32 steps ahead. We allow more if they are very short, or if a slow link
needs more to stay full (its bandwidth-delay product).

Every few steps we send a progress marker. Its answer says that the steps before it have ended, and
how long they took.
"""

import collections
import dataclasses
import threading
import time
from collections.abc import Callable, Hashable

from pathways_plugin.common.address import Endpoint
from pathways_plugin.common.errors import StatusError
from pathways_plugin.protocol import extensions
from pathways_plugin.transfers.client import TransferStream

# Sends a marker, to be answered on the transfer stream of that number. Gives a function that waits
# until jaxlib has read its own reply to that request.
SendMarker = Callable[[int], Callable[[], None]]

_STEPS_AHEAD = 32
_MARKERS_AHEAD = 4  # So there is normally a marker for every 8 steps.
# Steps are "short" while all those since the last marker take less than this together. They get
# fewer markers, which would otherwise slow them down.
_SHORT_SECONDS = 0.02
# How many short steps may be ahead, and how many go between two markers. With only 32, the server
# would idle while an answer travels. With more, jaxlib would start more threads, and Ctrl-C would
# wait longer if a function's steps suddenly grew long.
_SHORT_STEPS_AHEAD = 64
_ROUND_TRIPS = 2  # Of work kept on a slow link. One is too few, as traffic comes in bursts.
_UNKNOWN_SECONDS = 1.0  # The estimate for a function that has not been timed yet.
_SHORTEST_SECONDS = 20e-6  # jaxlib's client cannot send steps any faster.
_REMEMBERED_FUNCTIONS = 4096


@dataclasses.dataclass
class _Marker:
    number: int
    steps: list[Hashable]  # The function of each step since the previous marker.
    counts: collections.Counter[Hashable]
    wait_for_reply: Callable[[], None]


def _new_steps() -> collections.deque[Hashable]:
    """Bounded, because threads that run callbacks count steps but never send a marker."""
    return collections.deque(maxlen=2 * _SHORT_STEPS_AHEAD)


class Throttle:
    def __init__(self, server: Endpoint, session_id: int, max_queued_steps: int) -> None:
        self._server, self._session_id = server, session_id
        self._max_ahead = min(_STEPS_AHEAD, max_queued_steps)
        self._gap = max(self._max_ahead // _MARKERS_AHEAD, 1)  # Steps between markers.
        self._max_short_ahead = min(_SHORT_STEPS_AHEAD, max_queued_steps)
        self._lock, self._is_waiting = threading.RLock(), False
        self._stream: TransferStream | None = None
        self._round_trip = 0.0
        self._seconds: dict[Hashable, float] = {}  # The estimated step time of each function.
        self._recent = _new_steps()  # The steps since the last marker.
        self._recent_seconds = 0.0
        self._markers: collections.deque[_Marker] = collections.deque()
        self._markers_sent = 0
        self.steps_are_short = False

    def count_step(self, function: Hashable) -> bool:
        """Whether it is time to call `wait_for_room`."""
        self._recent.append(function)
        self._recent_seconds += self._seconds.get(function, _UNKNOWN_SECONDS)
        self.steps_are_short = short = self._recent_seconds <= _SHORT_SECONDS
        return len(self._recent) >= (self._max_short_ahead if short else self._gap)

    def wait_for_room(self, send_marker: SendMarker) -> None:
        with self._lock:
            if self._is_waiting:  # Re-entered: a signal handler ran a step during our wait.
                return
            try:
                self._is_waiting = True
                self._send_marker_and_wait(send_marker)
            except StatusError:  # The session is over, which jaxlib's client reports.
                self.close()
            except BaseException:  # After Ctrl-C, half of an answer may have been read.
                self.close()
                raise
            finally:
                self._is_waiting = False

    def close(self) -> None:
        stream, self._stream, self._markers_sent = self._stream, None, 0
        self._markers.clear()
        if stream:
            stream.close()

    def _send_marker_and_wait(self, send_marker: SendMarker) -> None:
        steps = list(self._recent)
        self._recent, self._recent_seconds = _new_steps(), 0.0
        if not self._stream:
            start = time.monotonic()
            self._stream = TransferStream(self._server, self._session_id)
            self._round_trip = time.monotonic() - start  # On a link, opening a stream takes one.
            # Elsewhere, and on a fast link, one sample would be mostly noise.
            if not self._server.has_link or self._round_trip < _SHORT_SECONDS:
                self._round_trip = min(self._stream.time_round_trip() for _ in range(3))
        self._markers_sent += 1
        wait_for_reply = send_marker(self._stream.number)
        self._markers.append(
            _Marker(self._markers_sent, steps, collections.Counter(steps), wait_for_reply)
        )
        while not self._has_room():
            self._take_answer(*extensions.MARKER_ANSWER.unpack(self._stream.next_answer()))

    def _has_room(self) -> bool:
        """Whether the program may send its steps up to the next marker."""
        ahead = sum(len(marker.steps) for marker in self._markers)
        if ahead + self._gap <= self._max_ahead:
            return True
        seconds = sum(
            count * self._seconds.get(function, _UNKNOWN_SECONDS)
            for marker in self._markers
            for function, count in marker.counts.items()
        )
        # As many steps as the devices finish in that many round trips.
        on_the_link = _ROUND_TRIPS * self._round_trip * ahead / seconds
        return ahead <= max(on_the_link, self._max_short_ahead * (seconds <= _SHORT_SECONDS))

    def _take_answer(self, number: int, timed: int, each: float) -> None:
        """The last `timed` steps before the marker of that number took `each` seconds."""
        if len(self._seconds) > _REMEMBERED_FUNCTIONS:
            self._seconds.clear()
        while self._markers and self._markers[0].number <= number:
            if (marker := self._markers.popleft()).number == number:
                seconds = max(each, _SHORTEST_SECONDS)
                self._seconds.update(dict.fromkeys(marker.steps[-timed:], seconds))
                # Lets jaxlib catch up: it starts a thread for each unread reply, and keeps them.
                marker.wait_for_reply()
