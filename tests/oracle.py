"""Comparing with plain JAX."""

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec


def split(devices, *spec, shape=None, memory_kind=None):
    """A sharding over axis "x", or over "x" and "y" if the mesh has a shape."""
    mesh = Mesh(np.reshape(devices, shape), ("x", "y")) if shape else Mesh(devices, "x")
    return NamedSharding(mesh, PartitionSpec(*spec), memory_kind=memory_kind)


def describe(value):
    """Everything about a result that a program can observe, bit for bit."""
    if not isinstance(value, jax.Array):
        return value.tolist() if isinstance(value, np.ndarray) else value
    shards = [
        (shard.device.id, shard.index, shard.data.shape, np.asarray(shard.data).tobytes())
        for shard in value.addressable_shards
    ]
    whole = np.asarray(value).tobytes()
    return value.dtype, value.shape, value.sharding.memory_kind, whole, shards


def assert_same(program, remote, local):
    """`program` takes a list of devices."""
    results = []
    for devices in (local, remote):
        with jax.default_device(devices[0]):
            leaves = jax.tree.leaves(program(devices))
        arrays = [leaf for leaf in leaves if isinstance(leaf, jax.Array)]
        assert leaves
        assert all(array.devices() <= set(devices) for array in arrays)
        results.append([describe(leaf) for leaf in leaves])
    assert results[0] == results[1], f"plain: {results[0]}\nproxy: {results[1]}"[:4000]
