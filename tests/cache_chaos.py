"""Damages a server's upload cache while a program uploads, and checks every byte that comes back.

    sudo unshare --mount python tests/cache_chaos.py [--faults 1000] [--seed 0]

A fault is a killed server, a truncated file, a flipped bit or a full disk. The cache is on a small
disk of its own, which the script fills. Every other time, and where it cannot mount one, it limits
the size of the server's files instead, so that a write fails half-way as under a quota.
"""

import argparse
import collections
import contextlib
import os
import pathlib
import random
import resource
import subprocess
import tempfile
import time

from forwarded_port import ForwardedPort
from processes import Launcher

FAULTS = "kill", "truncation", "flipped bit", "full disk"
CACHE_BYTES, DISK_BYTES = 2**26, 2**29

# For each seed that it reads, it uploads its weights and one new array, and reads them all back.
PROGRAM = """
    def make(seed, size): return np.random.default_rng(seed).integers(256, size=size, dtype="u1")
    weights = [make(n, size) for n, size in enumerate([3000, 40000, 2**20, 2**21 + 5])]
    jax.devices(); print()
    for line in sys.stdin:
        sent = [*weights, make(int(line), 2**20 + 2**12)]
        try: back = jax.device_get(jax.device_put(sent))
        except jax.errors.JaxRuntimeError: print("lost"); os._exit(0)
        print("right" if all(map(np.array_equal, sent, back)) else "WRONG")
"""
WEIGHTS_BYTES = 3 * 2**20


class Run:
    def __init__(self, folder, disk, seed):
        self._folder, self._disk, self._random = folder, disk, random.Random(seed)
        self.rounds, self._stack = collections.Counter(), contextlib.ExitStack()
        self.close = self._stack.close

    def start(self):
        self.close()
        launch = self._stack.enter_context(contextlib.closing(Launcher(self._folder)))
        flags = "--single-process", "--upload-cache", CACHE_BYTES, "--cache-dir", self._disk
        self._server = launch.server(*flags, PATHWAYS_TOKEN="t" * 32)
        self._port = self._stack.enter_context(contextlib.closing(ForwardedPort(self._server)))
        self._client = launch.program(PROGRAM, **self._port.client)
        self._client.read_line()
        self._round()

    def inject(self, fault):
        if fault == "kill":
            self._round(self._kill)
            self.start()
        elif fault == "full disk":
            self._round(self._fill)
            self._round()
            (self._disk / "filler").unlink(missing_ok=True)
            self.start()  # A session that has met a full disk keeps nothing more.
        else:
            self._damage(fault)
            self._round(lambda: self._damage(fault))
            self._round()

    def _round(self, meanwhile=lambda: None):
        before = self._port.bytes_up
        self._client.popen.stdin.write(b"%d\n" % self._random.randrange(10, 2**62))
        time.sleep(self._random.uniform(0, 0.03))
        meanwhile()
        if meanwhile == self._kill:  # The link would wait a while for the server.
            return
        assert self._client.read_line() == "right"
        is_hit = self._port.bytes_up - before < WEIGHTS_BYTES
        self.rounds["mostly from the cache" if is_hit else "mostly sent"] += 1

    def _kill(self):
        self._server.popen.kill()

    def _fill(self):
        if os.path.ismount(self._disk) and self._random.random() < 0.5:
            with contextlib.suppress(OSError), open(self._disk / "filler", "wb", 0) as filler:
                while filler.write(bytes(2**24)):
                    pass
        else:
            size = self._random.randrange(2**16, 2**20)
            resource.prlimit(self._server.pid, resource.RLIMIT_FSIZE, (size, size))

    def _damage(self, fault):
        """One of the files that were used last, which are the weights'."""
        with contextlib.suppress(FileNotFoundError, IndexError):
            files = sorted(self._disk.glob("uploads/*/*-upload"), key=os.path.getmtime)
            with open(self._random.choice(files[-7:]), "r+b") as file:
                at = self._random.randrange(max(os.fstat(file.fileno()).st_size, 1))
                if fault == "truncation":
                    file.truncate(at)
                elif byte := os.pread(file.fileno(), 1, at):
                    os.pwrite(file.fileno(), bytes([byte[0] ^ 1 << self._random.randrange(8)]), at)


def run(faults, seed, mounts=False):
    """Gives the counts of its rounds, all of which were right."""
    with contextlib.ExitStack() as stack:
        folder = pathlib.Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (disk := folder / "disk").mkdir()
        if mounts:
            subprocess.check_call(["mount", "-t", "tmpfs", f"-osize={DISK_BYTES}", "none", disk])
            stack.callback(subprocess.call, ["umount", "--lazy", disk])
        one = stack.enter_context(contextlib.closing(Run(folder, disk, seed)))
        one.start()
        kinds = [FAULTS[index % len(FAULTS)] for index in range(faults)]
        random.Random(seed).shuffle(kinds)
        for fault in kinds:
            one.inject(fault)
        held = sum(file.stat().st_size for file in disk.glob("uploads/*/*-upload"))
        assert held <= CACHE_BYTES
    return one.rounds


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--faults", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as state:
        os.environ["XDG_STATE_HOME"] = state
        rounds = run(flags.faults, flags.seed, mounts=os.geteuid() == 0)
    print(f"{flags.faults} faults. Every byte was right, in these rounds: {dict(rounds)}")
