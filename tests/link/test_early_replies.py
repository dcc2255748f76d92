"""Programs behave the same whether the near end replies to jaxlib, or the server does."""

import contextlib

import pytest
from forwarded_port import ForwardedPort

pytestmark = pytest.mark.any_server

PROGRAM = """
    from jax.experimental.layout import Format, Layout
    x = sharded(np.arange(8.0).reshape(4, 2))
    double = jax.jit(lambda x: (x * 2, x.sum()), donate_argnums=0)
    compiled = double.lower(x).compile()
    print(double(x), x.is_deleted(), compiled.output_shardings, compiled.cost_analysis()["flops"])
    print(compiled.memory_analysis().output_size_in_bytes, "multiply" in compiled.as_text())
    columns = Format(Layout((1, 0)), jnp.ones(1).sharding)
    y = jax.jit(lambda: jnp.arange(6).reshape(2, 3), out_shardings=columns)()
    print(y, y.format.layout, y + 1)
    for dtype in (bool, jnp.int4, jnp.bfloat16, jnp.float8_e4m3fn, jnp.float4_e2m1fn, "complex64"):
        shapes = (), (3,), (1, 0), (2, 1, 3, 4)
        device = jax.devices()[0]
        print([str(device.client.get_default_layout(np.dtype(dtype), s, device)) for s in shapes])
    jax.jit(lambda x: jax.debug.inspect_array_sharding(x, callback=print))(sharded(np.ones(2)))
    jax.jit(lambda x: jax.debug.print("{}", x, ordered=True))(3)
    try: jax.jit(lambda: jnp.ones((2**23, 2**23)))().block_until_ready()
    except jax.errors.JaxRuntimeError as error: print(str(error)[:18])
"""


def test_a_first_run_and_a_second_are_as_on_plain_jax(launch, vacant_server):
    plain = launch.program(PROGRAM, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES=2).succeeds().stdout
    with contextlib.closing(ForwardedPort(vacant_server)) as port:
        for _ in range(2):
            ours = launch.program(PROGRAM, "main", **port.client).succeeds()
            assert (ours.stdout, ours.stderr.count("\n")) == (plain, 1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("raise MemoryError('no room to compile')", "no room to compile"),
        ("p.signature = dataclasses.replace(p.signature, donated=(0,))", "Run your program again"),
    ],
)
def test_a_promise_that_the_compiler_breaks_is_an_error_once(launch, change, message):
    setup = f"""
        import copy, dataclasses, os
        from pathways_plugin.runtime.machine import Machine
        def compile(*arguments, original=Machine.compile):
            p = copy.copy(original(*arguments))
            if os.path.exists("changed"): {change}
            return p
        Machine.compile = compile
    """
    code = """
        for between in (lambda: open("changed", "w").close(), lambda: os.remove("changed"), int):
            program = jax.jit(lambda x: x + 1).lower(1).compile()
            try: print(program(1))
            except jax.errors.JaxRuntimeError as error: print(repr(str(error)))
            jax.clear_caches(); between()
    """
    with contextlib.closing(ForwardedPort(launch.server("--single-process", setup=setup))) as port:
        before, error, after = launch.program(code, **port.client).succeeds().stdout.splitlines()
    assert (before, message in error, after) == ("2", True, "2")
