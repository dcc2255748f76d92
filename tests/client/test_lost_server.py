"""A program outlives its server, whatever it calls next."""

from processes import wait_until


def test_every_call_raises_and_none_aborts(launch):
    """Each array has a shape of its own, since jaxlib caches default layouts by shape."""
    server = launch.server("--cpu-devices", 2, "--allow-python", "--single-process")
    client = launch.program(
        """
        import itertools
        from jax.experimental.colocated_python import colocated_python
        from pathwaysutils.experimental.split_by_mesh_axis import split_by_mesh_axis
        sizes, devices = itertools.count(2), jax.devices()
        new = lambda: sharded(np.ones((2, next(sizes))))
        split = new().sharding
        arrays = [
            new(), jnp.asarray(np.ones(77)), sharded(np.ones((2, 2**18))),
            new().addressable_data(1), split_by_mesh_axis(new() + 1, "x")[0],
            jax.device_put(new() + 1, split.with_memory_kind("unpinned_host")),
            jax.device_put(new(), split.update(spec=jax.P())), sharded(new() + 1, devices[::-1]),
            colocated_python(lambda x: x)(new() + 1),
        ]
        compiled = jax.jit(jnp.cos).lower(arrays[0]).compile()
        calls = [lambda x=x: jnp.sin(x) for x in arrays]
        calls += [lambda: jnp.sin(new()), lambda: compiled(arrays[0]), compiled.as_text]
        calls += [devices[0].memory_stats, lambda: jnp.zeros(123), lambda: np.asarray(arrays[1])]
        print(); input()
        for call in calls:
            try: print(call())
            except RuntimeError as error: print(str(error).partition(" at ")[0])
        """,
        target=server.target,
    )
    client.read_line()
    server.close()
    wait_until(lambda: "this session is over" in client.stderr)
    client.resume()
    errors = client.succeeds().stdout.splitlines()
    assert errors == ["UNAVAILABLE: The connection to the server"] * 15
