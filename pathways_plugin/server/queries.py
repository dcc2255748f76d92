"""Plugin programs by which our client extensions ask about devices, arrays and progress."""

import time

from pathways_plugin.common.errors import StatusError, invalid
from pathways_plugin.protocol import extensions
from pathways_plugin.protocol.plugin_text import Fields
from pathways_plugin.runtime.nan_checks import Search
from pathways_plugin.server.execute_requests import may_overtake
from pathways_plugin.server.plugins import Outcome, PluginProgram
from pathways_plugin.server.session import Session
from pathways_plugin.transfers.server import find_stream


def memory_stats(session: Session, fields: Fields) -> PluginProgram:
    (device,) = fields.check("devices", lambda: fields.devices(session.allotment.specs)[:1])
    return PluginProgram(figures=session.allotment.ask_memory_stats(device))


def liveness(session: Session, fields: Fields) -> PluginProgram:
    """Does nothing. Its unknown donations make jaxlib ask whether its argument still exists."""
    return PluginProgram(fields.devices(session.allotment.specs), donated=None)


def nan_check(session: Session, fields: Fields) -> PluginProgram:
    output = fields.array(session.allotment.specs)
    if output.shard_shape != (1, 2) or output.dtype != "int32":
        raise invalid(f"{fields.path} gives two int32 on each device, not {output}.")
    search = Search(fields.get("nans", bool), fields.get("infs", bool), output)

    def run(handles: list[int], thread: int) -> Outcome:
        arrays = session.arrays.get(handles)
        if {array.spec.devices for array in arrays} != {output.devices}:
            raise invalid(f"{fields.path} takes arrays on the devices {list(output.devices)}.")
        findings, completion = session.dispatcher.run_task(search, arrays, [output])
        return [findings], [completion]

    return PluginProgram(output.devices, run)


def progress_marker(session: Session, fields: Fields) -> PluginProgram:
    """Answers on a transfer stream when the steps before it have ended, with how long each took."""
    stream, dispatcher = find_stream(session, fields), session.dispatcher
    submitted, unanswered, last_end = dispatcher.submitted, set[int](), 0.0

    def run(handles: list[int], thread: int) -> Outcome:
        nonlocal submitted
        number, arrival = next(stream.marker_numbers), time.monotonic()
        # Only steps that have yet to run can be timed: all since the previous marker if that is
        # still unanswered, or else those that have not started, and at least the last.
        ahead = dispatcher.submitted - submitted if unanswered else dispatcher.queue.count_ordered()
        steps, submitted = max(ahead, 1), dispatcher.submitted
        unanswered.add(number)

        def answer(error: StatusError | None) -> None:  # A failed step has ended too.
            nonlocal last_end
            start, last_end = max(arrival, last_end), time.monotonic()
            unanswered.discard(number)
            stream.answer(extensions.MARKER_ANSWER.pack(number, steps, (last_end - start) / steps))

        if may_overtake(session, thread):  # The ordered programs may be waiting for this thread.
            own = session.overtaking.get(thread)
            dispatcher.when_ready([own] if own else [], answer)
        else:
            dispatcher.when_programs_end(answer)
        return [], []

    return PluginProgram(run=run, outputs=())
