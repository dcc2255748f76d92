"""Keeps a session from running far ahead of the workers, where nobody can overtake its work."""

import collections
import concurrent.futures
import dataclasses
import time

from pathways_plugin.cluster.sequencer import Answers

# Now and then a launch is a mark, whose end the workers report. So many may be under way on one set
# of devices, which is also the depth of a pipeline of long steps.
_MARKS_AHEAD = 8
_MARK_SECONDS = 0.1
_SECONDS_PER_ANSWER = 0.003  # Marks are rarer on many workers, or the head would only read answers.
_MAX_STRIDE = 128


@dataclasses.dataclass
class _Pace:
    marks: collections.deque[Answers] = dataclasses.field(default_factory=collections.deque)
    stride: int = 1  # Launches from one mark to the next.
    launches: int = 0
    last_mark: float = 0.0


class Pacer:
    def __init__(self) -> None:
        self._paces: dict[tuple[int, ...], _Pace] = collections.defaultdict(_Pace)

    def before_launch(self, devices: tuple[int, ...], workers: int) -> bool:
        """Whether this launch should be a mark. It waits if too many are under way."""
        pace = self._paces[devices]
        pace.launches += 1
        if pace.launches < pace.stride:
            return False
        if len(pace.marks) >= _MARKS_AHEAD:
            concurrent.futures.wait([pace.marks.popleft()])
            wanted = max(_MARK_SECONDS, _SECONDS_PER_ANSWER * workers)
            if (seconds := time.monotonic() - pace.last_mark) > 2 * wanted:
                pace.stride = max(int(pace.stride * wanted / seconds), 1)
            elif seconds < wanted / 2:
                pace.stride = min(pace.stride + 1 + pace.stride // 4, _MAX_STRIDE)
        pace.launches, pace.last_mark = 0, time.monotonic()
        return True

    def mark(self, devices: tuple[int, ...], ended: Answers) -> None:
        self._paces[devices].marks.append(ended)
