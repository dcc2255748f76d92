"""Gloo gives up on connecting after 30 s, and no setting changes that."""

import pytest

pytestmark = pytest.mark.slow


def test_a_shard_may_be_very_late_to_the_first_collectives(launch):
    server = launch.server("--local-workers", 2, "--cpu-devices", 2)
    program = launch.program(
        """
        mesh = jax.sharding.Mesh(np.array(jax.devices()).reshape(2, 2), ("worker", "local"))
        both, lax = jax.P(("worker", "local")), jax.lax
        def dawdle(x):
            time.sleep(32 * (x[0] == 6))
            return x
        @jax.jit
        @jax.shard_map(mesh=mesh, in_specs=both, out_specs=both, check_vma=False)
        def f(x):
            x = jax.pure_callback(dawdle, jax.typeof(x), x)
            ring = [(i, (i + 1) % 4) for i in range(4)]
            return lax.psum(x, "worker"), lax.ppermute(x, ("worker", "local"), ring)
        print(*f(jax.device_put(np.arange(8), jax.NamedSharding(mesh, both))))
        """,
        target=server.target,
    )
    assert program.succeeds().stdout == "[ 4  6  8 10  4  6  8 10] [6 7 0 1 2 3 4 5]\n"
