"""What Python does for a program at exit, for a server that has run some of that program's code.

A server ends with `os._exit`, which would otherwise lose that code's buffered output, and leave its
temporary files and child processes behind.
"""

import atexit
import contextlib
import gc
import io
import sys
import threading

_PATIENCE_SECONDS = 5.0


def run() -> None:
    """Gives up on a handler that hangs. It can be called again."""
    thread = threading.Thread(target=_run, name="exit-handlers", daemon=True)
    thread.start()
    thread.join(_PATIENCE_SECONDS)


def _run() -> None:
    atexit._run_exitfuncs()
    gc.collect()
    # The server's own start-up objects are frozen, so this list is short.
    files = [found for found in gc.get_objects() if issubclass(type(found), io.IOBase)]
    for file in (*files, sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):  # It is closed, or not for writing.
            file.flush()
