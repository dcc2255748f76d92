"""Injects seeded faults into a cluster of three slices, and checks every result along the way.

    sudo python tests/chaos.py [--faults 100] [--seed 0] [--mib 64] [--cpu-devices 2]

Everything runs in network namespaces of its own. A fault is SIGKILL, SIGSTOP, a partition or, with
a spare at hand, SIGTERM or SIGKILL. It comes during a compile, collectives, transfers or a save;
alone, two at once, or one during recovery. Each slice also holds --mib of state.
"""

import argparse
import collections
import contextlib
import faulthandler
import functools
import itertools
import logging
import os
import pathlib
import random
import shutil
import signal
import statistics
import sys
import tempfile
import threading
import time
import warnings

import jax
import numpy as np
from network import Lan
from processes import Launcher, environment, wait_until

SLICES, SIZE, PRIME = 3, 12 * 2**12, 1009
STREAMED_COPIES = 96  # Of the state, to make an array that passes through the head in chunks.
WORKER_TIMEOUT = 3
HANG_SECONDS = 180
KINDS = ("kill", "freeze", "partition")
WITH_A_SPARE = ("warned", "kill, spare", "warned")
ACTIVITIES = ("collectives", "compile", "transfers", "save")
PATTERNS = ("alone", "two at once", "during recovery", "two at once", "during recovery")

step = jax.jit(lambda x: (x * 3 + x.sum()) % PRIME)


def expect_step(x):
    return (x * 3 + x.sum()) % PRIME


class Cluster:
    def __init__(self, launch, devices):
        self._launch, self._lan = launch, Lan(launch, SLICES + 1, hub_is_here=True)
        flags = (
            "--workers",
            SLICES,
            "--slices",
            SLICES,
            "--cpu-devices",
            devices,
            "--tls-from-token",
        )
        self.head = launch.head(
            *flags, "--worker-timeout", WORKER_TIMEOUT, listen=f"{Lan.HUB}:29000"
        )
        self._hosts = list(range(SLICES + 1))  # By rank. The last is for a spare.
        self._workers, self.broken = [self._start(rank) for rank in range(SLICES)], {}

    def _start(self, rank):
        host = self._lan.hosts[self._hosts[rank]]
        return self._launch.worker(self.head, "--rank", rank, under=host)

    def add_spare(self, rank):
        self._spare = self._launch.worker(
            self.head, "--rank", rank, under=self._lan.hosts[self._hosts[-1]]
        )
        wait_until(lambda: self.head.status()["spares"], HANG_SECONDS)

    def signal_with_spare(self, rank, number):
        os.kill(self._workers[rank].pid, number)

    def wait_for_spare(self, rank):
        wait_until(
            lambda: self.head.status()["workers"][rank]["pid"] == self._spare.pid, HANG_SECONDS
        )
        self._workers[rank].fails()
        self._workers[rank] = self._spare
        self._hosts[rank], self._hosts[-1] = self._hosts[-1], self._hosts[rank]

    def inject(self, rank, kind):
        worker = self._workers[rank]
        self.broken[rank] = kind, [worker.pid, *(child.pid for child in worker.children())]
        if kind == "partition":
            self._lan.set_connected(self._hosts[rank], False)
        elif kind == "kill":
            os.kill(worker.pid, signal.SIGKILL)
        else:
            self._signal(rank, signal.SIGSTOP)

    def heal(self):
        """A worker that comes back has to find that it was given up, and exit."""
        for rank, (kind, _) in self.broken.items():
            if kind == "freeze":
                self._signal(rank, signal.SIGCONT)
            self._lan.set_connected(self._hosts[rank], True)
            old, self._workers[rank] = self._workers[rank], self._start(rank)
            old.fails()
        self.broken.clear()

    def _signal(self, rank, number):
        for pid in self.broken[rank][1]:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)


def rows(slices):
    devices = [device for device in jax.devices() if device.slice_index in slices]
    return jax.NamedSharding(jax.sharding.Mesh(devices, "x"), jax.P("x"))


def check(array, expected):
    np.testing.assert_array_equal(np.asarray(array), expected)


def restore(snapshot, sharding):
    # By way of device memory, as JAX on CPU cannot split a pinned_host array of one device.
    on_devices = jax.device_put(snapshot, snapshot.sharding.with_memory_kind("device"))
    return jax.device_put(on_devices, sharding)


