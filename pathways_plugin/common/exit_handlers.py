"""Runs `atexit` handlers and flushes files, in a server that has run a client's Python code.

A server ends with `os._exit`, which would otherwise lose that code's buffered output, and leave its
temporary files and child processes behind.
"""

import atexit
import contextlib
import gc
import io
import sys

from pathways_plugin.common import threads

_PATIENCE_SECONDS = 5.0


def run() -> None:
    """Gives up on a handler that hangs. It can be called again."""
    threads.start("exit-handlers", _run, on_failure=threads.carry_on).join(_PATIENCE_SECONDS)


def _run() -> None:
    atexit._run_exitfuncs()
    gc.collect()
    # This scan is short, as `gc.freeze` has hidden the server's own start-up objects.
    files = [found for found in gc.get_objects() if issubclass(type(found), io.IOBase)]
    for file in (*files, sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):  # It is closed, or not for writing.
            file.flush()
