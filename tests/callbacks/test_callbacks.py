import functools
import gc
import os
import signal
import threading
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import io_callback
from jax.experimental.buffer_callback import buffer_callback
from jax.experimental.custom_partitioning import custom_partitioning
from oracle import assert_same, split
from processes import wait_until

VALUES = np.arange(8, dtype=np.float32)


def test_pure_callbacks_under_every_transformation(remote, local):
    @jax.custom_jvp
    def sine(x):
        return jax.pure_callback(np.sin, jax.typeof(x), x, vmap_method="sequential")

    sine.defjvp(lambda x, dx: (sine(x[0]), jnp.cos(x[0]) * dx[0]))

    def program(devices):
        scanned = jax.lax.scan(lambda total, x: (total + sine(x), total), 0.0, VALUES)
        gradient = jax.jit(jax.value_and_grad(sine))(1.0)
        return jax.jit(sine)(VALUES), jax.vmap(sine)(VALUES), scanned, gradient

    assert_same(program, remote, local)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.int4, np.bool_, np.complex64, np.float64])
@pytest.mark.parametrize("shape", [(), (0, 2), (3, 2)])
def test_arguments_and_results_of_any_type(remote, dtype, shape):
    values = np.arange(int(np.prod(shape))).reshape(shape).astype(dtype)
    with jax.enable_x64(True):
        out = jax.ShapeDtypeStruct(shape[::-1], dtype)
        result = jax.jit(lambda x: io_callback(lambda a: np.asarray(a).T, out, x))(values)
    np.testing.assert_array_equal(result, values.T, strict=True)


def test_ordered_effects_keep_their_order_and_use_this_processs_state(remote):
    seen = []

    def record(x):
        seen.append((int(x), os.getpid()))
        return np.int32(len(seen))

    @jax.jit
    def run(start):
        return jax.lax.map(lambda i: io_callback(record, i, i, ordered=True), start + jnp.arange(3))

    results = [run(start) for start in (0, 3, 6)]
    jax.effects_barrier()
    assert seen == [(i, os.getpid()) for i in range(9)]
    assert np.concatenate(results).tolist() == list(range(1, 10))


def test_every_device_calls_at_once_with_megabytes(remote):
    rows, together = split(remote, "x"), threading.Barrier(4, timeout=30)

    def double(x):
        together.wait()
        return np.asarray(x) * 2

    @jax.jit
    @functools.partial(jax.shard_map, mesh=rows.mesh, in_specs=rows.spec, out_specs=rows.spec)
    def run(x):
        return io_callback(double, jax.ShapeDtypeStruct(x.shape, x.dtype), x)

    values = np.arange(2**23, dtype=np.int32)
    np.testing.assert_array_equal(run(values), values * 2)


def test_an_ordered_effect_in_a_program_on_several_devices(remote):
    seen = []
    run = jax.jit(lambda x: (io_callback(seen.append, None, x.sum(), ordered=True), x + 1)[1])
    run(run(jax.device_put(VALUES, split(remote, "x"))))
    jax.effects_barrier()
    assert seen == [28, 36]


def test_identical_programs_keep_their_own_callbacks(remote):
    def make(offset):
        return jax.jit(lambda x: jax.pure_callback(lambda a: a + offset, x, x))

    programs = [make(offset) for offset in range(3)]
    assert [int(program(0)) for program in programs * 2] == [0, 1, 2] * 2


@pytest.mark.parametrize("count", [1, 4])
def test_an_exception_reaches_the_caller_and_the_program_runs_again(remote, count):
    rows = split(remote[:count], "x")

    def check(x):
        if x[0] < 0:
            raise ValueError("a négative value")
        return x

    @jax.jit
    @functools.partial(
        jax.shard_map, mesh=rows.mesh, in_specs=rows.spec, out_specs=jax.P(), check_vma=False
    )
    def run(x):  # Only the first device fails, while the others go on into a collective.
        return jax.lax.psum(jax.pure_callback(check, x, x).sum(), "x")

    for _ in range(2):
        with pytest.raises(jax.errors.JaxRuntimeError, match="ValueError: a négative value"):
            run(VALUES - 1).block_until_ready()
        assert run(VALUES) == 28


def test_a_callback_can_compute_on_the_server(remote):
    weights = jax.device_put(VALUES, remote[0])
    run = jax.jit(lambda x: jax.pure_callback(lambda a: np.asarray(weights * 2) + a, x, x))
    np.testing.assert_array_equal(run(weights), VALUES * 3)


def test_a_callback_that_needs_its_callers_devices_fails_instead_of_hanging(launch):
    setup = "import pathways_plugin.runtime.program as o; o.NESTED_PATIENCE_SECONDS = 0.2"
    program = launch.program(
        """
        x = sharded(np.arange(4))
        add_total = lambda a: a + int(sharded(np.arange(2)).sum())
        jax.jit(lambda x: jax.pure_callback(add_total, x, x).sum())(x)
        """,
        target=launch.server("--cpu-devices", 2, "--single-process", setup=setup).target,
    )
    assert "still held by the program that called it" in program.fails().stderr


def test_a_callback_is_let_go_with_its_program(remote):
    class Callback:
        def __call__(self, x):
            return x

    callback = Callback()
    alive = weakref.ref(callback)
    assert jax.jit(lambda x, callback=callback: jax.pure_callback(callback, x, x))(1) == 1
    del callback

    def is_released():
        jax.clear_caches()
        gc.collect()
        jax.jit(lambda x: x + 1)(1).block_until_ready()
        return alive() is None

    wait_until(is_released)


