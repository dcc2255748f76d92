"""Tells a client how far the devices have got, and how long its steps take. See wire/marks.py."""

import time

from pathways_plugin.errors import StatusError
from pathways_plugin.server.plugins import Outcome, Plugin
from pathways_plugin.server.plugins.lanes import find_lane
from pathways_plugin.server.session import Session
from pathways_plugin.wire import marks
from pathways_plugin.wire.plugin_text import Fields


def mark(session: Session, fields: Fields) -> Plugin:
    lane, stream = find_lane(session, fields), session.stream
    submitted, unanswered, last_end = stream.submitted, set[int](), 0.0

    def run(handles: list[int], thread: int) -> Outcome:
        nonlocal submitted
        number, arrival = next(lane.mark_numbers), time.monotonic()
        # Only steps that are known to lie ahead can be timed: all those since the previous mark if
        # that is still waiting, or else those that have not started, and at least the last.
        ahead = stream.submitted - submitted if unanswered else stream.jobs.count_ordered()
        steps, submitted = max(ahead, 1), stream.submitted
        unanswered.add(number)

        def answer(error: StatusError | None) -> None:  # A failed step has ended too.
            nonlocal last_end
            start, last_end = max(arrival, last_end), time.monotonic()
            unanswered.discard(number)
            each = (last_end - start) / steps
            lane.answer_data(marks.ANSWER.pack(number, steps, each), False)

        if session.may_overtake(thread):  # The programs in order may be waiting for this thread.
            own = session.overtaking.get(thread)
            stream.when_ready([own] if own else [], answer)
        else:
            stream.when_programs_end(answer)
        return [], []

    return Plugin(run=run)