def check_copy(array, expected):
    check(jax.device_put(array, may_alias=False), expected)


def is_lost(attempt):
    try:
        attempt()
    except Exception as error:
        if "DATA_LOSS" not in str(error):
            raise
        return True
    return False


class Activities:
    """Each goes on until it fails or `is_over`, and checks all that it gets until then."""

    def __init__(self, folder):
        import orbax.checkpoint as ocp

        self._ocp, self._folder, self._numbers = ocp, folder, itertools.count(1)
        self.saved, self.is_over = None, False

    def collectives(self, x, expected):
        while not self.is_over:
            for _ in range(10):
                x, expected = step(x), expect_step(expected)
            check(x, expected)

    def compile(self, x, expected):
        while not self.is_over and (number := next(self._numbers)):
            check(jax.jit(lambda x, n=number: jax.numpy.sort(x + n))(x), np.sort(expected + number))

    def transfers(self, x, expected):
        while not self.is_over:
            for slices in ([0], [1], [2], [2, 0], [1], [0, 1, 2]):
                x = jax.device_put(x, rows(slices))
            check(x, expected)
            check(jax.device_put(large := np.tile(expected, STREAMED_COPIES), x.sharding), large)

    def save(self, x, expected):
        while not self.is_over and (number := next(self._numbers)):
            self._ocp.PyTreeCheckpointer().save(path := self._folder / str(number), {"x": x})
            if self.saved:
                shutil.rmtree(self.saved[0])
            self.saved = path, expected

    def check_last_save(self):
        if self.saved:
            path, expected = self.saved
            check(self._ocp.PyTreeCheckpointer().restore(path)["x"], expected)


class Ballast:
    """State on each slice, which has to last for exactly as long as that slice does."""

    def __init__(self, mib):
        self._values = np.arange(mib * 2**18, dtype=np.int32)
        self._arrays = [self._make(index) for index in range(SLICES)]

    def _make(self, index):
        return jax.device_put(self._values + index, rows([index])).block_until_ready()

    def check(self, lost):
        for index, array in enumerate(self._arrays):
            # Of a copy, as JAX keeps what it has read.
            read = functools.partial(check_copy, array, self._values + index)
            assert is_lost(read) == (index in lost), f"slice {index}, with {lost} lost"
            if index in lost:
                self._arrays[index] = self._make(index)


def round_with_a_spare(cluster, activities, ballast, randomness, plan, expected):
    """Gives the new state, and the seconds to the spare's seat and to the next step."""
    activity, kind, pattern = plan
    first, second = randomness.sample(range(SLICES), 2)
    lost = {first} if kind != "warned" else set()
    lag = randomness.uniform(0, 2.5) if pattern == "during recovery" else 0
    cluster.add_spare(first)
    x, times = jax.device_put(expected, rows(range(SLICES))).block_until_ready(), []

    def inject():
        times.append(time.monotonic())
        cluster.signal_with_spare(first, signal.SIGKILL if lost else signal.SIGTERM)
        if pattern != "alone":
            time.sleep(lag)
            cluster.inject(second, "kill")
        cluster.wait_for_spare(first)
        times.append(time.monotonic())
        activities.is_over = not lost and pattern == "alone"

    timer = threading.Timer(randomness.uniform(0.2, 1), inject)
    timer.start()
    has_failed = is_lost(lambda: getattr(activities, activity)(x, expected))
    timer.join()
    assert has_failed != activities.is_over, "a warned loss alone is only a pause"
    activities.is_over, lost = False, lost | set(cluster.broken)
    wait_until(lambda: all(cluster.head.states()[rank] == "absent" for rank in cluster.broken))
    cluster.heal()
    wait_until(lambda: cluster.head.states() == ["ready"] * SLICES, HANG_SECONDS)
    check(step(x if not lost else jax.device_put(expected, x.sharding)), expect_step(expected))
    to_step = time.monotonic() - times[0]
    ballast.check(lost)
    activities.check_last_save()
    return expect_step(expected), times[1] - times[0], to_step


