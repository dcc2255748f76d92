"""The embedded server's process. The client runs this module with the arguments

    CACHE_FOLDER FOLDER PARENT_PID CPU_DEVICES

with the client's standard error on descriptor 3, and a pipe on 1 and 2. What it writes to that pipe
is its account of starting up. Closing the pipe with the socket in place means that it is ready.
"""

import faulthandler
import gc
import os
import pathlib
import select
import shutil
import signal
import sys
import threading
import time
from typing import NoReturn

from pathways_plugin import config
from pathways_plugin.address import UnixAddress
from pathways_plugin.errors import SetupError

_PARENT_POLL_SECONDS = 0.25
_CLIENT_STDERR = 3


def main(cache_folder: str, folder: str, parent: int, cpu_devices: int) -> NoReturn:
    def stop(code: int = 0) -> NoReturn:
        shutil.rmtree(folder, ignore_errors=True)
        os._exit(code)

    def stop_with_parent() -> None:
        _wait_for_exit(parent)
        stop()

    wakeups, writer = os.pipe()
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer)
    faulthandler.enable()  # Or a crash in XLA would look like a closed socket and nothing more.
    signal.signal(signal.SIGTERM, lambda *_: stop())
    threading.Thread(target=stop_with_parent, name="parent", daemon=True).start()
    try:
        _start(folder, cpu_devices, cache_folder)
    except SetupError as error:
        print(error, flush=True)
        stop(1)
    os.dup2(_CLIENT_STDERR, 1)
    os.dup2(_CLIENT_STDERR, 2)
    while True:
        os.read(wakeups, 1)


def _start(folder: str, cpu_devices: int, cache_folder: str) -> None:
    gc.disable()  # Collecting would only slow the imports down. `start` turns it back on.
    from pathways_plugin.server import startup
    from pathways_plugin.server.transport.listener import Listener

    # It takes its final name only when it serves, so whoever finds it can use it.
    starting, ready = os.path.join(folder, "s"), os.path.join(folder, "socket")
    options = startup.Options(
        cpu_devices=cpu_devices if cpu_devices >= 0 else None,
        preload=config.preloaded_modules(),
        cache_dir=pathlib.Path(cache_folder, "pathways") if cache_folder else None,
        allow_python=True,
        private=True,
    )
    startup.start(Listener(UnixAddress(starting)), options)
    os.rename(starting, ready)
    sys.stdout.flush()


def _wait_for_exit(parent: int) -> None:
    """A pipe from the parent would stay open in its forks, and PR_SET_PDEATHSIG fires when the
    thread that started us ends. The parent's process id has neither fault."""
    try:
        exited = [os.pidfd_open(parent)]
    except (AttributeError, OSError):
        exited = []
    while os.getppid() == parent:
        if exited:
            select.select(exited, [], [])
            return
        time.sleep(_PARENT_POLL_SECONDS)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]), int(sys.argv[4]))
