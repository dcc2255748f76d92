"""Random operations on a server, against plain JAX, with the device processes replaced between.

    python tests/differential.py [--operations N] [--seed N] [SETTING ...]

It mixes layouts, shardings, memory kinds, donation, ordered effects and colocated calls. Each
result is compared with plain JAX's in the default layout, as JAX 0.10 itself scrambles some copies
of other layouts. Where Python may run beside the devices, it also asks there whether a buffer has
the layout that the client believes.
"""

import argparse
import collections
import contextlib
import functools
import itertools
import os
import pathlib
import random
import signal
import sys
import tempfile

import jax
import numpy as np
import processes
from jax.experimental import io_callback
from jax.experimental.colocated_python import colocated_python
from jax.experimental.layout import Format, Layout
from pathwaysutils.experimental.concatenate_by_mesh_axis import concatenate_by_mesh_axis
from pathwaysutils.experimental.split_by_mesh_axis import split_by_mesh_axis

SETTINGS = "embedded", "giving way", "handing over"
SHAPES = (4, 12), (4, 4, 8)
DTYPES = np.int32, jax.numpy.bfloat16
LIVE_ARRAYS = 8
_effects = []


def arithmetic(x, y):
    """Exact in every dtype, and different for each position."""
    return (x + y + jax.numpy.roll(x, 1, -1)) % 61


def with_effect(x, number):
    io_callback(
        lambda n, first: _effects.append((int(n), int(first))),
        None,
        number,
        x.ravel()[1],
        ordered=True,
    )
    return x


@functools.cache
def jitted(function, output, donates):
    return jax.jit(function, out_shardings=output, donate_argnums=[0] * donates)


def true_layout(x):
    order = x.format.layout.major_to_minor
    return jax.device_put(np.full(x.shape, int("".join(map(str, order))), np.int32), x.sharding)


returning, asking_layout = colocated_python(lambda x: x), colocated_python(true_layout)


class Run:
    """Each operation takes a live array and its expected value, and gives another such pair."""

    def __init__(self, seed, runs_python):
        self.random, self.live, self.counts = random.Random(seed), [], collections.Counter()
        self.devices, self.oracle = jax.devices(), jax.devices("cpu")[0]
        self.expected_effects, self.history = [], collections.deque(maxlen=12)
        self.operations = [self.move, self.move, self.compute, self.compute, self.lay_out]
        self.operations += [self.effect, self.reassemble, self.split_and_join, self.upload]
        if runs_python and self.devices[0].platform == "cpu":
            self.operations += [self.colocated, self.check_layout]

    def step(self):
        operation = self.random.choice(self.operations) if self.live else self.upload
        x, expected = (
            self.live.pop(self.random.randrange(len(self.live))) if self.live else [None] * 2
        )
        self.history.append(f"{operation.__name__} of {x is None or (x.dtype, x.shape, x.format)}")
        self.counts[operation.__name__] += 1
        result = operation(x, expected)
        if x is not None and x is not result[0] and not x.is_deleted():
            self.live.append((x, expected))
        self.live.append(result)
        if self.random.random() < 0.3:  # The rest are checked later, or through what they make.
            self.check(*result)
        while len(self.live) > LIVE_ARRAYS:
            self.check(*self.live.pop(0))

    def check(self, x, expected):
        np.testing.assert_array_equal(np.asarray(x), expected, "\n".join(self.history), strict=True)

    def check_everything(self):
        for pair in self.live:
            self.check(*pair)
        jax.effects_barrier()
        assert _effects == self.expected_effects

    def some_sharding(self):
        count = self.random.choice([n for n in (1, 2, 4) if n <= len(self.devices)])
        start = self.random.choice([0, len(self.devices) - count])
        devices = self.devices[start : start + count][:: self.random.choice([1, -1])]
        spec = self.random.choice([(), ("x",), ("x",), (None, "x")])
        kinds = ["device", *self.memory_kinds]
        mesh = jax.sharding.Mesh(devices, "x")
        return jax.NamedSharding(mesh, jax.P(*spec), memory_kind=self.random.choice(kinds))

    @functools.cached_property
    def memory_kinds(self):
        return [memory.kind for memory in self.devices[0].addressable_memories()]

    def some_format(self, x):
        orders = list(itertools.permutations(range(x.ndim)))
        return Format(Layout(self.random.choice(orders)), x.sharding)

    def in_device_memory(self, x):
        return jax.device_put(x, x.sharding.with_memory_kind("device"))

    def upload(self, x, expected):
        shape, dtype = self.random.choice(SHAPES), self.random.choice(DTYPES)
        values = np.reshape(self.random.choices(range(61), k=np.prod(shape)), shape).astype(dtype)
        return jax.device_put(values.copy(self.random.choice("CF")), self.some_sharding()), values

    def move(self, x, expected):
        sharding = self.some_sharding()
        if self.random.random() < 0.3:
            sharding = x.sharding.with_memory_kind(sharding.memory_kind)
        elif (sharding.mesh.size, sharding.spec) != (x.sharding.mesh.size, x.sharding.spec) or (
            sharding.device_set == x.sharding.device_set
        ):  # JAX cannot change the memory kind as it cuts or reorders shards.
            x, sharding = self.in_device_memory(x), sharding.with_memory_kind("device")
        return jax.device_put(x, sharding, may_alias=False), expected

    def lay_out(self, x, expected):
        x = self.in_device_memory(x)
        return jitted(jax.numpy.positive, self.some_format(x), False)(x), expected

    def compute(self, x, expected):
        x = self.in_device_memory(x)
        output = self.some_format(x) if self.random.random() < 0.5 else x.sharding
        # JAX refuses to donate to an output of another layout.
        if donates := self.random.random() < 0.4:
            x = jax.device_put(x, x.sharding, may_alias=False)
            output = x.format
        y = expected[::-1].copy()
        plain = jax.jit(arithmetic)(*jax.device_put((expected, y), self.oracle))
        return jitted(arithmetic, output, donates)(x, y), np.asarray(plain)

    def effect(self, x, expected):
        x = self.in_device_memory(x)
        self.expected_effects.append(
            (number := len(self.expected_effects), int(expected.ravel()[1]))
        )
        return jitted(with_effect, x.sharding, False)(x, number), expected

    def reassemble(self, x, expected):
        """With the last shard uploaded again, so that the shards' layouts may differ."""
        shards = x.addressable_shards
        parts = [shard.data for shard in shards]
        parts[-1] = jax.device_put(expected[shards[-1].index], parts[-1].sharding)
        return jax.make_array_from_single_device_arrays(x.shape, x.sharding, parts), expected

    def split_and_join(self, x, expected):
        mesh = x.sharding.mesh
        if mesh.size == 1 or x.sharding.spec[:1] != ("x",):
            return self.move(x, expected)
        parts = split_by_mesh_axis(x, "x", 2)
        for part, wanted in zip(parts, np.split(expected, 2), strict=True):
            self.check(self.in_device_memory(part) + 0, wanted)
        return concatenate_by_mesh_axis(parts, "x"), expected

    def colocated(self, x, expected):
        x = self.in_device_memory(x)
        result = returning.specialize(out_specs_fn=lambda spec: spec)(x)
        return jax.device_put(result, x.sharding, may_alias=False), expected

    def check_layout(self, x, expected):
        like = lambda spec: jax.ShapeDtypeStruct(spec.shape, np.int32, sharding=spec.sharding)  # noqa: E731
        found = np.asarray(asking_layout.specialize(out_specs_fn=like)(x)).ravel()[0]
        believed = int("".join(map(str, x.format.layout.major_to_minor)))
        assert found == believed, (found, believed, *self.history)
        return x, expected


