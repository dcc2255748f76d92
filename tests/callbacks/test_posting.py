"""Callbacks with no results, which a program does not wait for."""

import itertools
import threading
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import io_callback
from oracle import assert_same, split


def test_they_keep_their_order_among_callbacks_with_results(remote, local):
    def program(devices):
        seen = []

        def body(i, total):
            io_callback(lambda i: seen.append(int(i)), None, i, ordered=True)
            jax.debug.callback(lambda i: seen.append(-int(i)), i, ordered=True)
            count = lambda: io_callback(lambda: np.int32(len(seen)), total, ordered=True)  # noqa: E731
            return total + jax.lax.cond(i % 100 == 7, count, lambda: 0)

        return jax.lax.fori_loop(0, 150, body, 0), jnp.array(seen)

    assert_same(program, remote, local)


@pytest.mark.parametrize("count", [1, 4])
def test_a_failure_stops_the_later_ones_and_is_raised_at_the_call(remote, count):
    seen = []

    def check(i):
        seen.append(int(i))
        assert i != 3, "it is three"

    @jax.jit
    def loop(x, n):
        report = lambda i, x: (jax.debug.callback(check, i), x + x.sum())[1]  # noqa: E731
        return jax.lax.fori_loop(0, n, report, x)

    x = jax.device_put(np.zeros(4), split(remote[:count], "x"))
    with pytest.raises(jax.errors.JaxRuntimeError, match="it is three"):
        loop(x, 10)
    loop(x, 2)
    assert seen == [0, 1, 2, 3, 0, 1]


def test_a_failure_ends_an_endless_loop(remote):
    def body(i):
        jax.debug.callback(lambda i: 1 // (5 - int(i)), i)
        return i + 1

    with pytest.raises(jax.errors.JaxRuntimeError, match="ZeroDivisionError"):
        jax.jit(lambda i: jax.lax.while_loop(lambda i: i >= 0, body, i))(0)


def test_many_and_large_ones_all_arrive(remote):
    numbers = itertools.count()

    def check(i, x):
        assert int(i) == next(numbers)

    for steps, size in ((2100, 1), (10, 2**20)):
        numbers, x = itertools.count(), jnp.ones(size)
        jax.lax.fori_loop(0, steps, lambda i, _, x=x: jax.debug.callback(check, i, x), None)
        assert next(numbers) == steps


def test_another_threads_run_of_the_same_program_leaves_their_order_alone(remote):
    seen, steps = [], {name: threading.Event() for name in ("posted", "overlaps", "second")}

    def note(who, number):
        if int(who) == 2:
            return
        if int(who) and not int(number):
            steps["overlaps"].set()
            assert steps["second"].wait(30)
        elif not int(who) and not int(number):
            steps["posted"].set()
            assert steps["overlaps"].wait(30)
            time.sleep(0.5)  # A second call that did not wait its turn would come meanwhile.
        seen.append((int(who), int(number)))
        if seen[-1] == (0, 1):
            steps["second"].set()

    @jax.jit
    def run(who, turns):
        io_callback(note, None, who, 0, ordered=True)
        x = jax.lax.fori_loop(0, turns, lambda _, x: jnp.sin(x) + 1, jnp.ones(1000))
        io_callback(note, None, who, 1 + (x[0] < 0), ordered=True)

    run(2, 1)  # JAX makes other threads wait for the end of the first call.
    other = threading.Thread(target=lambda: steps["posted"].wait(30) and run(1, 1))
    other.start()
    run(0, 50_000)
    other.join()
    assert seen == [(0, 0), (0, 1), (1, 0), (1, 1)]


def test_one_can_run_a_program_that_has_its_own(remote):
    seen = []
    inner = jax.jit(lambda x: jax.debug.callback(lambda y: seen.append(int(y)), x))

    def outer(x):
        inner(jax.device_put(int(x) + 1, remote[1]))
        seen.append(int(x))

    jax.jit(lambda x: jax.debug.callback(outer, x))(1)
    assert seen == [2, 1]


@pytest.mark.any_server
@pytest.mark.parametrize("devices", [1, 2])
def test_later_steps_go_ahead_but_nothing_is_read_too_early(launch, gpu_like_server, devices):
    """On CPU the client itself waits for each step's callbacks, as plain JAX does."""
    code = f"""
        import threading
        go, seen = threading.Event(), []
        def note(total):
            go.wait(); time.sleep(0.01); seen.append(int(total))
            assert total != 12, "it is twelve"
        step = jax.jit(lambda x: (jax.debug.callback(note, x.sum()), x + 1)[1])
        xs = [sharded(np.zeros(2, np.int32), jax.devices()[:{devices}])]
        for _ in range(5): xs.append(step(xs[-1]))
        other = (xs[0] + 9).tolist()  # Its program is behind those five.
        print(other, seen); go.set()
        print((xs[5] * 2).tolist(), seen)
        good = step(xs[5]); bad = step(good) * 2
        for wait in (bad.tolist, bad.block_until_ready, jax.effects_barrier):
            try: wait()
            except jax.errors.JaxRuntimeError as error: print("it is twelve" in str(error))
        print(good); jax._src.dispatch.runtime_tokens.clear()
    """
    lines = launch.program(code, target=gpu_like_server.target).succeeds().stdout.splitlines()
    assert lines == ["[9, 9] []", "[10, 10] [0, 2, 4, 6, 8]", "True", "True", "True", "[6 6]"]
