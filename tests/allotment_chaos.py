"""Twelve clients fight over four devices, and every honest one has to get plain JAX's results.

    python tests/allotment_chaos.py [--clients 12] [--seeds 1] [--seed 0] [--cluster]

Each asks for 1 to 4 devices. Some work, some idle half way, and the others loop for ever, crash, or
are killed by `pathways kill` or SIGKILL. Afterwards no process or memory may be left over.
"""

import argparse
import concurrent.futures
import contextlib
import os
import pathlib
import random
import tempfile
import time

import processes
import psutil
from processes import Launcher, wait_until

DEVICES = 4
HONEST = ("works", "idles")
KINDS = (*HONEST, *HONEST, "loops and is killed", "loops and dies", "aborts", "dies idle")
MIB = 2**20

PROGRAM = """
    from jax.experimental.colocated_python import colocated_python
    kind, seed = os.environ["KIND"], int(os.environ["SEED"])
    step = jax.jit(lambda x: (x * 3 + x.sum() % 1009) % 1009, donate_argnums=0)
    x = sharded(np.random.default_rng(seed).integers(0, 1009, 12 * 2**16, np.int32))
    ballast = sharded(np.full(12 * 2**20, seed, np.int32))
    for _ in range(20): x = step(x)
    print(jax.device_count(), int(x.sum()))
    if kind.startswith("loops"):
        loop = jax.jit(lambda x: jax.lax.while_loop(lambda x: x.sum() != -1, jnp.abs, x))
        loop(x).block_until_ready()
    if kind == "aborts":
        colocated_python(lambda x: os.abort())(x).block_until_ready()
    if kind in ("idles", "dies idle"):
        input()
    for _ in range(20): x = step(x)
    print(int(x.sum()), np.asarray(ballast).sum())
"""


class Run:
    def __init__(self, launch, seed, clients, is_cluster):
        shape = ("--local-workers", 2, "--cpu-devices", 2) if is_cluster else ("--cpu-devices", 4)
        self.launch, self.rng = launch, random.Random(seed)
        self.server = launch.server(*shape, "--idle-timeout", 1, "--allow-python")
        kinds = [KINDS[index % len(KINDS)] for index in range(clients)]
        self.rng.shuffle(kinds)
        self.plans = [(k, self.rng.randint(1, DEVICES), self.rng.uniform(0, 4)) for k in kinds]

    def run(self):
        started = time.monotonic()
        memory, shared_memory = self.server.memory(), psutil.virtual_memory().shared
        with concurrent.futures.ThreadPoolExecutor(len(self.plans)) as pool:
            clients = [self.start(index) for index in range(len(self.plans))]
            outputs = list(pool.map(self.follow, range(len(clients)), clients))
        seconds = time.monotonic() - started
        for index, (kind, devices, _) in enumerate(self.plans):
            if kind in HONEST:
                settings = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": devices}
                plain = self.launch.program(PROGRAM, KIND="works", SEED=index, **settings)
                assert outputs[index] == plain.succeeds().stdout, (index, self.plans[index])
        wait_until(lambda: not self.server.status()["allotments"])
        assert not self.server.status()["sessions"]
        assert not self.server.device_processes()
        wait_until(lambda: self.server.memory() < memory + 100 * MIB)
        spilled = psutil.virtual_memory().shared - shared_memory
        assert "Traceback" not in self.server.stderr, self.server.stderr
        return {
            "seconds": round(seconds),
            "gave way": self.server.stderr.count("gives way"),
            "MiB more in the server": round((self.server.memory() - memory) / MIB),
            "MiB more of shared memory on the machine": round(spilled / MIB),
        }

    def start(self, index):
        kind, devices, _ = self.plans[index]
        settings = {"KIND": kind, "SEED": index, "PATHWAYS_DEVICES": devices}
        return self.launch.program(
            PROGRAM, f"client_{index}", target=self.server.target, **settings
        )

    def follow(self, index, client):
        (kind, _, pause), first = self.plans[index], client.read_line()
        time.sleep(pause if kind != "works" else 0)
        if kind in HONEST:
            if kind == "idles":
                client.resume()
            return f"{first}\n{client.succeeds().stdout}"
        if kind == "aborts":
            assert "ended with SIGABRT" in client.fails().stderr
        elif kind == "loops and is killed":
            numbers = {s["program"]: s["number"] for s in self.server.status()["sessions"]}
            self.launch.pathways(
                "kill", self.server.target, numbers[f"client_{index}.py"]
            ).succeeds()
            assert "pathways kill" in client.fails().stderr
        else:
            client.popen.kill()
        return None


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--clients", type=int, default=12)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--seeds", type=int, default=1, help="how many runs, from that seed on")
    parser.add_argument("--cluster", action="store_true", help="on two local workers")
    flags = parser.parse_args()
    processes.PATIENCE_SECONDS = 30 * flags.clients  # The last in line waits for all the others.
    for seed in range(flags.seed, flags.seed + flags.seeds):
        with tempfile.TemporaryDirectory() as folder:
            os.environ.update(XDG_STATE_HOME=folder, XDG_CACHE_HOME=folder)
            with contextlib.closing(Launcher(pathlib.Path(folder))) as launch:
                print(seed, Run(launch, seed, flags.clients, flags.cluster).run(), flush=True)


if __name__ == "__main__":
    main()
