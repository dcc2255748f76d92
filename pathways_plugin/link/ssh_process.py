"""A helper that runs ssh as link/ssh.py plans it, and tells the far server that we are alive.

It keeps the terminal, where ssh asks for passwords and about host keys.
"""

import collections
import contextlib
import json
import os
import signal
import subprocess
import threading
import time
from typing import IO

from pathways_plugin.common import config
from pathways_plugin.common.errors import SetupError
from pathways_plugin.common.parent_watch import JOB_SIGNALS, ParentWatch
from pathways_plugin.protocol import extensions

_HEARTBEAT_SECONDS = 1.0
_POLL_SECONDS = 0.02
_GOODBYE_SECONDS = 2.0
_REMEMBERED_LINES = 20
# Unlike SIGKILL, it lets ssh put the terminal back in order if it is asking for a password.
_STOP_SIGNAL = signal.SIGALRM


class _Keeper:
    def __init__(self, lifeline: ParentWatch) -> None:
        self._lifeline, self._plan = lifeline, json.loads(lifeline.arguments[0])
        self._said: collections.deque[bytes] = collections.deque(maxlen=_REMEMBERED_LINES)
        self._ready = threading.Event()
        for number in set(JOB_SIGNALS) - {_STOP_SIGNAL}:
            signal.signal(number, signal.SIG_IGN)  # ssh inherits this, and respects it.
        tunnel = f"{lifeline.socket_path}:{self._plan['far_socket']}"
        command = ["ssh", "-L", tunnel, *self._plan["arguments"]]
        pipe = subprocess.PIPE
        try:
            self._ssh = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe)
        except OSError as error:
            raise SetupError(f"Cannot run ssh: {error}. Install OpenSSH's client.") from None
        lifeline.before_stopping = self._hang_up
        self._readers = [
            threading.Thread(target=self._pass_on, args=[stream], daemon=True)
            for stream in (self._ssh.stdout, self._ssh.stderr)
        ]
        for reader in self._readers:
            reader.start()
        threading.Thread(target=self._beat, daemon=True).start()
        self._wait_until_ready()

    def _wait_until_ready(self) -> None:
        deadline = time.monotonic() + self._plan["timeout"]
        while not self._ready.wait(_POLL_SECONDS):
            if (code := self._ssh.poll()) is not None:
                for reader in self._readers:
                    reader.join(_GOODBYE_SECONDS)
                raise self._failure(self._plan["advice"].get(str(code), f"It exited with {code}."))
            if time.monotonic() > deadline:
                raise self._failure(
                    f"It was not ready after {self._plan['timeout']:g} s. Check that the host is "
                    f"up, or raise {config.CONNECTION_TIMEOUT}."
                )
        if not os.path.exists(self._lifeline.socket_path):
            raise self._failure("ssh did not open its end of the tunnel.")

    def _failure(self, advice: str) -> SetupError:
        return SetupError(b"".join(self._said).decode(errors="replace").replace("\r", "") + advice)

    def _pass_on(self, stream: IO[bytes]) -> None:
        """At once, as it may be a request to log in somewhere."""
        for line in stream:
            if line.rstrip().endswith(extensions.ATTACHED_LINE.encode()):
                self._ready.set()
            else:
                self._said.append(line)
                with contextlib.suppress(OSError):
                    os.write(self._lifeline.stderr, line)

    def _beat(self) -> None:
        with contextlib.suppress(OSError, ValueError):
            while self._ssh.stdin and self._ssh.poll() is None:
                os.write(self._ssh.stdin.fileno(), b"\n")
                time.sleep(_HEARTBEAT_SECONDS)
        if self._ready.is_set():
            self._lifeline.stop()

    def _hang_up(self) -> None:
        """The end of its input stops the server even through a shared master connection."""
        if self._ssh.stdin:
            self._ssh.stdin.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._ssh.wait(_GOODBYE_SECONDS * self._ready.is_set())
        self._ssh.send_signal(_STOP_SIGNAL)


def _start(lifeline: ParentWatch) -> None:
    _Keeper(lifeline)


if __name__ == "__main__":
    ParentWatch().run(_start)
