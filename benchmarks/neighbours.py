"""What one program costs its neighbours on a default server: `python benchmarks/neighbours.py`.

A program holds 1 GiB and runs small steps. Beside it, others start an endless loop and are killed.
"""

import statistics
import time

from cluster import free_address, head
from run import python

NEIGHBOUR = """
import sys, select, time, jax, jax.numpy as jnp
state, step = jnp.full(2**28, 7, "int32"), jax.jit(lambda x: (x + x.sum()) % 7)
x = step(jnp.arange(2**10)); jax.block_until_ready([x, state]); int(state[-1]); print()
for line in sys.stdin:
    longest, last = 0, time.perf_counter()
    while not select.select([sys.stdin], [], [], 0)[0]:
        x = step(x).block_until_ready()
        longest, last = max(longest, time.perf_counter() - last), time.perf_counter()
    sys.stdin.readline()
    assert int(state[-1]) == 7
    print(longest)
"""
LOOPER = """
import jax, jax.numpy as jnp
loop = jax.jit(lambda x: jax.lax.while_loop(lambda x: x.sum() > -1, jnp.abs, x))
loop = loop.lower(x := jnp.ones(4)).compile(); print(); input()
loop(x).block_until_ready()
"""


def say(process):
    print(file=process.stdin, flush=True)


def longest_pause(neighbour, event):
    say(neighbour)
    time.sleep(0.5)
    event()
    time.sleep(3)
    say(neighbour)
    return float(neighbour.stdout.readline())


def run(*flags):
    at, seconds = free_address(), {}
    with (
        head(at, "--platform", "cpu", *flags),
        python(NEIGHBOUR, "proxy", at) as neighbour,
    ):
        neighbour.stdout.readline()
        for _ in range(3):
            with python(LOOPER, "proxy", at) as looper:
                looper.stdout.readline()
                found = {"a loop's start": longest_pause(neighbour, lambda: say(looper))}
                found["its kill"] = longest_pause(neighbour, looper.kill)
            for name, value in found.items():
                seconds.setdefault(name, []).append(value)
    for name, values in seconds.items():
        print(f"  {name}: median {statistics.median(values):.2f}, at most {max(values):.2f}")


if __name__ == "__main__":
    print("The neighbour's longest pause in seconds, on one machine")
    run()
    print("On two local workers")
    run("--local-workers", 2)