def test_inspecting_a_sharding(remote):
    seen, rows = [], split(remote, "x")
    jax.jit(lambda x: jax.debug.inspect_array_sharding(x * 2, callback=seen.append))(
        jax.device_put(VALUES, rows)
    )
    assert seen[0].is_equivalent_to(rows, 1)


def test_custom_partitioning(remote, local):
    def partition(mesh, arguments, result):
        # Not the function's own formula, so the result shows that this rule was used.
        return mesh, lambda x: x * 10 + x.shape[0], result.sharding, (arguments[0].sharding,)

    scale = custom_partitioning(lambda x: x * 10)
    scale.def_partition(partition=partition, sharding_rule="i -> i")

    def program(devices):
        result = jax.jit(scale)(jax.device_put(VALUES, split(devices, "x")))
        assert result[0] == 2
        return result

    assert_same(program, remote, local)


def test_prints_come_in_order_even_just_before_exit(launch):
    code = """
        f = jax.jit(lambda x: jax.debug.print("in {}", x))
        for i in range(2):
            f(i); print("out", i)
        jax.jit(jax.grad(lambda x: (jax.debug.print("last {}", x), x)[1]))(1.0)
    """
    program = launch.program(code).succeeds()
    assert program.stdout == "in 0\nout 0\nin 1\nout 1\nlast 1.0\n"
    assert len(program.stderr.splitlines()) == 1


def test_a_client_that_dies_inside_a_callback_does_not_wedge_the_devices(launch, server, remote):
    client = launch.program(
        """
        from jax.experimental import io_callback
        def should_stop(x):
            print("inside"); input()
        def going(x):
            return io_callback(should_stop, jax.ShapeDtypeStruct((), "int32"), x.sum()) < 100
        x = sharded(np.arange(4))
        jax.jit(lambda x: jax.lax.while_loop(going, lambda x: x + 1, x))(x).block_until_ready()
        """,
        target=server.target,
    )
    assert client.read_line() == "inside"
    os.kill(client.pid, signal.SIGKILL)
    assert jax.device_put(VALUES, split(remote, "x")).sum() == 28


def test_buffer_callbacks_match_plain_jax(remote, local):
    def add(context, out, x, *, y):
        assert (x.writeable, out["sum"].writeable, x.shape) == (False, True, (4,))
        np.asarray(out["sum"])[...] = np.from_dlpack(x) + np.asarray(y)
        x.__dlpack__()

    def in_place(context, out, x):
        np.asarray(out)[0] = 9

    def program(devices):
        x = jax.device_put(np.arange(4, dtype=np.float32), split(devices, "x"))
        like = jax.ShapeDtypeStruct(x.shape, x.dtype)
        summed = buffer_callback(add, {"sum": like}, vmap_method="sequential")
        aliased = buffer_callback(in_place, like, input_output_aliases={0: 0})
        batch = jax.vmap(lambda x: summed(x, y=x))(jnp.ones((2, 4)))
        return jax.jit(lambda x: (summed(x, y=x * 2), aliased(x)))(x), batch

    assert_same(program, remote, local)


@pytest.mark.parametrize("name", ["xla_buffer_python_cpu_callback", "xla_python_new_callback"])
def test_a_call_into_the_client_that_we_do_not_serve_is_refused_by_name(remote, name):
    x = jnp.ones(2)
    with pytest.raises(jax.errors.JaxRuntimeError, match=f"{name} points into the client's"):
        jax.ffi.ffi_call(name, jax.typeof(x))(x, index=np.uint64(0))
    assert float(x.sum()) == 2


def test_a_callback_can_hand_jax_work_to_other_threads(launch, vacant_server):
    program = launch.program(
        """
        import concurrent.futures
        def count(start):
            x = jax.pure_callback(lambda x: x, jnp.int32(0), start)
            for _ in range(80): x += 1  # Further than a thread may run ahead.
            return int(x + sharded(np.zeros(2, np.int32)).sum().item())
        def outer(x):
            with concurrent.futures.ThreadPoolExecutor(2) as pool:
                return np.int32(sum(pool.map(count, [1, 2])))
        print(jax.pure_callback(outer, jnp.int32(0), 0))
    """,
        target=vacant_server.target,
    )
    assert program.succeeds().stdout == "163\n"


@pytest.mark.parametrize("count", [1, 4])
def test_a_callbacks_exception_is_not_taken_for_a_lost_slice(remote, count):
    from pathwaysutils.elastic.elastic import is_error_due_to_slice_down

    def fail(x):
        raise ValueError("NOT_FOUND: no such data set")

    x = jax.device_put(VALUES, split(remote[:count], "x"))
    with pytest.raises(jax.errors.JaxRuntimeError, match="no such data set") as caught:
        jax.jit(lambda x: jax.pure_callback(fail, x, x).sum())(x).block_until_ready()
    assert not is_error_due_to_slice_down(caught.value)


def test_a_callback_has_the_settings_of_its_call(remote):
    seen = []
    call = jax.jit(
        lambda: jax.debug.callback(lambda: seen.append(jax.config.jax_default_matmul_precision))
    )
    with jax.default_matmul_precision("highest"):
        call()
    call()
    jax.effects_barrier()
    assert seen == ["highest", None]
