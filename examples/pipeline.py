"""A pipeline of two stages on two devices, as plain jits and device_puts.

Nothing here waits, so while the second stage works on one batch, the first works on the next.
"""

import argparse
import contextlib
import time

import jax
import jax.numpy as jnp

WIDTH, LAYERS, BATCHES = 96, 800, 8


@jax.jit
def stage(weights, x):
    return jax.lax.fori_loop(0, LAYERS, lambda _, x: jnp.tanh(x @ weights), x)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--profile", metavar="DIR", help="trace the pipelined run")
    flags = parser.parse_args()

    devices = jax.devices()[0], jax.devices()[-1]
    matrix = jax.random.orthogonal(jax.random.key(0), WIDTH) * 1.1
    weights = [jax.device_put(matrix, device) for device in devices]
    batches = [jax.random.normal(jax.random.key(i), (16, WIDTH)) for i in range(BATCHES)]

    def forward(x):
        for device, layer in zip(devices, weights, strict=True):
            x = stage(layer, jax.device_put(x, device))
        return x

    forward(batches[0]).block_until_ready()  # Compiles.
    start = time.perf_counter()
    expected = [forward(batch).block_until_ready() for batch in batches]
    print(f"one batch at a time: {time.perf_counter() - start:.3f} s")

    with jax.profiler.trace(flags.profile) if flags.profile else contextlib.nullcontext():
        start = time.perf_counter()
        outputs = jax.block_until_ready([forward(batch) for batch in batches])
        print(f"pipelined: {time.perf_counter() - start:.3f} s")
    print("same results:", all((a == b).all() for a, b in zip(outputs, expected, strict=True)))


if __name__ == "__main__":
    main()
