"""Work for later, which never keeps the process alive."""

import threading
from collections.abc import Callable


def call_later(seconds: float, work: Callable[[], object]) -> threading.Timer:
    timer = threading.Timer(seconds, work)
    timer.daemon = True
    timer.start()
    return timer
