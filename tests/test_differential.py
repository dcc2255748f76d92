"""Short runs of differential.py."""

import pathlib

import differential
import pytest


@pytest.mark.parametrize(
    "setting",
    ["embedded", *(pytest.param(s, marks=pytest.mark.slow) for s in differential.SETTINGS[1:])],
)
def test_random_operations_give_plain_jaxs_results(launch, setting):
    counts = differential.compare(launch, setting, seed=1, rounds=3, operations=40)
    assert all(name in counts for name in ("move", "compute", "effect", "split_and_join"))


def test_the_client_knows_the_layout_of_every_operations_result(launch):
    code = f"""
        sys.path.append({str(pathlib.Path(__file__).parent)!r}); import differential
        from jax.experimental.layout import Format, Layout
        run, values = differential.Run(0, True), np.arange(48, dtype=np.int32).reshape(4, 12)
        rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:2], "x"), jax.P("x"))
        x = jax.device_put(jax.device_put(values, rows), Format(Layout((1, 0)), rows))
        for operation in run.operations:
            run.check(*run.check_layout(*operation(x, values)))
        others = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[2:], "x"), jax.P("x"))
        for place in (others, *map(rows.with_memory_kind, run.memory_kinds)):
            y = jax.device_put(x, place, may_alias=False)
            run.check(y, values)
            run.check(*run.check_layout(y, values))
            run.check(run.in_device_memory(y) + 0, values)
    """
    launch.program(code, JAX_PLATFORMS="proxy,cpu", JAX_NUM_CPU_DEVICES=4).succeeds()
