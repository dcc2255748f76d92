"""The task that `pathways slurm` runs on each node. It keeps a worker running there.

Its arguments are the worker's. It prints WANTS_TOKEN and a public key, and reads a line with that
key and the sealed token. It prints WORKER_EXITED and its host's name when the worker first exits.
The end of its standard input means that the program is over.
"""

import os
import select
import signal
import socket
import sys
from typing import TextIO

from pathways_plugin.common import config, logs
from pathways_plugin.deploy import sealing
from pathways_plugin.deploy.restarts import Restarter

WANTS_TOKEN = "pathways worker has the key "
WORKER_EXITED = "pathways worker exited on "
# Slurm sends these to all of a job's processes, as a warning. The cluster has to outlive them,
# since the program needs it to save a checkpoint.
JOB_SIGNALS = signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU

_POLL_SECONDS = 0.1


def _main() -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, JOB_SIGNALS)  # Workers and their children inherit it.
    logs.set_up_server(as_json=False, level="INFO")
    with os.fdopen(os.dup(1), "w") as launcher:
        os.dup2(2, 1)  # What workers print belongs in the job's log.
        if not (token := _ask_for_token(launcher)):
            return
        worker, has_told = Restarter(sys.argv[1:], {**os.environ, config.TOKEN: token}), False
        # Every node gets the others' lines too.
        while not select.select([sys.stdin], [], [], _POLL_SECONDS)[0] or os.read(0, 2**16):
            if worker.exits and not has_told:
                print(WORKER_EXITED + socket.gethostname(), file=launcher, flush=True)
                has_told = True
        worker.stop()


def _ask_for_token(launcher: TextIO) -> str:
    keys = sealing.KeyPair()
    print(WANTS_TOKEN + keys.public, file=launcher, flush=True)
    for line in sys.stdin:
        if line.startswith(keys.public):
            return keys.unseal(line.split()[1])
    return ""


if __name__ == "__main__":
    _main()
