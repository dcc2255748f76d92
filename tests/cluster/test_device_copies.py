"""Copies between workers by a collective permute. Gloo stands in for NCCL."""

import os
import signal

import pytest

AS_ACCELERATORS = """
    import sys
    from pathways_plugin.cluster.head import device_copies, driver
    device_copies.is_accelerator = lambda device: True
    def move(self, value, source, spec, by_tile, original=driver.ClusterDriver._move):
        print("through the host:", spec.dtype, spec.shape, file=sys.stderr, flush=True)
        return original(self, value, source, spec, by_tile)
    driver.ClusterDriver._move = move
"""


def through_the_host(head):
    return [line[18:] for line in head.stderr.splitlines() if line.startswith("through the host")]


def test_copies_are_plain_jaxs_and_only_the_unsuitable_pass_through_the_host(launch):
    code = """
        import hashlib
        from jax.experimental.layout import Format, Layout
        d, random = jax.devices(), np.random.default_rng(0)
        def on(*ids, kind="device"):
            mesh = jax.sharding.Mesh([d[i] for i in ids], "x")
            return jax.NamedSharding(mesh, jax.P("x"), memory_kind=kind)
        def show(x):
            digests = [hashlib.sha256(np.asarray(s.data).tobytes()) for s in x.addressable_shards]
            print([(s.device.id, h.hexdigest()) for s, h in zip(x.addressable_shards, digests)])
        bits = random.integers(0, 256, (4, 2**20), np.uint8)  # With every kind of NaN.
        for dtype, source, target in [
            (jnp.bfloat16, on(0), on(3)),
            (jnp.bfloat16, on(3), on(0)),
            (jnp.float32, on(1, 0), on(2, 3)),
            (jnp.float8_e4m3fn, on(0, 1), on(1, 2)),
            (jnp.int32, on(0, 1, 2, 3), on(2, 1, 3, 0)),
        ]:
            x = jax.device_put(bits.view(dtype), source)
            y = jax.device_put(x, target)
            jax.jit(jnp.negative, donate_argnums=0)(x)
            show(y)
        show(jax.device_put(jax.device_put(bits, on(2, 3)) + 1, on(0, 1)) * 3)

        show(jax.device_put(jax.device_put(bits[0, :8], d[0]), d[2]))
        show(jax.device_put(jax.device_put(bits[0] > 9, d[0]), d[2]))
        show(jax.device_put(jax.device_put(bits[:2], on(0)), on(2, kind="pinned_host")))
        by_column = Format(Layout((1, 0)), on(0, 1))
        x = jax.jit(lambda a: a + 1, out_shardings=by_column)(jax.device_put(bits, on(0, 1)))
        show(jax.device_put(x.addressable_shards[1].data, d[2]))

        x = jax.device_put(bits[:3], d[0])
        def copy_meanwhile(_): show(jax.device_put(x, d[2])); return np.int32(0)
        jax.jit(lambda a: jax.pure_callback(copy_meanwhile, np.int32(0), a))(x).block_until_ready()
    """
    plain = launch.program(code, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES=4)
    head = launch.server("--local-workers", 2, "--cpu-devices", 2, setup=AS_ACCELERATORS)
    assert launch.program(code, target=head.target).succeeds().stdout == plain.succeeds().stdout
    assert through_the_host(head) == [
        "uint8 (8,)",
        "bool (1048576,)",
        "uint8 (2, 1048576)",
        "uint8 (2, 1048576)",
        "uint8 (3, 1048576)",
    ]


@pytest.mark.slow
def test_a_loss_fails_the_copies_under_way_and_spares_those_that_arrived(launch):
    head = launch.server("--local-workers", 2, "--slices", 2, setup=AS_ACCELERATORS)
    client = launch.program(
        """
        d, values = jax.devices(), np.arange(2**20, dtype=np.int32)
        x = jax.device_put(values, d[0])
        arrived = jax.device_put(x, d[1]).block_until_ready()
        print()
        try:
            while True: np.testing.assert_array_equal(jax.device_put(x, d[1]), values)
        except jax.errors.JaxRuntimeError as error: print(str(error)[:9])
        print(np.array_equal(arrived + 1, values + 1))
        """,
        target=head.target,
    )
    client.read_line()
    os.kill(head.status()["workers"][0]["pid"], signal.SIGKILL)
    assert client.succeeds().stdout == "DATA_LOSS\nTrue\n"
    assert not through_the_host(head)
