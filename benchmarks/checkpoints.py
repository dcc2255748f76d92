"""python benchmarks/checkpoints.py BYTES SAVES

For one save, prints the seconds to save and restore, and the MiB by which this process's peak grew.
For more, prints the seconds, and how much this process and its server grew after the first fifth.
"""

import resource
import sys
import tempfile
import time

import jax
import orbax.checkpoint as ocp
import psutil

LEAVES = 16


def mebibytes():
    time.sleep(1)  # The last save's memory is let go of in the background.
    processes = [psutil.Process(), *psutil.Process().children()]
    return [process.memory_info().rss / 2**20 for process in processes]


def main(size, saves):
    rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "x"), jax.P("x"))
    make = jax.jit(lambda key: jax.random.uniform(key, [size // 4 // LEAVES]), out_shardings=rows)
    state = [make(jax.random.key(leaf)).block_until_ready() for leaf in range(LEAVES)]
    options = ocp.CheckpointManagerOptions(max_to_keep=2)
    with (
        tempfile.TemporaryDirectory() as folder,
        ocp.CheckpointManager(folder, options=options) as manager,
    ):
        (before, *_), start = mebibytes(), time.perf_counter()
        for step in range(saves):
            manager.save(step, args=ocp.args.StandardSave(state))
            manager.wait_until_finished()
            if saves > 1 and step == saves // 5:
                warm = mebibytes()
        if saves > 1:
            grown = [now - then for now, then in zip(mebibytes(), warm, strict=True)]
        restored = jax.block_until_ready(
            manager.restore(step, args=ocp.args.StandardRestore(state))
        )
        seconds = time.perf_counter() - start
        if saves == 1:
            grown = [resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10 - before]
    assert all((a == b).all() for a, b in zip(restored, state, strict=True))
    print(seconds, *grown)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
