"""A child process that runs the ssh command from link/ssh.py, and sends heartbeats through it.

It stays attached to the terminal, where ssh asks for passwords and about host keys.
"""

import collections
import contextlib
import functools
import json
import os
import signal
import subprocess
import threading
import time
from typing import IO

from pathways_plugin.common import config, threads
from pathways_plugin.common.errors import SetupError
from pathways_plugin.common.parent_watch import GROUP_SIGNALS, ParentWatch
from pathways_plugin.protocol import extensions

_HEARTBEAT_SECONDS = 1.0
_POLL_SECONDS = 0.02
_GOODBYE_SECONDS = 2.0
_REMEMBERED_LINES = 20
# Unlike SIGKILL, it lets ssh put the terminal back in order if it is asking for a password.
_STOP_SIGNAL = signal.SIGALRM


class _Tunnel:
    """The constructor returns once the far server is ready."""

    def __init__(self, parent: ParentWatch) -> None:
        self._parent, self._plan = parent, json.loads(parent.arguments[0])
        self._last_lines: collections.deque[bytes] = collections.deque(maxlen=_REMEMBERED_LINES)
        self._ready = threading.Event()
        for number in set(GROUP_SIGNALS) - {_STOP_SIGNAL}:
            signal.signal(number, signal.SIG_IGN)  # ssh inherits this, and respects it.
        tunnel = f"{parent.socket_path}:{self._plan['far_socket']}"
        command = ["ssh", "-L", tunnel, *self._plan["arguments"]]
        pipe = subprocess.PIPE
        try:
            self._ssh = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe)
        except OSError as error:
            raise SetupError(f"Cannot run ssh: {error}. Install OpenSSH's client.") from None
        parent.before_stopping = self._hang_up
        give_up = functools.partial(parent.stop, 1)
        self._readers = [
            threads.start("ssh-output", self._forward_output, stream, on_failure=give_up)
            for stream in (self._ssh.stdout, self._ssh.stderr)
        ]
        threads.start("ssh-heartbeat", self._send_heartbeats, on_failure=give_up)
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
        if not os.path.exists(self._parent.socket_path):
            raise self._failure("ssh did not open its end of the tunnel.")

    def _failure(self, advice: str) -> SetupError:
        return SetupError(
            b"".join(self._last_lines).decode(errors="replace").replace("\r", "") + advice
        )

    def _forward_output(self, stream: IO[bytes]) -> None:
        """Shows each line at once, since it may be asking the user to log in somewhere."""
        for line in stream:
            if line.rstrip().endswith(extensions.ATTACHED_LINE.encode()):
                self._ready.set()
            else:
                self._last_lines.append(line)
                with contextlib.suppress(OSError):
                    os.write(self._parent.stderr, line)

    def _send_heartbeats(self) -> None:
        with contextlib.suppress(OSError, ValueError):
            while self._ssh.stdin and self._ssh.poll() is None:
                os.write(self._ssh.stdin.fileno(), b"\n")
                time.sleep(_HEARTBEAT_SECONDS)
        if self._ready.is_set():
            self._parent.stop()

    def _hang_up(self) -> None:
        """Closes ssh's input first. That stops the far server even if ssh shares its connection."""
        if self._ssh.stdin:
            self._ssh.stdin.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._ssh.wait(_GOODBYE_SECONDS * self._ready.is_set())
        self._ssh.send_signal(_STOP_SIGNAL)


if __name__ == "__main__":
    ParentWatch().run(_Tunnel)
