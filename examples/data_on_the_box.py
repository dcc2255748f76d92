"""Reads .npy files that are on the server's disk, from a program or a notebook on a laptop.

    python data_on_the_box.py '~/data'

`load` runs beside the devices, so only the printed numbers cross the link.
"""

import sys

import jax
import shards
from jax.experimental import colocated_python

folder = sys.argv[1]
device = jax.devices()[0]
(cpu,) = colocated_python.colocated_cpu_devices([device])


@colocated_python.colocated_python
def load(number):
    return jax.device_put(shards.read(folder, int(number)), number.sharding)


for number in range(3):
    batch = jax.device_put(load(jax.device_put(number, cpu)), device)
    print(f"batch {number}: shape {batch.shape}, mean {batch.mean():.3f}")
