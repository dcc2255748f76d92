"""Breaks the links of running programs, and checks every result against plain JAX.

    sudo python tests/link_chaos.py [--faults 200] [--seed 0] [--sleep 600]

A laptop and a box are network namespaces with a 20 ms round trip, and there is such a pair for each
of ssh, TLS and plaintext. A fault is a reset, a black hole, a new address or a killed ssh, during
steps, transfers, callbacks or saves. With --sleep, each laptop also sleeps once for that long.
"""

import argparse
import collections
import concurrent.futures
import contextlib
import os
import pathlib
import random
import signal
import statistics
import tempfile
import time

import psutil
import sshd
from network import BOX, Network
from processes import Launcher, ask, is_gone, private_folders, wait_until

ROUTES = ("ssh", "tls", "plaintext")
ACTIVITIES = ("steps", "transfers", "callbacks", "saves")
FAULTS = ("reset", "black hole", "new address", "killed ssh")

# It repeats an activity until it reads the name of another. Each result depends on all before it,
# so a request that is lost or run twice shows. Plain JAX later does the same ones, once each.
PROGRAM = """
    import hashlib, itertools, select, shutil, orbax.checkpoint as ocp
    from jax.experimental import io_callback
    step = jax.jit(lambda x: (x * 3 + x.sum()) % 1009, donate_argnums=0)
    calls = itertools.count()
    def count(x): return np.int32(x + next(calls))
    @jax.jit
    def call_back(x):
        once = lambda _, x: (x + io_callback(count, jax.typeof(x[0]), x[0], ordered=True)) % 1009
        return jax.lax.fori_loop(0, 5, once, x)

    def steps(x):
        for _ in range(200): x = step(x)
        return x
    def transfers(x):
        for size in (2**4, 2**16, 2**21):
            values = np.arange(size, dtype=np.int32) + int(x[0])
            whole, split = np.asarray(jax.device_put(values) + 1), np.asarray(sharded(values) * 2)
            x = step(x + int(hashlib.sha256(whole.tobytes() + split.tobytes()).hexdigest()[:3], 16))
        return x
    def callbacks(x):
        return sharded(call_back(jax.device_put(x, jax.devices()[0])))
    def saves(x):
        shutil.rmtree(path := os.path.abspath("checkpoint"), ignore_errors=True)
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(path, {"x": x})
            checkpointer.wait_until_finished()
            return step(checkpointer.restore(path, {"x": x})["x"])

    x, lines = sharded(np.arange(64, dtype=np.int32)), open(0, "rb", buffering=0)
    while True:
        if IS_ORACLE or "name" not in vars() or select.select([lines], [], [], 0)[0]:
            if not (name := lines.readline().decode().strip()): break
        x = vars()[name](x)
        print(name, hashlib.sha256(np.asarray(x).tobytes()).hexdigest())
"""


