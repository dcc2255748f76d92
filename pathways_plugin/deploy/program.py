"""Runs the user's program, and sees that each signal which reaches us reaches it exactly once.

A scheduler or a terminal may signal this process alone, or every process of the job. To tell
which, we keep an idle child that any such signal kills: if that lives, the program got none either.
"""

import signal
import subprocess
from collections.abc import Mapping, Sequence

from pathways_plugin.common.errors import SetupError

_SIGNALS = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2}
_DELIVERY_SECONDS = 1.0  # Slurm signals a job's processes one by one.
_POLL_SECONDS = 0.1


def run(command: Sequence[str], environment: Mapping[str, str]) -> int:
    """Gives its exit status, as a shell would. This process ignores those signals from then on."""
    received: list[int] = []
    for kind in _SIGNALS:
        signal.signal(kind, lambda number, frame: received.append(number))
    try:
        program = subprocess.Popen(command, env=environment)
    except OSError as error:
        raise SetupError(f"Cannot run {command[0]!r}: {error.strerror}.") from None
    while program.returncode is None:
        with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as witness:
            while not received and not _ends_within(program, _POLL_SECONDS):
                pass
            if received:
                _ends_within(witness, _DELIVERY_SECONDS)
            while received:
                if -(number := received.pop(0)) != witness.returncode:
                    program.send_signal(number)
    return program.returncode if program.returncode >= 0 else 128 - program.returncode


def _ends_within(process: "subprocess.Popen[bytes]", seconds: float) -> bool:
    try:
        process.wait(seconds)
    except subprocess.TimeoutExpired:
        return False
    return True
