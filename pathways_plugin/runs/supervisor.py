"""The process that looks after one run: it logs the output, passes signals on, and records the end.

It writes a byte once it can take signals. Its standard input then brings a line of JSON, and after
that whatever the run's device processes print. The end of that input means that the server has
gone, which ends the run as SIGTERM does.
"""

import contextlib
import ctypes
import json
import math
import os
import pathlib
import select
import signal
import subprocess
import sys
import termios
import time
import tty
from typing import Any

import psutil

from pathways_plugin.common import child_process, parent_watch
from pathways_plugin.runs import folders, log, records

_PR_SET_CHILD_SUBREAPER = 36
_READ_BYTES = 2**16
_POLL_SECONDS = 0.1


class _Supervisor:
    def __init__(self, plan: dict[str, Any], signals: int) -> None:
        self._signals, self.log = signals, log.Writer(pathlib.Path(plan["record"]))
        self._sources = {0: log.STDERR}  # What to read, and the descriptor to log it as.
        outputs = [self._open_output(*pair) for pair in enumerate(plan["terminals"], log.STDOUT)]
        self._program = subprocess.Popen(
            child_process.python_command("runs.environment"),
            stdin=subprocess.PIPE,
            stdout=outputs[0],
            stderr=outputs[-1],
            cwd=plan["working_folder"],
            process_group=0,
            preexec_fn=parent_watch.end_with_parent,
        )
        for descriptor in outputs:
            os.close(descriptor)
        assert self._program.stdin
        with contextlib.suppress(BrokenPipeError), self._program.stdin as plan_pipe:
            plan_pipe.write(f"{json.dumps(plan)}\n".encode())
        self._deadline, self.was_killed = math.inf, False

    def run(self) -> int:
        """Returns once the program and all its descendants have ended."""
        while self._reap():
            if self._program.returncode is not None:
                self._stop()
            if time.monotonic() > self._deadline:
                _signal_descendants(signal.SIGKILL)
            self._wait(None if self._deadline == math.inf else _POLL_SECONDS)
        while self._wait(0):
            pass
        status = self._program.returncode
        return status if status >= 0 else 128 - status

    def _open_output(self, descriptor: int, size: list[int] | None) -> int:
        """A terminal where the user has one, so that progress bars and colours come as usual."""
        ours, theirs = os.openpty() if size else os.pipe()
        if size:
            tty.setraw(theirs)
            termios.tcsetwinsize(theirs, (size[1], size[0]))
        self._sources[ours] = descriptor
        return theirs

    def _wait(self, seconds: float | None) -> bool:
        readable = select.select([self._signals, *self._sources], [], [], seconds)[0]
        for source in readable:
            try:
                data = os.read(source, _READ_BYTES)
            except OSError:  # A terminal's end.
                data = b""
            if source == self._signals:
                self._on_signals(data)
            elif data:
                self.log.write(self._sources[source], data)
            else:
                del self._sources[source]
                self._on_signals(bytes([signal.SIGTERM] * (source == 0)))
        return bool(readable)

    def _on_signals(self, numbers: bytes) -> None:
        for number in numbers:
            if number == signal.SIGINT:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(self._program.pid, signal.SIGINT)
            elif number == signal.SIGTERM and self._program.returncode is None:
                self.was_killed = True
                self._stop()

    def _stop(self) -> None:
        if self._deadline == math.inf:
            self._deadline = time.monotonic() + records.GRACE_SECONDS
            _signal_descendants(signal.SIGTERM)

    def _reap(self) -> bool:
        """Gives whether any child is left. On Linux, orphaned descendants become children."""
        try:
            while (found := os.waitpid(-1, os.WNOHANG))[0]:
                if found[0] == self._program.pid:
                    self._program.returncode = os.waitstatus_to_exitcode(found[1])
        except ChildProcessError:
            return False
        return True


def _signal_descendants(number: int) -> None:
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            process.send_signal(number)


def _main() -> None:
    signals, alarm = os.pipe()
    os.set_blocking(alarm, False)
    signal.set_wakeup_fd(alarm, warn_on_full_buffer=False)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGCHLD):
        signal.signal(number, lambda number, frame: None)
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)
    os.write(1, parent_watch.READY)
    if not (line := sys.stdin.buffer.readline()).endswith(b"\n"):
        return
    supervisor = _Supervisor(plan := json.loads(line), signals)
    status = supervisor.run()
    try:
        notes = folders.release(plan["projects"], plan["source"], plan["holder"])
    except OSError as error:
        notes = [f"what this run wrote stays in {plan['tree']} for now: {error}"]
    for note in notes:
        supervisor.log.write(log.STDERR, os.fsencode(f"pathways: {note}\n"))
    records.end(pathlib.Path(plan["record"]), status, supervisor.was_killed)


if __name__ == "__main__":
    _main()
