"""Keeps a session from running far ahead of the workers, where nobody can overtake its work."""

import collections
import concurrent.futures
import dataclasses
import time
import weakref

from pathways_plugin.cluster.head.sequencer import Answers

# Now and then a launch is a mark, whose end the workers report. So many may be under way on one set
# of devices, which is also the depth of a pipeline of long steps.
_MARKS_AHEAD = 8
_MARK_SECONDS = 0.1
_SECONDS_PER_ANSWER = 0.003  # Marks are rarer on many workers, or the head would only read answers.
_MAX_STRIDE = 128


@dataclasses.dataclass
class _Pace:
    marks: collections.deque[Answers] = dataclasses.field(default_factory=collections.deque)
    progress: float = 0.0  # Towards the next mark, which is due at 1.
    last_mark: float = 0.0


class Pacer:
    def __init__(self) -> None:
        self._paces: dict[tuple[int, ...], _Pace] = collections.defaultdict(_Pace)
        # Launches from one mark to the next. A long program must not inherit a short one's.
        self._strides = weakref.WeakKeyDictionary[object, int]()

    def before_launch(self, program: object, devices: tuple[int, ...], workers: int) -> bool:
        """Whether this launch should be a mark. It waits if too many are under way."""
        pace, stride = self._paces[devices], self._strides.get(program, 1)
        pace.progress += 1 / stride
        if pace.progress < 1:
            return False
        if len(pace.marks) >= _MARKS_AHEAD:
            concurrent.futures.wait([pace.marks.popleft()])
            wanted = max(_MARK_SECONDS, _SECONDS_PER_ANSWER * workers)
            if (seconds := time.monotonic() - pace.last_mark) > 2 * wanted:
                self._strides[program] = max(int(stride * wanted / seconds), 1)
            elif seconds < wanted / 2:
                self._strides[program] = min(stride + 1 + stride // 4, _MAX_STRIDE)
        pace.progress, pace.last_mark = 0.0, time.monotonic()
        return True

    def mark(self, devices: tuple[int, ...], ended: Answers) -> None:
        self._paces[devices].marks.append(ended)
