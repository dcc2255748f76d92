"""Sends the client heartbeats during an installation, and notices when it has gone."""

import contextlib
import select
import signal
import sys
import time
from collections.abc import Iterator

from pathways_plugin.link.install.host import console

_CHECK_SECONDS = 0.25
_QUIET_SECONDS = 10
_STOP_SIGNALS = signal.SIGHUP, signal.SIGINT, signal.SIGTERM


@contextlib.contextmanager
def watching_client() -> "Iterator[None]":
    """Raises SystemExit in the block if the client goes. A timer can interrupt any kind of wait."""
    start, stopping = time.monotonic(), False

    def check(number: int, frame: object) -> None:
        nonlocal stopping
        if stopping:  # A second exception would interrupt the cleaning up.
            return
        # The client sends nothing now, so input means the end of the stream.
        if number != signal.SIGALRM or select.select([0], [], [], 0)[0]:
            stopping = True
            sys.exit(1)
        console.tell_client()  # A heartbeat.
        if time.monotonic() - console.last_said > _QUIET_SECONDS:
            console.say(f"  still at it, after {time.monotonic() - start:.0f} s")

    before = {number: signal.signal(number, check) for number in (signal.SIGALRM, *_STOP_SIGNALS)}
    signal.setitimer(signal.ITIMER_REAL, _CHECK_SECONDS, _CHECK_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        for number, handler in before.items():
            signal.signal(number, handler)
