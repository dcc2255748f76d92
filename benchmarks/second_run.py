"""Edits and reruns a fine-tune through a real sshd, over a home link between network namespaces.

    sudo python benchmarks/second_run.py [--part fine-tune|large|batches]

The laptop and the box have separate caches, and the box reads none of the laptop's files.
"""

import contextlib
import json
import os
import pathlib
import statistics
import sys
import time

sys.path.append(str(pathlib.Path(__file__).parent.parent / "tests"))

import numpy as np
import sshd
from gpt2 import weights_file
from network import BOX, Network
from parts import run_parts
from processes import Launcher, wait_until

from pathways_plugin.transfers import blocks

ROUND_TRIP_SECONDS, UP_RATE, ROUNDS = 0.040, 5e6, 5
SCRIPT = pathlib.Path(__file__).with_name("fine_tune.py").read_text()

LARGE = """
    weights = [np.random.default_rng(n).integers(2**63, size=2**23).view("i") for n in range(64)]
    jax.devices(); start = time.perf_counter()
    jax.block_until_ready(jax.device_put(weights)); print(time.perf_counter() - start); input()
"""
BATCHES = """
    step, batch = jax.jit(lambda total, x: total + x.sum()), np.ones({size} // 4, "f")
    total = step(np.float32(0), batch).block_until_ready(); start = time.perf_counter()
    for n in range({count}):
        batch[:: 2**16] = np.random.rand(len(batch[:: 2**16]))  # No two blocks are alike.
        total = step(total, batch)
    total.block_until_ready(); print((time.perf_counter() - start) / {count})
"""


def first_step(launch, script, **settings):
    """The seconds from starting the program until it has printed its first loss, and its losses."""
    script.write_text("# An edit.\n" + script.read_text())
    weights = weights_file()
    # A virtual machine gives free memory back to its host, and then takes seconds to get it again.
    np.ones(5 * 2**30, np.uint8)
    start = time.perf_counter()
    program = launch.script(script, weights, **settings)
    losses, seconds = [program.read_line()], time.perf_counter() - start
    return seconds, losses + program.succeeds().stdout.split()


def fine_tune(launch, folder):
    (script := folder / "train.py").write_text(SCRIPT)
    network = Network(launch, ROUND_TRIP_SECONDS, UP_RATE)
    box = sshd.start(launch, folder, BOX, network.box, PATHWAYS_SSH_IDLE_SECS=600)
    laptop = sshd.without_a_command(box) | {"under": network.laptop}
    plain = {"JAX_PLATFORMS": "cpu", "JAX_COMPILATION_CACHE_DIR": folder / "jax"}
    plain["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = 0
    expected = first_step(launch, script, **plain)[1]

    def compiled():
        if not sshd.own_servers(box):
            return 0
        return status(launch, box, network.laptop)["compilations"]["misses"]

    def run(is_up=True):
        if not is_up:
            sshd.stop_servers(box)
        before, sent = compiled(), network.bytes_sent()
        seconds, losses = first_step(launch, script, **laptop)
        assert losses == expected, (losses, expected)
        return seconds, (network.bytes_sent() - sent) / 1e6, compiled() - before

    def show(name, runs):
        times, sent, programs = zip(*runs, strict=True)
        spread = f"{statistics.median(times):.2f} s ({min(times):.2f} to {max(times):.2f})"
        print(f"{name}: {spread}, {max(sent):.2f} MB sent, {max(programs)} compiled", flush=True)

    show("The first run", [run()])
    rounds = [
        [(first_step(launch, script, **plain)[0], 0, 0), run(), run(is_up=False)]
        for _ in range(ROUNDS)
    ]
    names = "Plain JAX with a warm cache", "A later run", "After the server has exited"
    for name, runs in zip(names, zip(*rounds, strict=True), strict=True):
        show(name, runs)
    with open(folder / "config", "a") as config:
        print(f"ControlPath {folder}/master", file=config)
    launch.command(*network.laptop, "ssh", "-MN", "GpuBox", PATH=laptop["PATH"])
    wait_until((folder / "master").exists)
    show("A later run, through an open ControlMaster", [run() for _ in range(ROUNDS)])


def status(launch, box, under=()):
    settings = sshd.without_a_command(box)
    command = [*under, sys.executable, "-m", "pathways_plugin", "status", "--json", "ssh://GpuBox"]
    return json.loads(launch.command(*command, PATH=settings["PATH"]).succeeds().stdout)


def large(launch, folder):
    """On loopback, as the first upload would take a quarter of an hour over the home link."""
    block, start = os.urandom(blocks.MAX_BYTES), time.perf_counter()
    for _ in range(4096):
        blocks.digest(block)
    seconds = time.perf_counter() - start
    print(f"Hashing: {4 / seconds:.1f} GiB/s on one core, {seconds:.2f} s for 4 GiB")
    box = sshd.start(launch, folder, PATHWAYS_SSH_IDLE_SECS=600)
    for name in ("first", "second", "third"):
        program = launch.program(LARGE, **box.client)
        print(f"device_put of 4 GiB, the {name} time: {float(program.read_line()):.1f} s")
        wait_until(lambda: status(launch, box)["upload_cache"]["bytes"] >= 2**32)
        program.resume()
        program.succeeds()


def batches(launch, folder):
    for name, rate, total in (("5 MB/s", UP_RATE, 2**24), ("no limit", float("inf"), 2**27)):
        network = Network(launch, ROUND_TRIP_SECONDS, rate)
        (place := folder / str(total)).mkdir()
        with contextlib.closing(Launcher(place)) as own:
            client = sshd.start(own, place, BOX, network.box).client | {"under": network.laptop}
            for size in (2**13, 2**16, 2**22):
                code = BATCHES.format(size=size, count=min(total // size, 500))
                times = [float(own.program(code, **client).read_line()) for _ in range(3)]
                print(
                    f"{name}, {size // 1024} KiB a batch: {statistics.median(times) * 1e3:.2f} ms"
                )


if __name__ == "__main__":
    run_parts({"fine-tune": fine_tune, "large": large, "batches": batches}, __doc__)
