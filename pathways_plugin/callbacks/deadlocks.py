"""Fails a callback that waits for a thread whose program is queued behind the callback's own.

Python does not say whom a thread is waiting for. So a callback is taken to be deadlocked if it
keeps another thread's program from starting, while it and every other thread only wait.
"""

import dataclasses
import sys
import types

_WAITING_SECONDS = 10
_LONGEST_SECONDS = 300  # The limit for a wait that does not show, such as a loop that polls.
# What is on top of a thread's stack while it waits for another thread, or for the server.
_WAITING_IN = "threading", "pathways_plugin"


@dataclasses.dataclass
class RunningCall:
    seconds: int = 0
    waiting_seconds: int = 0

    def count_a_second(self) -> str:
        """Notes a second that the call was in another thread's way. Gives its error, if any."""
        frames = sys._current_frames()
        is_stuck = all(map(_is_waiting, frames.values()))
        self.seconds += 1
        self.waiting_seconds = self.waiting_seconds + 1 if is_stuck else 0
        if self.waiting_seconds < _WAITING_SECONDS and self.seconds < _LONGEST_SECONDS:
            return ""
        return (
            f"A host callback has waited for {self.seconds} s, while work that another thread "
            "started needs the devices that the callback's own program holds. If the callback "
            "waits for that thread, neither can go on. Compute with numpy there, or pass the "
            "value in."
        )


def _is_waiting(frame: types.FrameType) -> bool:
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    is_idle_in_a_pool = package == "concurrent" and frame.f_code.co_name == "_worker"
    is_in_jaxlib = "block_until_ready" in frame.f_code.co_names  # It has no frame of its own.
    return package in _WAITING_IN or is_idle_in_a_pool or is_in_jaxlib