def one_round(cluster, activities, ballast, randomness, plan, expected):
    """Gives the new state, and the seconds to the error and to the next step on the survivors."""
    activity, kind, pattern = plan
    everyone = range(SLICES)
    first, second, survivor = randomness.sample(everyone, SLICES)
    x = jax.device_put(expected, rows(everyone))
    snapshots = [jax.device_put(x, rows([s]).with_memory_kind("pinned_host")) for s in everyone]
    jax.block_until_ready(snapshots)
    injected, second_kind, lag = [], randomness.choice(KINDS), randomness.uniform(0, 2.5)

    def inject():
        injected.append(time.monotonic())
        cluster.inject(first, kind)
        if pattern == "during recovery":
            wait_until(lambda: cluster.head.states()[first] == "absent")
            time.sleep(lag)
        if pattern != "alone":
            cluster.inject(second, second_kind)

    timer = threading.Timer(randomness.uniform(0.2, 1), inject)
    timer.start()
    assert is_lost(lambda: getattr(activities, activity)(x, expected))
    to_error = time.monotonic() - injected[0]

    def go_on():
        survivors = rows([s for s in everyone if s not in cluster.broken])
        check(step(restore(snapshots[survivor], survivors)), expect_step(expected))

    while is_lost(go_on):
        assert pattern != "alone", "work on the survivors failed"
    to_step = time.monotonic() - injected[0]
    timer.join()
    wait_until(lambda: all(cluster.head.states()[rank] == "absent" for rank in cluster.broken))
    go_on()

    lost = set(cluster.broken)
    cluster.heal()
    wait_until(lambda: cluster.head.states() == ["ready"] * SLICES, HANG_SECONDS)
    for index, snapshot in enumerate(snapshots):
        assert is_lost(lambda s=snapshot: check(s, expected)) == (index in lost)
    ballast.check(lost)
    activities.check_last_save()
    check(step(restore(snapshots[survivor], rows(everyone))), expect_step(expected))
    return expect_step(expected), to_error, to_step


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--mib", type=int, default=64)
    parser.add_argument("--cpu-devices", type=int, default=2)
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if not flags.inside:
        settings = environment(ENABLE_PATHWAYS_PERSISTENCE=1, TF_CPP_MIN_LOG_LEVEL=3)
        os.execvpe("unshare", ["unshare", "--net", sys.executable, *sys.argv, "--inside"], settings)
    logging.disable()  # Orbax reports each failed save at length.
    warnings.simplefilter("ignore", UserWarning)
    randomness, times = random.Random(flags.seed), collections.defaultdict(list)
    with (
        tempfile.TemporaryDirectory() as name,
        contextlib.closing(Launcher(folder := pathlib.Path(name))) as launch,
    ):
        os.environ.update(XDG_STATE_HOME=name, XDG_CACHE_HOME=name)
        cluster = Cluster(launch, flags.cpu_devices)
        jax.config.update("jax_platforms", "proxy")
        jax.config.update("jax_backend_target", cluster.head.target)
        activities, ballast, faults = Activities(folder), Ballast(flags.mib), 0
        state = np.arange(SIZE, dtype=np.int32) % PRIME
        plans = list(itertools.product(ACTIVITIES, KINDS + WITH_A_SPARE, PATTERNS))
        randomness.shuffle(plans)
        for plan in itertools.cycle(plans):
            faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
            play = one_round if plan[1] in KINDS else round_with_a_spare
            try:
                state, *seconds = play(
                    cluster, activities, ballast, randomness, plan, state.astype(np.int32)
                )
            except BaseException:
                print(plan, cluster.head.stderr[-3000:], file=sys.stderr)
                raise
            faults += 1 + (plan[2] != "alone")
            print(
                "{:4} {:11} {:11} {:15} noticed {:.2f} s, next step {:.2f} s".format(
                    faults, *plan, *seconds
                ),
                flush=True,
            )
            if plan[2] == "alone":
                times[plan[1]].append(seconds)
            if faults >= flags.faults:
                break
        for kind, seconds in times.items():
            medians = map(statistics.median, zip(*seconds, strict=True))
            print(
                "{}, median of {}: noticed {:.2f} s, next step {:.2f} s".format(
                    kind, len(seconds), *medians
                )
            )
        print(f"{faults} faults, all recovered")


if __name__ == "__main__":
    main()
