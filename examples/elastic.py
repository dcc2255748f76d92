"""Trains on whichever slices are up, from snapshots in the workers' host memory.

    pathways serve --local-workers 3 --slices 3
    JAX_PLATFORMS=proxy JAX_BACKEND_TARGET=localhost:29000 python examples/elastic.py

While it runs, kill a worker: `pathways status` gives their process ids.
"""

import argparse
import time

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from pathwaysutils.elastic import manager as elastic

BATCH_SIZE, FEATURES = 240, 16  # The batch divides among any number of up to six devices.
SNAPSHOT_EVERY = 5


def batch(step):
    inputs = np.random.default_rng(step).standard_normal((BATCH_SIZE, FEATURES), np.float32)
    return inputs, np.sin(inputs[:, 0]) + inputs[:, 1] * inputs[:, 2]


@jax.jit(donate_argnums=0)
def train_step(params, inputs, targets):
    def loss_of(params):
        return jnp.mean((jnp.tanh(inputs @ params["hidden"]) @ params["out"] - targets) ** 2)

    loss, gradients = jax.value_and_grad(loss_of)(params)
    return jax.tree.map(lambda p, g: p - 0.1 * g, params, gradients), loss


class Snapshots:
    """A copy on each slice, so that any one is enough."""

    def __init__(self, manager):
        self._manager, self._step, self._copies = manager, 0, None

    def take(self, step, params):
        copies = []
        for index in self._manager.active_slice_indices:
            home = NamedSharding(Mesh(self._manager.slice_to_devices[index], "data"), P())
            copy = jax.device_put(params, home)
            copies.append(jax.device_put(copy, home.with_memory_kind("pinned_host")))
        jax.block_until_ready(copies)  # Only a whole snapshot replaces the last.
        self._step, self._copies = step, copies

    def restore(self, sharding):
        if self._copies is None:
            random = np.random.default_rng(0)
            params = {"hidden": random.normal(0, 0.3, (FEATURES, 64)), "out": np.zeros(64)}
            return 0, jax.device_put(params, sharding)
        for copy in self._copies:
            try:
                jax.block_until_ready(copy)
            except jax.errors.JaxRuntimeError:
                continue
            copy = jax.tree.map(
                lambda x: jax.device_put(x, x.sharding.with_memory_kind("device")), copy
            )
            return self._step, jax.device_put(copy, sharding)
        raise SystemExit("Every slice was lost at once. Only a checkpoint survives that.")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--pause", type=float, default=0.1, help="seconds between steps")
    flags = parser.parse_args()
    manager = elastic.Manager()
    snapshots = Snapshots(manager)

    @manager.elastic_retry(minimum_slice_count=1, poll_interval=1)
    def train():
        mesh = Mesh(manager.active_devices, "data")
        start, params = snapshots.restore(NamedSharding(mesh, P()))
        print(f"from step {start} on slices {sorted(manager.active_slice_indices)}", flush=True)
        for step in range(start, flags.steps):
            if step == start or step % SNAPSHOT_EVERY == 0:
                snapshots.take(step, params)
                if manager.available_inactive_slices:
                    raise elastic.ScaleUpSignalError
            params, loss = train_step(
                params, *jax.device_put(batch(step), NamedSharding(mesh, P("data")))
            )
            print(f"step {step} loss {float(loss):.6f}", flush=True)
            time.sleep(flags.pause)

    train()


if __name__ == "__main__":
    main()
