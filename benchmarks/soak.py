"""Checks that neither the client's memory nor the server's grows over a long run.

    python benchmarks/soak.py [STEPS]

Each step uploads a batch and runs a donating program on two devices. Some also fetch, delete, call
back or fail, because each of those is answered in its own way.
"""

import contextlib
import sys

import jax
import numpy as np
import psutil

WARM_UP_SHARE = 0.2
# A leak of one traceback or handle a step is tens of megabytes over the default run.
ALLOWED_GROWTH_BYTES = 4 * 2**20


def main(steps):
    jax.config.update("jax_platforms", "proxy")
    jax.config.update("jax_num_cpu_devices", 2)
    rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "x"), jax.P("x"))
    client = psutil.Process()
    (server,) = client.children()
    step = jax.jit(lambda state, batch: (state + batch, batch * 2), donate_argnums=0)
    log = jax.jit(lambda x: jax.debug.callback(lambda _: None, x))
    too_large = jax.jit(lambda x: jax.numpy.full((2**23, 2**23), x))
    state, readings = jax.device_put(np.zeros(8, np.int32), rows), []
    for index in range(1, steps + 1):
        state, extra = step(state, jax.device_put(np.ones(8, np.int32), rows))
        if index % 10 == 0:
            extra.delete()
        if index % 100 == 0:
            assert state.tolist() == [index] * 8
            log(index)
        if index % 10_000 == 1:
            with contextlib.suppress(jax.errors.JaxRuntimeError):
                too_large(1.0).block_until_ready()
        if index % (steps // 10) == 0:
            readings.append([process.memory_info().rss for process in (client, server)])
            print(
                "step {:7}: client {:.1f} MiB, server {:.1f} MiB".format(
                    index, *np.divide(readings[-1], 2**20)
                )
            )
    growth = np.subtract(readings[-1], readings[round(10 * WARM_UP_SHARE) - 1])
    print("growth after warm-up: client {:.1f} MiB, server {:.1f} MiB".format(*growth / 2**20))
    sys.exit(int(growth.max() > ALLOWED_GROWTH_BYTES))


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 200_000)
