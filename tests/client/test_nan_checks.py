"""jax_debug_nans and jax_debug_infs raise as on plain JAX, and download no output."""

import contextlib
import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from forwarded_port import CountingPort
from jax._src import dispatch
from oracle import split

NAN, INF = float("nan"), float("inf")


def outcomes(call, values, nans=True, infs=False):
    """For each value in turn: the error's type and text, or else None."""
    found = []
    for value in values:
        try:
            with jax.debug_nans(nans), jax.debug_infs(infs):
                call(value)
            found.append(None)
        except Exception as error:
            found.append((type(error).__name__, str(error)))
    return found


def assert_raises_alike(make_call, remote, local, values, **flags):
    """A function's first call that succeeds puts the later ones on jit's fast path."""
    plain = outcomes(make_call(local), values, **flags)
    with mock.patch.object(dispatch, "_check_special", wraps=dispatch._check_special) as here:
        assert outcomes(make_call(remote), values, **flags) == plain
    assert not any(isinstance(call.args[-1], jax.Array) for call in here.mock_calls)
    assert any(plain) and not all(plain)


def ending_in(value, where, dtype=np.float32):
    return jax.device_put(np.array([1] * 7 + [value]).astype(dtype), where)


def several_outputs(devices):
    no_tangent = np.zeros(2, jax.dtypes.float0)
    step = jax.jit(lambda x: (x.argmax(), jax.random.key(0), x[:0], x * 2, no_tangent))
    return lambda value: step(ending_in(value, devices[1]))


def eager(devices):
    return lambda value: ending_in(value, devices[0]) * 3


def compiled(devices):
    step = jax.jit(lambda x: x * 2).lower(ending_in(1, devices[0])).compile()
    return lambda value: step(ending_in(value, devices[0]))


def sharded(devices):
    step = jax.jit(lambda x: (x[:4], x * 2))
    return lambda value: step(ending_in(value, split(devices[::-1], "x")))


def eager_shard_map(devices):
    """The value is made inside, as JAX recurses without end over a NaN among the inputs."""
    where, quotients = split(devices, "x"), {NAN: (0, 0), INF: (1, 0), 1: (1, 1)}
    step = jax.shard_map(jax.lax.div, mesh=where.mesh, in_specs=where.spec, out_specs=where.spec)
    return lambda value: step(*(ending_in(part, where) for part in quotients[value]))


def in_host_memory(devices):
    step = jax.jit(lambda x: x * 2, out_shardings=split(devices, "x", memory_kind="pinned_host"))
    return lambda value: step(ending_in(value, split(devices, "x")))


def donating(devices):
    step = jax.jit(lambda x: x * 2, donate_argnums=0)
    return lambda value: step(step(ending_in(value, devices[0])))


def with_an_effect(devices):
    step = jax.jit(lambda x: (jax.debug.callback(lambda: None, ordered=True), x * 2, x + 1))
    return lambda value: step(ending_in(value, devices[0]))


def into_a_ref(devices):
    step = jax.jit(lambda ref, x: ref.__setitem__(..., x * 2))
    return lambda value: step(jax.new_ref(ending_in(1, devices[0])), ending_in(value, devices[0]))


@pytest.mark.parametrize(
    "flags",
    [{}, pytest.param({"nans": False, "infs": True}, marks=pytest.mark.slow)],
    ids=["nans", "infs"],
)
@pytest.mark.parametrize(
    "make_call",
    [
        *(several_outputs, eager, compiled, sharded, eager_shard_map),
        *(in_host_memory, donating, with_an_effect, into_a_ref),
    ],
)
def test_the_error_is_plain_jaxs(remote, local, make_call, flags):
    assert_raises_alike(make_call, remote, local, (NAN, INF, 1, 1, NAN, INF), **flags)


@pytest.mark.parametrize("dtype", [jnp.complex64, jnp.bfloat16, jnp.float16, jnp.float8_e4m3fn])
def test_each_kind_of_float_is_checked(remote, local, dtype):
    def make_call(devices):
        return lambda value: jax.lax.rev(ending_in(value, devices[0], dtype), [0])

    values = (1, complex(0, NAN) if dtype == jnp.complex64 else NAN, INF)
    assert_raises_alike(make_call, remote, local, values, infs=True)


def test_the_first_output_and_its_first_shard_name_the_value(remote, local):
    def make_call(devices):
        put = functools.partial(jax.device_put, device=split(devices, "x"))
        step = jax.jit(lambda *xs: xs).lower(*put([np.ones(4, "f")] * 2)).compile()
        return lambda rows: step(*put(list(np.float32(rows))))

    clean = [1, 1, 1, 1]
    values = [[1, 1, 1, INF], [NAN, 1, 1, 1]], [clean, clean], [clean, [1, INF, NAN, 1]]
    assert_raises_alike(make_call, remote, local, values, infs=True)


def test_a_callback_may_run_checked_steps(remote):
    def inner(x):
        with jax.debug_nans(True):
            return np.asarray(jax.device_put(np.asarray(x), remote[0]) * 2)

    with jax.debug_nans(True):
        assert jax.jit(lambda x: jax.pure_callback(inner, x, x))(np.float32(2)) == 4


@pytest.mark.slow
@pytest.mark.any_server
def test_a_checked_call_takes_one_round_trip(launch, server):
    code = """
        step = jax.jit(lambda xs: [x * 0.5 for x in xs])
        one, many = ([put(np.ones(2**14, "f")) for _ in range(20)] for put in (jnp.array, sharded))
        def through_python(xs):
            jax._src.pjit._cpp_pjit_cache_fun_only.clear()
            return step(xs)
        calls = [(step, one), (step, many), (through_python, many), (jnp.sin, one[0])]
        for function, argument in calls:
            function(argument), function(argument)
            print(); input()
            function(argument)
            print(); input()
    """
    with contextlib.closing(CountingPort(server)) as port:
        client, trips = launch.program(code, JAX_DEBUG_NANS=1, **port.client), []
        for _ in range(4):
            client.read_line()
            trips.append(port.count_round_trips(client))
            client.read_line()
            client.resume()
        client.succeeds()
    assert trips == [1] * 4
