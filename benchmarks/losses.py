"""What a loss and a return cost the survivors: `python benchmarks/losses.py [GIB]`.

Three slices have a CPU device each. Two hold the state, and step on it. The third is killed, either
while it is idle or in the middle of steps on all three, and then comes back.
"""

import contextlib
import sys
import time

import psutil
from cluster import free_address, head, running
from run import python, verdict, watching_memory

PROGRAM = """
import sys, select, time, jax, jax.numpy as jnp, numpy as np
def rows(devices): return jax.NamedSharding(jax.sharding.Mesh(devices, "x"), jax.P("x"))
left, step = rows(jax.devices()[1:]), jax.jit(lambda x: (x + x.sum()) % 7)
state = [jax.jit(lambda: jnp.full(2**28, i, "int32"), out_shardings=left)() for i in range({gib})]
x = step(jax.device_put(np.arange(2**16), left)); jax.block_until_ready([x, state]); print()
for line in sys.stdin:
    y = step(jax.device_put(np.arange(3 * 2**16), rows(jax.devices()))) if "all" in line else None
    longest, last = 0, time.perf_counter()
    while not select.select([sys.stdin], [], [], 0)[0]:
        try:
            if y is not None: y = step(y).block_until_ready()
        except jax.errors.JaxRuntimeError: y = None
        if y is None: x = step(x).block_until_ready()
        longest, last = max(longest, time.perf_counter() - last), time.perf_counter()
    assert [int(s.addressable_shards[1].data[-1]) for s in state] == list(range({gib}))
    sys.stdin.readline(); print(longest)
"""


def main(gib=2):
    at = free_address()
    with (
        head(at, "--workers", 3, "--slices", 3, "--cpu-devices", 1),
        contextlib.ExitStack() as stack,
    ):

        def start(rank):
            return stack.enter_context(
                running("-m", "pathways_plugin", "worker", "--head", at, "--rank", rank)
            )

        victim, *survivors = map(start, range(3))
        client = stack.enter_context(python(PROGRAM.format(gib=gib), "proxy", at))
        client.stdout.readline()

        def longest_pause(steps_on, event, seconds):
            print(steps_on, file=client.stdin, flush=True)
            time.sleep(2)
            result = event()
            time.sleep(seconds)
            print(file=client.stdin, flush=True)
            return float(client.stdout.readline()), result

        for steps_on in ("the survivors", "all") * 2:
            pause, _ = longest_pause(steps_on, psutil.Process(victim.pid).kill, 3)
            verdict(f"a loss during steps on {steps_on}: seconds of pause", [pause], at_most=1)
            with watching_memory(*(s.pid for s in survivors)) as peak:
                pause, victim = longest_pause("the survivors", lambda: start(0), 15)
            print(f"  the return: {pause:.1f} s of pause")
            verdict("times the state in memory", [1 + peak[0] / (gib * 2**30)], at_most=1.2)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
