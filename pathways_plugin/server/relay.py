"""An upload that a head passes on to its workers as it arrives."""

import threading
from collections.abc import Callable, Sequence

from pathways_plugin.errors import Code, StatusError, invalid
from pathways_plugin.runtime.interface import Staged
from pathways_plugin.runtime.jobs import Job, JobQueue
from pathways_plugin.server.activity import Meter
from pathways_plugin.wire import lanes


class Relay:
    """`job` finishes when every part is written, or the upload is given up."""

    def __init__(self, parts: Sequence[Staged], job: Job, jobs: JobQueue, meter: Meter) -> None:
        self._parts, self._offset = list(parts), 0
        self._job, self._jobs, self._meter = job, jobs, meter
        self._window = threading.Semaphore(lanes.MAX_UNANSWERED_PIECES)
        meter.begin(sum(map(len, parts)))

    @property
    def is_over(self) -> bool:
        return not self._parts

    def write(self, piece: memoryview, answer: Callable[[], None]) -> None:
        part, offset = self._parts[0], self._offset
        if not 0 < len(piece) <= len(part) - offset:
            raise invalid(f"{len(piece)} bytes do not fit at {offset} in a part of {len(part)}.")
        if not self._window.acquire(blocking=False):
            raise invalid(f"More than {lanes.MAX_UNANSWERED_PIECES} pieces are unanswered.")
        self._offset = (offset + len(piece)) % len(part)
        self._meter.done += len(piece)
        if not self._offset:
            del self._parts[0]

        def make_way() -> None:
            self._window.release()
            answer()

        def finish() -> None:
            self._end(None)
            self._jobs.when_there_is_room(answer)
            self._jobs.run()

        part.write(offset, piece, finish if self.is_over else make_way)

    def give_up(self) -> None:
        if not self.is_over:
            self._parts.clear()
            self._end(StatusError(Code.ABORTED, "The array's upload was cut short."))

    def _end(self, error: StatusError | None) -> None:
        self._meter.end()
        self._jobs.finish(self._job, error)