def play(seed, operations, runs_python):
    """In the client. Each line of input is answered after that many more operations."""
    run = Run(seed, runs_python)
    for _ in sys.stdin:
        for _ in range(operations):
            run.step()
        jax.effects_barrier()  # Other work may still be under way, as the pause begins.
        print("done", flush=True)
    run.check_everything()
    print(dict(run.counts), flush=True)


def compare(launch, setting, seed, rounds, operations, platform="cpu", **variables):
    """Gives how often each operation ran. Between two rounds the device processes are replaced."""
    target, pause = None, lambda turn: None
    flags = "--platform", platform, "--cpu-devices"
    if setting == "giving way":
        server = launch.server(*flags, 4, "--idle-timeout", 1, **variables)
        target, variables = server.target, {}

        def pause(turn):
            launch.program("jax.devices()", target=target, PATHWAYS_DEVICES=1).succeeds()

    elif setting == "handing over":
        head = launch.head("--workers", 2, *flags, 2)
        workers, target = [launch.worker(head) for _ in range(3)], head.target

        def pause(turn):
            processes.wait_until(lambda: head.status()["spares"], 60)
            pid = head.status()["workers"][turn % 2]["pid"]
            os.kill(pid, signal.SIGTERM)
            workers.append(launch.worker(head))
            if turn % 2:  # Otherwise the next round overlaps the hand-over.
                next(worker for worker in workers if worker.pid == pid).fails()

    code = f"sys.path.append({str(pathlib.Path(__file__).parent)!r}); import differential; "
    code += f"differential.play({seed}, {operations}, {not target})"
    settings = {"JAX_PLATFORMS": "proxy,cpu", "JAX_NUM_CPU_DEVICES": 4, **variables}
    client = launch.program(code, target=target, **settings)
    for turn in range(rounds):
        if turn:
            pause(turn)
        client.resume()
        assert client.read_line() == "done"
    return client.succeeds().stdout.strip()


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("settings", nargs="*", metavar="SETTING", help=f"any of {SETTINGS}")
    parser.add_argument("--operations", type=int, default=5000, help="in each setting")
    parser.add_argument("--seed", type=int, default=0)
    arguments, each = parser.parse_args(), 500
    for setting in arguments.settings or SETTINGS:
        with tempfile.TemporaryDirectory() as folder:
            os.environ["XDG_STATE_HOME"] = f"{folder}/state"
            with contextlib.closing(processes.Launcher(pathlib.Path(folder))) as launch:
                rounds = -(-arguments.operations // each)
                counts = compare(launch, setting, arguments.seed, rounds, each)
        print(f"{setting}: {rounds * each} operations with no difference: {counts}", flush=True)


if __name__ == "__main__":
    main()
