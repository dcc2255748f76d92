"""Clients that set nothing share a default server, and none may notice what befalls another.

    python tests/neighbour_chaos.py [--faults 300] [--clients 12] [--seed 0] [--cluster]

At each fault, every other client is in the middle of a round of steps, a callback and a call of a
colocated object, whose results have to be plain JAX's. One client at a time loops for ever, and one
at a time is stopped inside a large callback. A new client takes the place of each that has ended.
"""

import argparse
import collections
import contextlib
import itertools
import os
import pathlib
import random
import signal
import tempfile
import time

import psutil
from processes import Launcher, wait_until

DEVICES = 4
FAULTS = ("abort", "segfault", "process killed", "client killed", "Ctrl-C", "pathways kill")
FAULTS += ("client stopped", "endless loop")

STEPS = """
    def start(seed):
        return sharded(np.random.default_rng(seed).integers(0, 1009, 2**16, np.int32))
    @jax.jit
    def step(x):
        return (x * 3 + x.sum()) % 1009
    def one_round(x):
        for _ in range(5): x = step(x)
        return x
"""
ORACLE = """
    states = {}
    for seed in map(int, sys.stdin):
        states[seed] = one_round(states[seed] if seed in states else start(seed))
        print(int(states[seed].sum()), np.asarray(states[seed])[-1])
"""
CLIENT = """
    import ctypes, signal
    from jax.experimental.colocated_python import colocated_python, colocated_python_class
    @colocated_python_class
    class Counter:
        count = 0
        def add(self, zero):
            self.count += 1
            return zero + self.count
    def there(function):
        call = colocated_python(lambda x: jax.device_put(np.int32(function()), x.sharding))
        return int(call(zero))
    x, counter = start(int(os.environ["SEED"])), Counter()
    zero, total = jax.device_put(np.int32(0), jax.devices()[-1]), jax.typeof(np.int32(0))
    echo = jax.jit(lambda x: jax.pure_callback(lambda v: v, total, x.sum()))
    @jax.jit
    def log(y):
        y = jax.lax.fori_loop(0, 50, lambda i, y: jnp.tanh(y @ y), y)
        jax.debug.callback(lambda image: None, jnp.full(2**22, y[0, 0]))
    print(there(os.getpid))
    for line in map(str.strip, sys.stdin):
        if line == "round":
            x = one_round(x)
            print(int(echo(x)), np.asarray(x)[-1], int(counter.add(zero)))
        elif line == "client stopped":
            log(jnp.ones((256, 256))); print(); os.kill(os.getpid(), signal.SIGSTOP)
        elif line in ("abort", "segfault"):
            there(os.abort if line == "abort" else lambda: __import__("ctypes").string_at(0))
        else:
            y = jax.jit(lambda x: jax.lax.while_loop(lambda x: x.sum() != -1, jnp.abs, x))(x)
            print(); y.block_until_ready()
"""


class Client:
    def __init__(self, launch, server, seed):
        self.seed, self.rounds = seed, 0
        self.process = launch.program(STEPS + CLIENT, f"c{seed}", target=server.target, SEED=seed)
        self.device_process = psutil.Process(int(self.process.read_line()))

    def send(self, line):
        self.process.popen.stdin.write(f"{line}\n".encode())


class Run:
    def __init__(self, launch, seed, is_cluster):
        shape = ("--local-workers", 2, "--cpu-devices", 2) if is_cluster else ("--cpu-devices", 4)
        self.launch, self.rng, self.seeds = launch, random.Random(seed), itertools.count(seed * 999)
        self.server = launch.server(*shape, "--allow-python")
        plain = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": DEVICES}
        self.oracle = launch.program(STEPS + ORACLE, **plain)
        self.working, self.looper, self.stopped = [], None, None

    def run(self, faults, clients):
        head, counts, rounds = psutil.Process(self.server.pid), collections.Counter(), 0
        threads, files, started = head.num_threads(), head.num_fds(), time.monotonic()
        plan = list(itertools.islice(itertools.cycle(FAULTS), faults))
        self.rng.shuffle(plan)
        for fault in plan:
            while len(self.working) + bool(self.looper) + bool(self.stopped) < clients:
                self.working.append(Client(self.launch, self.server, next(self.seeds)))
            victim = self.working.pop(self.rng.randrange(len(self.working)))
            others = self.working.copy()
            for client in others:
                client.send("round")
            self.inject(fault, victim)
            for client in others:
                self.check_round(client)
            counts[fault], rounds = counts[fault] + 1, rounds + len(others)
        for client in filter(None, (*self.working, self.looper, self.stopped)):
            client.process.close()
        wait_until(lambda: not self.server.status()["allotments"], 60)
        assert not self.server.device_processes()
        assert "Traceback" not in self.server.stderr, self.server.stderr[-3000:]
        wait_until(lambda: head.num_threads() < threads + 20 and head.num_fds() < files + 20)
        seconds, memory = round(time.monotonic() - started), head.memory_info().rss // 2**20
        return {**counts, "rounds checked": rounds, "seconds": seconds, "MiB in the head": memory}

    def check_round(self, client):
        client.rounds += 1
        self.oracle.popen.stdin.write(b"%d\n" % client.seed)
        expected = f"{self.oracle.read_line()} {client.rounds}"
        assert client.process.read_line() == expected, client.process.stderr

    def inject(self, fault, victim):
        victim.send(fault)
        if fault in ("abort", "segfault"):
            signal_name = "SIGABRT" if fault == "abort" else "SIGSEGV"
            assert f"ended with {signal_name}" in victim.process.fails().stderr
            return
        victim.process.read_line()  # Its work is on its way.
        time.sleep(self.rng.uniform(0, 0.2))
        if fault == "client stopped":
            victim, self.stopped = self.stopped, victim
            if victim:  # It has to go on as if nothing had happened.
                os.kill(victim.process.pid, signal.SIGCONT)
                self.working.append(victim)
        elif fault == "endless loop":
            victim, self.looper = self.looper, victim
            if victim:
                self.end("pathways kill", victim)
        else:
            self.end(fault, victim)

    def end(self, fault, victim):
        if fault == "pathways kill":
            numbers = {s["program"]: s["number"] for s in self.server.status()["sessions"]}
            number = numbers[f"c{victim.seed}.py"]
            self.launch.pathways("kill", self.server.target, number).succeeds()
        elif fault == "process killed":
            victim.device_process.kill()
        else:
            victim.process.popen.send_signal(signal.SIGINT if fault == "Ctrl-C" else signal.SIGKILL)
        said = {"process killed": "SIGKILL", "Ctrl-C": "KeyboardInterrupt", "client killed": ""}
        assert said.get(fault, fault) in victim.process.fails().stderr, victim.process.stderr


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--faults", type=int, default=300)
    parser.add_argument("--clients", type=int, default=12)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cluster", action="store_true", help="on two local workers")
    flags = parser.parse_args()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores Ctrl-C.
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(XDG_STATE_HOME=folder, XDG_CACHE_HOME=folder)
        with contextlib.closing(Launcher(pathlib.Path(folder))) as launch:
            print(Run(launch, flags.seed, flags.cluster).run(flags.faults, flags.clients))


if __name__ == "__main__":
    main()
