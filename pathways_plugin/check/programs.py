"""The JAX programs that the checks run, each as a process: its arguments name a function here.

A program fails by raising. It tells the check how far it is with `say`, and waits in `input`.
"""

import json
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pathways_plugin.check.processes import MARK
from pathways_plugin.common import parent_watch

_STEPS, _WIDTH = 8, 64
_TRANSFER_BYTES = 2**26  # Enough to take the paths for large arrays.


def say(what: str, text: object = "") -> None:
    print(f"\n{MARK}{what} {text}", flush=True)


def _same(array: Any, expected: Any, what: str = "") -> None:
    # numpy's own conversion would turn a failed read into a mismatch.
    np.testing.assert_array_equal(jax.device_get(array), expected, what)


def _sharding(*axes: str | None, devices: Sequence[Any] | None = None) -> Any:
    return jax.NamedSharding(jax.sharding.Mesh(devices or jax.devices(), "x"), jax.P(*axes))


def _train(devices: Sequence[Any]) -> list[float]:
    """The losses of a small model whose batch and weights are both divided among the devices."""
    random, copies = np.random.default_rng(0), len(devices)
    inputs = np.tile(random.standard_normal((32, _WIDTH), np.float32), (copies, 1))
    first = random.standard_normal((_WIDTH, _WIDTH), np.float32) / 8
    rows = _sharding("x", devices=devices)
    place = rows if _WIDTH % copies == 0 else _sharding(devices=devices)

    @jax.jit(donate_argnums=0, out_shardings=(place, None))
    def step(weights: Any, x: Any) -> tuple[Any, Any]:
        def loss_of(weights: Any) -> Any:
            # A GPU's default precision would hide small errors behind its own.
            hidden = jnp.tanh(jnp.matmul(x, weights, precision="highest"))
            return jnp.mean((hidden - jnp.sin(x)) ** 2)

        loss, gradient = jax.value_and_grad(loss_of)(weights)
        return weights - 4 * gradient, loss

    weights, x, losses = jax.device_put(first, place), jax.device_put(inputs, rows), []
    for _ in range(_STEPS):
        weights, loss = step(weights, x)
        losses.append(loss)
    return [float(loss) for loss in losses]


def plain() -> None:
    first = jax.devices()[0]
    facts = {"platform": first.platform, "count": jax.device_count(), "losses": _train([first])}
    say("facts", json.dumps(facts))
    say("done", f"jax {jax.__version__}, {jax.device_count()} x {first.device_kind}")


def results(expected: str) -> None:
    np.testing.assert_allclose(_train(jax.devices()), json.loads(expected), rtol=1e-4)
    x = np.arange(4, dtype=np.float32)
    with_callback = jax.jit(lambda x: jax.pure_callback(np.square, jax.typeof(x), x) + 1)
    _same(with_callback(x), x * x + 1)
    say("done", f"{_STEPS} training steps and a callback, on {jax.device_count()} of its devices")


def collectives() -> None:
    if (n := jax.device_count()) == 1:
        return say("skipped", "it has one device")
    lax, ring = jax.lax, [(i, (i + 1) % n) for i in range(n)]
    x = np.arange(n * n * 256, dtype=np.int32).reshape(n, n, 256)  # Device i has x[i].
    cases: dict[str, tuple[Callable[[Any], Any], Any]] = {
        "all-reduce": (lambda a: lax.psum(a, "x"), np.stack([x.sum(0)] * n)),
        "all-gather": (lambda a: lax.all_gather(a[0], "x"), np.stack([x[:, 0]] * n)),
        "reduce-scatter": (lambda a: lax.psum_scatter(a, "x"), x.sum(0)),
        "all-to-all": (lambda a: lax.all_to_all(a, "x", 0, 0), x.swapaxes(0, 1)),
        "permute": (lambda a: lax.ppermute(a, "x", ring), np.roll(x, 1, 0)),
    }
    rows = _sharding("x")

    def program(body: Callable[[Any], Any]) -> Any:
        specs = {"in_specs": rows.spec, "out_specs": rows.spec, "check_vma": False}
        return jax.jit(jax.shard_map(lambda a: body(a[0])[None], mesh=rows.mesh, **specs))

    programs = {name: program(body) for name, (body, _) in cases.items()}
    placed = jax.device_put(x, rows)
    # All are started before any is read, so that a wrong order would deadlock.
    for name, result in [(name, run(placed)) for _ in range(3) for name, run in programs.items()]:
        _same(result, cases[name][1], name)
    return say("done", f"{', '.join(cases)} on {n} devices")


