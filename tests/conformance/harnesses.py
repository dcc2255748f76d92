"""Runs the jax wheel's primitive harnesses on whatever platform is selected. See run.py."""

import collections
import faulthandler
import hashlib
import json
import os
import random
import re
import sys
import warnings

import jax
import numpy as np

WIDE_TYPES = "float64|int64|complex128"
SECONDS_PER_HARNESS = 300
HARNESSES_BETWEEN_CLEARS = 200  # Thousands of executables exhaust the process's memory mappings.


def digest(results):
    """Of every bit: both sides use the same compiler, so nothing less than equal will do."""
    hashed = hashlib.sha256()
    for leaf in jax.tree.leaves(results):
        if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            leaf = jax.random.key_data(leaf)
        hashed.update(f"{leaf.dtype}{leaf.shape}".encode() + np.asarray(leaf).tobytes())
    return hashed.hexdigest()


def named_harnesses():
    from jax._src.internal_test_util import test_harnesses

    seen = collections.Counter()
    for harness in test_harnesses.all_harnesses:
        seen[harness.fullname] += 1
        yield f"{harness.fullname}#{seen[harness.fullname]}", harness


def main(path, sample, seed):
    warnings.simplefilter("ignore")
    on_proxy = jax.devices()[0].client.runtime_type.startswith("proxy/")
    assert on_proxy == (os.environ["JAX_PLATFORMS"] == "proxy")
    np.random.seed(seed)  # Some harnesses draw their inputs as they are defined.
    harnesses = sorted(named_harnesses())
    if jax.config.jax_enable_x64:
        harnesses = [(f"x64 {name}", h) for name, h in harnesses if re.search(WIDE_TYPES, name)]
    if sample:
        harnesses = random.Random(seed).sample(harnesses, sample)
    with open(path, "r+", buffering=1) as log:
        begun = {json.loads(line)[0] for line in log}
        for index, (name, harness) in enumerate(harnesses):
            if name in begun:
                continue
            print(json.dumps([name, "crashed or hung"]), file=log)
            faulthandler.dump_traceback_later(SECONDS_PER_HARNESS, exit=True)
            try:
                arguments = harness.dyn_args_maker(np.random.RandomState(seed))
                outcome = f"passed {digest(jax.jit(harness.dyn_fun)(*arguments))}"
            except Exception as error:
                outcome = f"failed: {error!r}"
            print(json.dumps([name, outcome]), file=log)
            if index % HARNESSES_BETWEEN_CLEARS == 0:
                jax.clear_caches()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
