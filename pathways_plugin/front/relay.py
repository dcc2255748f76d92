"""On an `ssh://` host: joins ssh's standard input and output to a private server's socket.

The server is a daemon, so that it outlives any one ssh. What it prints goes into a named pipe
beside its socket, and from there to the standard error of whichever relay is running.
"""

import contextlib
import fcntl
import os
import pathlib
import select
import shutil
import signal
import socket
import sys
import time
from collections.abc import Callable
from typing import NoReturn

from pathways_plugin.common import socket_folder, threads
from pathways_plugin.link import endings
from pathways_plugin.link.wire_format import LinkReply

_OUTPUT, _NEWEST_RELAY = "output", "relay"
_OUTPUT_BYTES = 2**20  # What the server can print while no relay runs, before it has to wait.
_READ_BYTES = 2**18
_POLL_SECONDS = 0.01
_DRAIN_SECONDS = 2.0


def fork_server(socket_path: str) -> None:
    """Returns only in the new process, which is to serve. This one becomes its first relay."""
    folder = pathlib.Path(socket_path).parent
    os.mkfifo(folder / _OUTPUT, 0o600)
    output = _open_output(folder)
    writer = os.open(folder / _OUTPUT, os.O_RDWR)  # As a reader too, it never gets SIGPIPE.
    if sys.platform == "linux":
        with contextlib.suppress(PermissionError):  # The system may set a lower limit.
            fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, _OUTPUT_BYTES)
    if not (server := os.fork()):
        os.setsid()
        nothing = os.open(os.devnull, os.O_RDONLY)
        for source, target in ((nothing, 0), (writer, 1), (writer, 2)):
            os.dup2(source, target)
        for descriptor in (nothing, writer, output):
            os.close(descriptor)
        return
    os.close(writer)
    printing = _start_printing(folder, output)
    while printing.is_alive() and not (sock := _connect(socket_path)):
        time.sleep(_POLL_SECONDS)
    if printing.is_alive() and sock and _relay(sock, printing):
        os._exit(0)
    os.kill(server, signal.SIGKILL)  # It has failed, or its client has left before it was ready.
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(os.waitstatus_to_exitcode(os.waitpid(server, 0)[1]) or 1)


def reach_server(socket_path: str) -> NoReturn:
    folder = pathlib.Path(socket_path).parent
    with contextlib.suppress(FileNotFoundError):
        if socket_folder.is_private(folder):  # Once it has gone, another user could take its name.
            printing = _start_printing(folder, _open_output(folder))
            if sock := _connect(socket_path):
                _relay(sock, printing)
                os._exit(0)
            printing.join(_DRAIN_SECONDS)
            shutil.rmtree(folder, ignore_errors=True)
    os.write(1, LinkReply(refusal=endings.STOPPED).encode())
    os._exit(0)


def _connect(path: str) -> socket.socket | None:
    sock = socket.socket(socket.AF_UNIX)
    try:
        sock.connect(path)
    except (FileNotFoundError, ConnectionRefusedError):
        sock.close()
        return None
    return sock


def _open_output(folder: pathlib.Path) -> int:
    # Or opening waits for a writer.
    output = os.open(folder / _OUTPUT, os.O_RDONLY | os.O_NONBLOCK)
    os.set_blocking(output, True)
    return output


def _relay(sock: socket.socket, printing: threads.Thread) -> bool:
    """Copies until either side closes. Gives whether the server has said anything."""
    answered: list[bool] = []

    def to_server() -> None:
        _copy(0, sock.fileno())
        with contextlib.suppress(OSError):
            sock.shutdown(socket.SHUT_RDWR)

    def to_client() -> None:
        with contextlib.suppress(OSError):
            answered.append(bool(sock.recv(1, socket.MSG_PEEK)))
        _copy(sock.fileno(), 1)

    threads.start("relay", to_server, on_failure=threads.exit_process)
    answering = threads.start("relay", to_client, on_failure=threads.exit_process)
    # Both threads may be stuck on an ssh whose network is gone, so neither can be waited for.
    hang_up = select.poll()
    hang_up.register(sock, select.POLLHUP)
    hang_up.poll()
    deadline = time.monotonic() + _DRAIN_SECONDS
    for thread in (answering, printing):
        thread.join(max(deadline - time.monotonic(), 0))
    return any(answered)


def _start_printing(folder: pathlib.Path, output: int) -> threads.Thread:
    """An older relay may linger with no client. It stops reading when it finds this one's mark."""
    mark, ours = folder / _NEWEST_RELAY, str(os.getpid())
    mark.write_text(ours)

    def is_newest() -> bool:
        select.select([output], [], [])
        try:
            return mark.read_text() == ours
        except FileNotFoundError:  # The server is ending, and has removed its folder.
            return True

    return threads.start("relay", _copy, output, 2, is_newest, on_failure=threads.exit_process)


def _copy(source: int, target: int, goes_on: Callable[[], bool] = lambda: True) -> None:
    with contextlib.suppress(OSError):
        while goes_on() and (data := memoryview(os.read(source, _READ_BYTES))):
            while data:
                data = data[os.write(target, data) :]
