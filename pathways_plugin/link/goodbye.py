"""Tells the server that a program has ended, when its near end could not.

A closed connection looks like a pause, so the server would keep the session for hours. But the near
end may be killed together with its program, as when Jupyter restarts a kernel, or its link may be
down at that moment. So a process in a session of its own waits for it to end, and then dials.
"""

import contextlib
import dataclasses
import pickle
import shutil
import subprocess
import sys
import time

from pathways_plugin.common import child_process
from pathways_plugin.common.errors import SetupError
from pathways_plugin.link.dialing import LoginRefused, Route
from pathways_plugin.link.wire_format import Intent, LinkRequest, ProtocolError

_TRY_SECONDS, _DIAL_SECONDS, _PAUSE_SECONDS = 10.0, 3.0, 1.0


class InCaseOfDeath:
    def __init__(self, route: Route, request: LinkRequest, folder: str) -> None:
        self._process = subprocess.Popen(
            child_process.python_command("link.goodbye"),
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
            bufsize=0,
        )
        assert self._process.stdin
        request = dataclasses.replace(request, intent=Intent.END.value)
        self._process.stdin.write(pickle.dumps((route, request, folder)))

    def cancel(self) -> None:
        self._process.kill()
        self._process.wait()


def _main() -> None:
    route, request, folder = pickle.load(sys.stdin.buffer)
    sys.stdin.buffer.read()  # Until the near end is gone.
    shutil.rmtree(folder, ignore_errors=True)
    deadline = time.monotonic() + _TRY_SECONDS
    with contextlib.closing(route):
        while time.monotonic() < deadline:
            try:
                route.dial(request, _DIAL_SECONDS)[0].close()
                return
            except (LoginRefused, SetupError):
                return
            except (OSError, ProtocolError):
                time.sleep(_PAUSE_SECONDS)


if __name__ == "__main__":
    _main()
