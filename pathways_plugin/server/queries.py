"""What our client layer asks about devices and arrays."""

import time

from pathways_plugin.common.errors import StatusError
from pathways_plugin.protocol import marks
from pathways_plugin.protocol.plugin_text import Fields
from pathways_plugin.server.plugin_fields import read_devices
from pathways_plugin.server.plugins import Outcome, Plugin
from pathways_plugin.server.session import Session
from pathways_plugin.transfers.plugins import find_lane


def memory_stats(session: Session, fields: Fields) -> Plugin:
    (device,) = fields.check("devices", lambda: read_devices(session, fields)[:1])
    return Plugin(figures=session.host.memory_stats(device))


def liveness(session: Session, fields: Fields) -> Plugin:
    return Plugin(read_devices(session, fields), donated=None)


def mark(session: Session, fields: Fields) -> Plugin:
    lane, stream = find_lane(session, fields), session.dispatcher
    submitted, unanswered, last_end = stream.submitted, set[int](), 0.0

    def run(handles: list[int], thread: int) -> Outcome:
        nonlocal submitted
        number, arrival = next(lane.mark_numbers), time.monotonic()
        # Only steps that are known to lie ahead can be timed: all those since the previous mark if
        # that is still waiting, or else those that have not started, and at least the last.
        ahead = stream.submitted - submitted if unanswered else stream.queue.count_ordered()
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
