"""Imports JAX once, and forks each device process, which so starts quickly and shares that memory.

It has one thread and opens no backend, or a fork would not be safe. Python's own fork server will
not do: it listens on a file that cleaners remove, and makes itself the default of users' code.

Its standard input is a socket to the supervisor. Each byte there comes with a pipe, and with
descriptors for the fork. On the pipe:

  * The supervisor sends a task, and later ends its side to have the fork killed.
  * The fork sends its process id, and perhaps a last word, which is no number.
  * This process sends the fork's exit status.
"""

import contextlib
import gc
import os
import pickle
import signal
import socket
import sys
from multiprocessing.connection import Connection, wait
from typing import NoReturn

from pathways_plugin.common import parent_watch

_MAX_DESCRIPTORS = 8


class _ForkServer:
    def __init__(self) -> None:
        self._requests = socket.socket(fileno=os.dup(0))
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        self._signals, self._alarm = socket.socketpair()
        self._alarm.setblocking(False)
        signal.set_wakeup_fd(self._alarm.fileno(), warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda number, frame: None)
        self._pipes: dict[int, Connection] = {}  # By process id, until the fork is reaped.
        self._killed: set[int] = set()

    def serve(self) -> tuple[Connection, bytes, list[int]]:
        """Returns only in a fork, with its pipe, its task and its descriptors."""
        while True:
            alive = {pid: pipe for pid, pipe in self._pipes.items() if pid not in self._killed}
            readable = wait([self._requests, self._signals, *alive.values()])
            for pid in (pid for pid, pipe in alive.items() if pipe in readable):
                self._killed.add(pid)
                os.kill(pid, signal.SIGKILL)
            if self._signals in readable:
                self._signals.recv(2**12)
                self._reap(os.WNOHANG)
            if self._requests in readable and (forked := self._fork()):
                return forked

    def _fork(self) -> tuple[Connection, bytes, list[int]] | None:
        byte, descriptors, _, _ = socket.recv_fds(self._requests, 1, _MAX_DESCRIPTORS)
        if not byte:
            self._exit()
        pipe = Connection(descriptors.pop(0))
        try:
            task, pid = pipe.recv_bytes(), os.fork()
        except (EOFError, OSError) as error:  # It was killed already, or there is no room for it.
            with pipe, contextlib.suppress(OSError):
                for message in (0, f"Its device process could not start: {error}", 1):
                    pipe.send(message)
        else:
            if not pid:
                self._leave()
                return pipe, task, descriptors
            self._pipes[pid] = pipe
        for descriptor in descriptors:
            os.close(descriptor)
        return None

    def _leave(self) -> None:
        """In a fork, which must keep nothing of the others'."""
        os.setsid()
        parent_watch.end_with_parent()
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        for sock in (self._requests, self._signals, self._alarm):
            sock.close()
        for pipe in self._pipes.values():
            pipe.close()

    def _reap(self, options: int) -> None:
        while self._pipes and (found := os.waitpid(-1, options))[0]:
            pid, status = found
            self._killed.discard(pid)
            with contextlib.suppress(OSError):
                os.killpg(pid, signal.SIGKILL)  # Whatever colocated Python has left running.
            with self._pipes.pop(pid) as pipe, contextlib.suppress(OSError):
                pipe.send(os.waitstatus_to_exitcode(status))

    def _exit(self) -> NoReturn:
        for pid in self._pipes:
            os.kill(pid, signal.SIGKILL)
        self._reap(0)
        os._exit(0)


def _main() -> NoReturn:
    parent_watch.end_with_parent()
    gc.disable()  # Collecting would only slow the imports down. A fork turns it back on.
    from pathways_plugin.cluster.worker import device_process

    gc.freeze()  # Or each fork's first collection would copy all of these pages.
    pipe, task, descriptors = _ForkServer().serve()
    pipe.send(os.getpid())
    for descriptor in (pipe.fileno(), *descriptors):
        os.set_inheritable(descriptor, False)
    if random := sys.modules.get("numpy.random"):
        random.seed()  # Or every program would draw the same numbers.
    device_process.main(pickle.loads(task), descriptors, pipe.send)


if __name__ == "__main__":
    _main()
