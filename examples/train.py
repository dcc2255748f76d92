"""Trains a small network to read handwritten digits, with the batch split over all devices."""

import argparse
import contextlib
import os

import flax.linen as nn
import jax
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

BATCH_SIZE = 64


class Classifier(nn.Module):
    @nn.compact
    def __call__(self, images):
        hidden = nn.relu(nn.Dense(128)(images))
        hidden = nn.relu(nn.Dense(64)(hidden))
        return nn.Dense(10)(hidden)


def checkpoint_manager(folder):
    import orbax.checkpoint as ocp  # Slow to import.

    folder = folder if "://" in folder else os.path.abspath(folder)
    options = ocp.CheckpointManagerOptions(max_to_keep=2)
    return ocp.CheckpointManager(folder, options=options), ocp.args


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--checkpoints", metavar="DIR", help="save each epoch there, and resume")
    parser.add_argument("--profile", metavar="DIR", help="trace the last epoch")
    flags = parser.parse_args()

    images, labels = load_digits(return_X_y=True)
    images, labels = (images / 16).astype(np.float32), labels.astype(np.int32)
    train_images, test_images, train_labels, test_labels = train_test_split(
        images, labels, test_size=320, random_state=0
    )

    mesh = Mesh(jax.devices(), "data")
    replicated, by_example = NamedSharding(mesh, P()), NamedSharding(mesh, P("data"))
    print(f"training on {mesh.size} x {jax.devices()[0].device_kind}")

    model, optimizer = Classifier(), optax.adam(3e-3)
    params = jax.jit(model.init, out_shardings=replicated)(jax.random.key(0), images[:1])
    state = jax.jit(optimizer.init, out_shardings=replicated)(params)

    def loss_of(params, images, labels):
        logits = model.apply(params, images)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    @jax.jit(donate_argnums=(0, 1))
    def step(params, state, images, labels):
        loss, gradients = jax.value_and_grad(loss_of)(params, images, labels)
        updates, state = optimizer.update(gradients, state)
        return optax.apply_updates(params, updates), state, loss

    done, manager = 0, None
    if flags.checkpoints:
        manager, args = checkpoint_manager(flags.checkpoints)
        if done := manager.latest_step() or 0:
            params, state = manager.restore(done, args=args.StandardRestore((params, state)))

    batches = len(train_labels) // BATCH_SIZE
    for epoch in range(done + 1, flags.epochs + 1):
        order = np.random.default_rng(epoch).permutation(len(train_labels))[: batches * BATCH_SIZE]
        losses = []
        traced = flags.profile and epoch == flags.epochs
        with jax.profiler.trace(flags.profile) if traced else contextlib.nullcontext():
            for rows in order.reshape(batches, BATCH_SIZE):
                batch = jax.device_put((train_images[rows], train_labels[rows]), by_example)
                params, state, loss = step(params, state, *batch)
                losses.append(loss)
            print(f"epoch {epoch:2}  loss {np.mean(jax.device_get(losses)):.6f}")
        if manager:
            manager.save(epoch, args=args.StandardSave((params, state)))
    if manager:
        manager.close()

    logits = jax.jit(model.apply)(params, jax.device_put(test_images, by_example))
    print(f"accuracy {(logits.argmax(axis=1) == test_labels).mean():.1%}")


if __name__ == "__main__":
    main()
