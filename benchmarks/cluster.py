"""A cluster against multi-controller JAX, and the head's own cost with simulated workers.

python benchmarks/cluster.py [step] [head]
"""

import contextlib
import socket
import statistics
import subprocess
import sys

import psutil
from contenders import HERE, Driver, environment
from run import take_turns, verdict

from pathways_plugin.compat import distributed

STEP_SECONDS = 0.020
WORKER_COUNTS = (2, 16, 64, 256, 1024)


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as sock:
        return f"127.0.0.1:{sock.getsockname()[1]}"


@contextlib.contextmanager
def running(*command):
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(
        [sys.executable, *map(str, command)], env=environment(""), **quiet
    ) as process:
        try:
            yield process
        finally:
            process.terminate()


def head(at, *flags):
    return running("-m", "pathways_plugin", "serve", "--listen", at, "--drain-seconds", 0, *flags)


def step():
    print("A 20 ms data-parallel step on 2 processes with one device each")
    at, coordinator = free_address(), free_address()
    service = distributed.start_coordinator(coordinator, 2)
    with (
        head(at, "--local-workers", 2, "--platform", "cpu", "--cpu-devices", 1),
        contextlib.ExitStack() as stack,
    ):
        drivers = {
            "cluster": [Driver("cluster", "proxy", at)],
            "multi": [Driver(f"multi {coordinator} {index}", "cpu") for index in range(2)],
        }
        for driver in (*drivers["cluster"], *drivers["multi"]):
            stack.callback(driver.close)

        def measure(name, count=25):
            for driver in drivers[name]:
                driver.begin("DataParallel", [rows], count)
            return max([driver.result() for driver in drivers[name]])

        rows = 1024
        for _ in range(4):
            rows = 2 * round(
                rows / 2 * STEP_SECONDS / statistics.median(measure("multi") for _ in range(5))
            )
        seconds = take_turns(list(drivers), measure, 41)
    service.shutdown()
    verdict(
        "times multi-controller JAX's time", [seconds["cluster"] / seconds["multi"]], at_most=1.1
    )


def head_cost():
    print("Chained steps on every device of simulated workers: the head's CPU time, and the wall's")
    for count in WORKER_COUNTS:
        at = free_address()
        with (
            head(at, "--workers", count, "--worker-timeout", 3600) as process,
            running(HERE / "simulated_workers.py", at, count),
            contextlib.closing(Driver("head", "proxy", at)) as driver,
        ):
            for name, workload, steps in (
                ("queued", "Leaves", 2000),
                ("awaited", "AwaitedLeaves", 100),
            ):
                driver.measure(workload, [1], steps)
                before = sum(psutil.Process(process.pid).cpu_times()[:2])
                wall = statistics.median(driver.measure(workload, [1], steps) for _ in range(5))
                cpu = (sum(psutil.Process(process.pid).cpu_times()[:2]) - before) / (5 * steps)
                print(f"  {count:3} workers, {name:8}{cpu * 1e6:8,.0f} us{wall * 1e6:9,.0f} us")


if __name__ == "__main__":
    for row in sys.argv[1:] or ["step", "head"]:
        {"step": step, "head": head_cost}[row]()
