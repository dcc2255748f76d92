"""Talks to the client and to the user, and notices when they have gone."""

import contextlib
import json
import os
import select
import signal
import sys
import time
from collections.abc import Iterator

MARK = "pathways-install:"
_CHECK_SECONDS = 0.25
_QUIET_SECONDS = 10
_STOP_SIGNALS = signal.SIGHUP, signal.SIGINT, signal.SIGTERM
_last_said = time.monotonic()


class Refusal(Exception):
    """Says what failed, and what the user can do about it."""


def say(text: str) -> None:
    global _last_said
    _last_said = time.monotonic()
    lines = "".join(f"pathways: {line}\n" for line in text.splitlines())
    with contextlib.suppress(OSError):
        os.write(2, lines.encode(errors="replace"))


def tell_client(**message: object) -> None:
    data = f"{MARK}{json.dumps(message)}\n".encode()
    with contextlib.suppress(ConnectionError):  # Our input has ended too, which stops us.
        while data:
            data = data[os.write(1, data) :]


def receive_wheel() -> bytes:
    tell_client(send=True)
    size = int(sys.stdin.buffer.readline() or 0)
    wheel = sys.stdin.buffer.read(size)
    if not size or len(wheel) < size:
        sys.exit(1)
    return wheel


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
        tell_client()  # A heartbeat.
        if time.monotonic() - _last_said > _QUIET_SECONDS:
            say(f"  still at it, after {time.monotonic() - start:.0f} s")

    before = {number: signal.signal(number, check) for number in (signal.SIGALRM, *_STOP_SIGNALS)}
    signal.setitimer(signal.ITIMER_REAL, _CHECK_SECONDS, _CHECK_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        for number, handler in before.items():
            signal.signal(number, handler)