class Run:
    """One program, on one route."""

    def __init__(self, launch, folder, route):
        self._launch, self._network, self.results = launch, Network(launch), []
        under, self._own_servers = self._network.box, list
        if route == "ssh":
            self._box = sshd.start(launch, folder, BOX, under)
            self._own_servers = lambda: sshd.own_servers(self._box)
            settings = self._box.client
        else:
            flags = ["--cpu-devices", 2, "--tls-self-signed" if route == "tls" else "--insecure"]
            self._box = launch.server(*flags, listen=f"{BOX}:0", under=under)
            settings = {"target": self._box.target, "PATHWAYS_TOKEN": self._box.token}
            if route == "plaintext":
                settings["IFRT_PROXY_USE_INSECURE_GRPC_CREDENTIALS"] = "true"
        self._lasting = self._box.children()  # A server's fork server outlives sessions.
        self._client = launch.program(
            PROGRAM.replace("IS_ORACLE", "False"),
            under=self._network.laptop,
            JAX_NUM_CPU_DEVICES=2,
            ENABLE_PATHWAYS_PERSISTENCE=1,
            **settings,
        )

    def begin(self, activity):
        self._client.popen.stdin.write(f"{activity}\n".encode())
        while not self._next_result().startswith(activity):
            pass

    def inject(self, fault):
        """Gives the seconds from the network's return until the program has its link back."""
        before = self._times_back()
        if fault == "reset":
            self._network.reset_connections()
        elif fault == "black hole":
            self._network.cut_or_mend()
            wait_until(lambda: self._client.stderr.count("is down") > before)
            self._network.cut_or_mend()
        elif fault == "new address":
            self._network.move_laptop()
        else:
            for child in self._client.children():
                if ask(child, "name") == "ssh":
                    with contextlib.suppress(
                        psutil.NoSuchProcess
                    ):  # An earlier one may just be ending.
                        child.kill()
        return self._wait_until_back(before)

    def sleep(self, seconds):
        """The laptop stops, and wakes up in another network."""
        before, laptop = self._times_back(), [self._client.popen, *self._client.children()]
        for process in laptop:
            os.kill(process.pid, signal.SIGSTOP)
        self._network.cut_or_mend()
        time.sleep(seconds)
        self._network.move_laptop()
        self._network.cut_or_mend()
        for process in laptop:
            os.kill(process.pid, signal.SIGCONT)
        return self._wait_until_back(before)

    def finish(self, faults):
        # An sshd that serves a vanished address stays until its TCP gives up. That is not ours.
        everyone = [*self._client.children(), *self._own_servers()]
        on_the_box = [child for child in self._box.children() if child not in self._lasting]
        everyone += [child for child in on_the_box if "sshd" not in ask(child, "name")]
        folders = private_folders(everyone)
        self.results += self._client.succeeds().stdout.splitlines()
        wait_until(lambda: all(map(is_gone, everyone)))
        assert not any(map(os.path.exists, folders))
        wait_until(lambda: self._box.stderr.count(" began") == self._box.stderr.count(" ended."))
        assert self._client.stderr.count("is down") == self._times_back() >= faults
        oracle = self._launch.program(
            PROGRAM.replace("IS_ORACLE", "True"), JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES=2
        )
        for result in self.results:
            oracle.popen.stdin.write(f"{result.split()[0]}\n".encode())
            assert oracle.read_line() == result

    def _next_result(self):
        self.results.append(self._client.read_line())
        return self.results[-1]

    def _times_back(self):
        return self._client.stderr.count("is back")

    def _wait_until_back(self, before):
        start = time.monotonic()
        wait_until(lambda: self._times_back() > before or self._client.popen.poll(), 60)
        seconds = time.monotonic() - start
        self._next_result()
        return seconds


def run(route, faults, seed, sleep=0):
    """Gives the number of results, and for each kind of fault the times that resuming took."""
    rng, seconds = random.Random(f"{route} {seed}"), collections.defaultdict(list)
    kinds = list(FAULTS if route == "ssh" else FAULTS[:-1])
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.closing(Launcher(folder := pathlib.Path(folder))) as launch,
    ):
        one = Run(launch, folder, route)
        for index in range(faults):
            if index % len(kinds) == 0:
                rng.shuffle(kinds)
            one.begin(rng.choice(ACTIVITIES))
            time.sleep(rng.uniform(0, 0.3))
            fault = kinds[index % len(kinds)]
            seconds[fault].append(one.inject(fault))
        if sleep:
            one.begin("transfers")
            time.sleep(rng.uniform(0, 0.3))
            seconds["sleep"].append(one.sleep(sleep))
        one.begin("steps")
        one.finish(faults)
    return len(one.results), seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--faults", type=int, default=200, help="over all three routes")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--sleep", type=float, default=0, metavar="SECONDS")
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as state, concurrent.futures.ThreadPoolExecutor() as pool:
        os.environ["XDG_STATE_HOME"] = state
        runs = {
            route: pool.submit(run, route, len(range(i, flags.faults, 3)), flags.seed, flags.sleep)
            for i, route in enumerate(ROUTES)
        }
        for route, future in runs.items():
            results, seconds = future.result()
            print(f"{route}: {results} results, all as on plain JAX. Seconds to resume:")
            for fault, times in sorted(seconds.items()):
                median, most = statistics.median(times), max(times)
                print(f"  {fault}, {len(times)} times: median {median:.2f}, at most {most:.2f}")


if __name__ == "__main__":
    main()
