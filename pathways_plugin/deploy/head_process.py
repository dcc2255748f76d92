"""Starts a `pathways serve` for workers on other machines, on a port that is free."""

import contextlib
import select
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from typing import IO

from pathways_plugin.common import threads
from pathways_plugin.common.address import TcpAddress, TlsTarget
from pathways_plugin.common.errors import SetupError
from pathways_plugin.deploy import restarts

_POLL_SECONDS = 0.05
_STOP_SECONDS = 15.0


class HeadProcess:
    """It is listening once it is made. It is killed when the thread that made it ends."""

    def __init__(self, host: str, flags: Sequence[str], environment: Mapping[str, str]) -> None:
        with _reserve_port(host) as reserved:
            self.address = TcpAddress(*reserved.getsockname()[:2])
            self.target = str(TlsTarget(self.address))
            self._process = subprocess.Popen(
                restarts.command(
                    "serve", "--tls-from-token", "--listen", str(self.address), *flags
                ),
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                start_new_session=True,  # Ctrl-C is for the program.
            )
            assert self._process.stdout
            self._output = self._process.stdout
            self.is_muted = False
            self._copier = threads.start(
                "head-log", self._copy_log, self._process.stderr, on_failure=threads.carry_on
            )
            while not self._is_listening():
                if self._process.poll() is not None:
                    self.stop()
                    raise SetupError("The head could not start. Its own message is in the log.")
                time.sleep(_POLL_SECONDS)

    def is_ready(self, seconds: float) -> bool:
        """Waits up to that long for the line that it prints once every worker is ready."""
        if not select.select([self._output], [], [], seconds)[0]:
            return False
        if not self._output.readline():
            raise SetupError("The head has stopped. Its own message is in the log.")
        return True

    def stop(self) -> None:
        self._process.send_signal(signal.SIGINT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_STOP_SECONDS)
        self._process.kill()
        self._process.wait()
        self._copier.join(_STOP_SECONDS)
        self._output.close()

    def _copy_log(self, log: IO[bytes]) -> None:
        with log:
            for line in log:
                if not self.is_muted:
                    with contextlib.suppress(OSError):  # A full disk must not block the head.
                        print(line.decode(errors="replace"), end="", file=sys.stderr, flush=True)

    def _is_listening(self) -> bool:
        try:
            socket.create_connection((self.address.host, self.address.port)).close()
        except OSError:
            return False
        return True


def _reserve_port(host: str) -> socket.socket:
    """Linux picks this port for nobody else, yet lets the head bind it, as we do not listen."""
    try:
        family, _, _, _, address = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)[0]
        reserved = socket.socket(family)
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(address)
    except (OSError, UnicodeError) as error:
        raise SetupError(
            f"The head cannot listen on {host}: {error}. It has to be an address of this node."
        ) from None
    return reserved
