"""Gives the host memory of freed arrays back to the system."""

import ctypes
import gc

from pathways_plugin.common.threads import call_later, carry_on
from pathways_plugin.compat import devices

_DELAY_SECONDS = 0.2  # Lets an ended session's queued work fail first.


def release_soon() -> None:
    call_later(_DELAY_SECONDS, _release, carry_on)


def _release() -> None:
    gc.collect()
    devices.release_host_memory()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # Only glibc has it.
        trim(0)
