"""Everyday code, whose cost over a network is its round trips: `everyday.py CASE ...`.

For each case it prepares, and prints an empty line. Then it prints the seconds that the case took
and how many programs it compiled. It waits for a line after each print.
"""

import sys
import time

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np


def leaves():
    return jax.block_until_ready([jnp.full(4, i) for i in range(100)])


def device_get():
    tree = leaves()
    return lambda: np.testing.assert_equal(np.array(jax.device_get(tree))[:, 0], range(100))


def asarray():
    tree = leaves()
    return lambda: np.testing.assert_equal(
        np.array(jax.tree.map(np.asarray, tree))[:, 0], range(100)
    )


def metrics():
    step = jax.jit(lambda x: (x + 1, {"min": x.min(), "mean": x.mean(), "max": x.max()}))
    start, _ = jax.block_until_ready(step(jnp.arange(-1.0, 2)))

    def run(x=start):
        for i in range(20):
            x, figures = step(x)
            assert [float(figures[name]) for name in ("min", "mean", "max")] == [i, i + 1, i + 2]

    return run


class Model(nn.Module):
    @nn.compact
    def __call__(self, x):
        for features in (8, 16):
            x = nn.avg_pool(nn.relu(nn.Conv(features, (3, 3))(x)), (2, 2), (2, 2))
        x = nn.gelu(nn.LayerNorm()(nn.Dense(32)(x.reshape(len(x), -1))))
        return nn.log_softmax(nn.Dense(10)(x))


def flax():
    def run():
        x = jnp.ones((4, 16, 16, 1))
        weights = Model().init(jax.random.key(0), x)
        assert Model().apply(weights, x).block_until_ready().shape == (4, 10)

    return run


def callbacks():
    seen = []
    report = jax.jit(
        lambda xs: jax.lax.scan(lambda _, x: (jax.debug.callback(seen.append, x), x), None, xs)
    )
    xs = jnp.arange(100)
    report.lower(xs).compile()

    def run():
        report(xs)
        jax.effects_barrier()
        assert list(map(int, seen)) == list(range(100))

    return run


if __name__ == "__main__":
    compiled = []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, seconds, **_: "backend_compile" in event and compiled.append(event)
    )
    jax.devices()
    for case in sys.argv[1:]:
        work = globals()[case]()
        compiled.clear()
        print(flush=True)
        input()
        start = time.perf_counter()
        work()
        print(time.perf_counter() - start, len(compiled), flush=True)
        input()
