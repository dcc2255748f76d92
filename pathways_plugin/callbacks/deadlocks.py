"""Fails a callback that waits for a thread whose program is queued behind the callback's own.

Python does not say whom a thread is waiting for. So a callback is taken to be deadlocked if it
keeps another thread's program from starting, and meanwhile only waits for other threads.
"""

import dataclasses
import sys
import threading

_WAITING_SECONDS = 10
_LONGEST_SECONDS = 300  # For a wait that does not show, such as a loop that polls.
# The packages whose code is on top of a thread's stack while it waits for another, or the server.
_WAITING_IN = ("threading", "selectors", "multiprocessing", "pathways_plugin")


@dataclasses.dataclass
class RunningCall:
    thread: int = dataclasses.field(default_factory=threading.get_ident)
    seconds: int = 0
    waiting_seconds: int = 0

    def count_a_second(self) -> str:
        """For each second that it is in another thread's way. Gives its error, once it has one."""
        frame = sys._current_frames().get(self.thread)
        package = str(frame and frame.f_globals.get("__name__")).partition(".")[0]
        self.seconds += 1
        self.waiting_seconds = self.waiting_seconds + 1 if package in _WAITING_IN else 0
        if self.waiting_seconds < _WAITING_SECONDS and self.seconds < _LONGEST_SECONDS:
            return ""
        return (
            f"A host callback has waited for {self.seconds} s, while work that another thread "
            "started needs the devices that the callback's own program holds. If the callback "
            "waits for that thread, neither can go on. Compute with numpy there, or pass the "
            "value in."
        )
