"""The processes that a check starts. Each writes to a log file, which is also how it reports."""

import contextlib
import pathlib
import re
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import psutil

T = TypeVar("T")

MARK = "pathways check: "  # Starts a program's own lines, as libraries print too.
_POLL_SECONDS = 0.05
_STOP_SECONDS = 2.0
_ERROR = re.compile(r"^[\w.]*(?:Error|Exception)\b.*", re.MULTILINE | re.DOTALL)


class Failed(Exception):
    pass


class Skipped(Exception):
    pass


def wait_for(condition: Callable[[], T | None], what: str, deadline: float) -> T:
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise Failed(f"its time ran out while it waited for {what}")
        time.sleep(_POLL_SECONDS)
    return result


class Process:
    def __init__(
        self, name: str, command: Sequence[str], environment: Mapping[str, str], log: pathlib.Path
    ) -> None:
        self.name, self._log = name, log
        with log.open("wb") as output:
            self._popen = subprocess.Popen(
                command,
                env=environment,
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                bufsize=0,
                start_new_session=True,
            )

    def output(self) -> str:
        return self._log.read_text(errors="replace")

    def line_after(self, prefix: str, what: str, deadline: float) -> str:
        """Waits for a line that starts so, and gives the rest of it."""

        def find() -> re.Match[str] | None:
            status, output = self._popen.poll(), self.output()
            if skipped := re.search(f"^{MARK}skipped (.*)\n", output, re.MULTILINE):
                raise Skipped(skipped[1])
            found = re.search(f"^{re.escape(prefix)}(.*)\n", output, re.MULTILINE)
            if not found and status is not None:
                error = _ERROR.search(output.rpartition("Traceback")[2])
                reason = error[0] if error else output.strip().rpartition("\n")[2]
                raise Failed(f"{self.name} ended with status {status}: {reason}")
            return found

        return wait_for(find, what, deadline)[1]

    def says(self, word: str, deadline: float) -> str:
        return self.line_after(f"{MARK}{word} ", f"{self.name} to say {word!r}", deadline)

    def resume(self) -> None:
        assert self._popen.stdin
        with contextlib.suppress(BrokenPipeError):  # The next wait says how it ended.
            self._popen.stdin.write(b"\n")

    def descendant(self, pid: int) -> psutil.Process:
        for process in psutil.Process(self._popen.pid).children(recursive=True):
            if process.pid == pid:
                return process
        raise Failed(f"{self.name} has no process {pid}")

    def stop(self) -> None:
        """Its own children end with it."""
        assert self._popen.stdin
        self._popen.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._popen.wait(_STOP_SECONDS)
        self._popen.kill()
        self._popen.stdin.close()
        with contextlib.suppress(subprocess.TimeoutExpired):  # It may be stuck in a GPU's driver.
            self._popen.wait(_STOP_SECONDS)
