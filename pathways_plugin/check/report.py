"""Runs one check at a time for each thread, within the time that is left, and prints its line."""

import collections
import pathlib
import re
import textwrap
import threading
import time
from collections.abc import Callable

from pathways_plugin.check.processes import Failed, Process, Skipped
from pathways_plugin.check.trial import Trial

_TOTAL_SECONDS = 140.0  # With the time that stopping takes, under 150.
_LEAST_SECONDS = 3.0
_REASON_LENGTH, _LOG_LINES, _LOG_WIDTH = 400, 12, 240


class Report:
    def __init__(self, logs: pathlib.Path) -> None:
        self.counts = collections.Counter[str]()
        self._logs, self._lock, self._start = logs, threading.Lock(), time.monotonic()

    def run(
        self,
        where: str,
        name: str,
        seconds: float,
        check: Callable[[Trial], str],
        server: Process | None = None,
    ) -> bool:
        """Whether it did not fail. A failure is printed with the end of each process's log."""
        start, logs = time.monotonic(), ""
        seconds = min(seconds, self._start + _TOTAL_SECONDS - start)
        with Trial(self._logs / re.sub(r"\W+", "-", f"{where} {name}"), seconds) as trial:
            try:
                if seconds < _LEAST_SECONDS:
                    raise Failed(f"not run: the checks before it took the {_TOTAL_SECONDS:g} s")
                outcome, text = "ok", check(trial)
            except Skipped as reason:
                outcome, text = "skipped", str(reason)
            except Exception as error:
                outcome, text = "FAILED", str(error) if isinstance(error, Failed) else repr(error)
                logs = "".join(map(_end_of_log, filter(None, (*trial.processes, server))))
            text = " ".join(text.split())[:_REASON_LENGTH]
            line = f"{outcome:8}{where:12}{name:28}{time.monotonic() - start:5.1f} s  {text}"
            with self._lock:
                self.counts[outcome] += 1
                print(line + logs, flush=True)
        return outcome != "FAILED"

    def skip(self, where: str, name: str, reason: str) -> None:
        with self._lock:
            self.counts["skipped"] += 1
            print(f"{'skipped':8}{where:12}{name:37}{reason}", flush=True)

    def summary(self) -> str:
        ok, failed, skipped = (self.counts[key] for key in ("ok", "FAILED", "skipped"))
        seconds = time.monotonic() - self._start
        return f"{ok} passed, {failed} failed, {skipped} skipped, in {seconds:.0f} s."


def _end_of_log(process: Process) -> str:
    lines = [line[:_LOG_WIDTH] for line in process.output().splitlines() if line.strip()]
    text = "\n".join([f"The last lines of {process.name}:", *lines[-_LOG_LINES:]])
    return "\n" + textwrap.indent(text, "        | ") if lines else ""