def transfers() -> None:
    devices = jax.devices()
    n, rows = len(devices), _sharding("x")
    x = np.arange(n * n * max(_TRANSFER_BYTES // (4 * n * n), 1), dtype=np.int32).reshape(n, -1)
    start = time.monotonic()
    placed = jax.device_put(x, rows).block_until_ready()
    up = time.monotonic() - start
    changed = (placed + 1).block_until_ready()
    start = time.monotonic()
    back = np.asarray(changed)
    down = time.monotonic() - start
    _same(back, x + 1)
    moves = {
        "to the devices in reverse": _sharding("x", devices=devices[::-1]),
        "from rows to columns": _sharding(None, "x"),
        "to the last device": devices[-1],
        "to host memory": rows.with_memory_kind("pinned_host"),
    }
    for name, place in moves.items():
        _same(jax.device_put(placed, place), x, name)
    on_first = jax.device_put(x[0], devices[0])
    _same(jax.device_put(on_first, devices[-1]), x[0], "from first to last")
    speeds = f"up at {x.nbytes / up / 1e9:.2f} GB/s, down at {x.nbytes / down / 1e9:.2f} GB/s"
    say("done", f"{speeds}, and {len(moves) + 1} moves")


def checkpoints(folder: str) -> None:
    import orbax.checkpoint as ocp

    n = jax.device_count()
    x = np.arange(n * n * 1024, dtype=np.float32).reshape(n, -1)
    state = {"x": jax.device_put(x, _sharding("x"))}
    like = {"x": jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=_sharding(None, "x"))}
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(f"{folder}/saved", state)
        jax.jit(jnp.negative, donate_argnums=0)(state["x"])
        checkpointer.wait_until_finished()
        _same(checkpointer.restore(f"{folder}/saved", like)["x"], x)
    say("done", "saved by rows, restored by columns")


def _counter(devices: Sequence[Any] | None = None) -> Callable[[], None]:
    """Gives a function that steps an array with a collective, and checks all its steps so far."""
    expected: np.ndarray = np.arange(4 * len(devices or jax.devices()), dtype=np.int32)
    x = jax.device_put(expected, _sharding("x", devices=devices))
    program = jax.jit(lambda x: x + x.sum() % 7 + 1, donate_argnums=0)

    def step() -> None:
        nonlocal x, expected
        x, expected = program(x), expected + expected.sum() % 7 + 1
        _same(x, expected)

    step()
    return step


def hold() -> None:
    step = _counter()
    say("holding", [device.id for device in jax.devices()])
    input()
    step()
    say("done")


def loop() -> None:
    forever = jax.jit(lambda x: jax.lax.while_loop(lambda x: x.sum() > -1, jnp.abs, x))
    x = jax.device_put(np.ones(jax.device_count(), np.float32), _sharding("x"))
    compiled = forever.lower(x.block_until_ready()).compile()
    say("compiled")
    input()
    try:
        compiled(x).block_until_ready()
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        say("ended", " ".join(str(error).split()))


def outlive_worker(when: str) -> None:
    """The check kills worker 0 once this is ready: "between" its steps, or "during" them."""
    survivors = [device for device in jax.devices() if device.slice_index]
    on_survivors, on_all = _counter(survivors), _counter()
    say("ready")
    if when == "between":
        input()
    while not _is_lost(on_all):
        pass
    lost = time.monotonic()
    on_survivors()
    went_on = time.monotonic() - lost
    while _is_lost(_counter):
        time.sleep(0.2)
    on_survivors()
    say(
        "done", f"the rest went on after {went_on:.1f} s, all after {time.monotonic() - lost:.1f} s"
    )


def _is_lost(work: Callable[[], object]) -> bool:
    try:
        work()
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if "DATA_LOSS" not in str(error):
            raise
        return True
    return False


if __name__ == "__main__":
    parent_watch.end_with_parent()
    globals()[sys.argv[1]](*sys.argv[2:])
