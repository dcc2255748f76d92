"""Talks to the client and to the user."""

import os
import time

MARK = "pathways-install:"
HOST = os.uname().nodename
last_said = time.monotonic()


class Refusal(Exception):
    """Says what failed, and what the user can do about it."""


def say(text: str) -> None:
    global last_said
    last_said = time.monotonic()
    _write(2, "".join(f"pathways: {line}\n" for line in text.splitlines()))


def tell_client(**message: object) -> None:
    _write(1, f"{MARK}{message!a}\n")


def _write(descriptor: int, text: str) -> None:
    data = text.encode(errors="replace")
    try:
        while data:
            data = data[os.write(descriptor, data) :]
    except OSError:
        pass  # The client has gone, so our input has ended too, which stops us.
