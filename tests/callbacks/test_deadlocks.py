"""What would wait for ever around a callback ends with an error."""

import itertools
import threading

import pytest

from pathways_plugin.callbacks import server as callbacks

IMPATIENT = "from pathways_plugin.callbacks import deadlocks; deadlocks._WAITING_SECONDS = 2\n"
WITH_A_THREAD = """if True:
    import concurrent.futures
    pool, x = concurrent.futures.ThreadPoolExecutor(), sharded(np.arange(4))
    total = jax.jit(lambda x: x.sum())
    total(x)
    def callback(values):
        future = pool.submit(lambda: int(total(x)))
        {}
        return values
    try: print(jax.jit(lambda x: jax.pure_callback(callback, x, x).sum())(x))
    except jax.errors.JaxRuntimeError as error: print(error)
    print(total(x))
"""


def test_a_callback_that_waits_for_a_thread_behind_it_fails(launch, server):
    code = IMPATIENT + WITH_A_THREAD.format("future.result()")
    *error, after = launch.program(code, target=server.target).succeeds().stdout.splitlines()
    assert "If the callback waits for that thread" in "".join(error)
    assert after == "6"


@pytest.mark.slow
def test_a_slow_callback_only_delays_other_threads(launch, vacant_server):
    code = IMPATIENT + WITH_A_THREAD.format("pool.submit(lambda: time.sleep(6)).result()")
    assert launch.program(code, target=vacant_server.target).succeeds().stdout == "6\n6\n"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "afterwards"),
    [
        (["--single-process", "--cpu-devices", 2], "The devices are held by"),
        (["--cpu-devices", 2], "6"),
        (["--local-workers", 2], "6"),
    ],
)
def test_a_loop_that_dummy_values_cannot_end(launch, flags, afterwards):
    code = """
        from jax.experimental import io_callback
        def going(x):
            return io_callback(lambda _: 1 / 0, jax.ShapeDtypeStruct((), "int32"), x.sum()) != 7
        x = sharded(np.arange(4))
        for call in (jax.jit(lambda x: jax.lax.while_loop(going, lambda x: x + 1, x)), jnp.sum):
            try: print(call(x))
            except (jax.errors.JaxRuntimeError, ValueError) as error: print(repr(str(error)))
        jax._src.dispatch.runtime_tokens.clear()
    """
    client = launch.program(code, target=launch.server(*flags).target)
    error, after = client.succeeds().stdout.splitlines()
    assert "ZeroDivisionError" in error and afterwards in after


def test_time_under_one_limit_does_not_count_towards_another(monkeypatch):
    monkeypatch.setattr(callbacks, "_STALL_SECONDS", 2**-10)
    long, short = ("--idle-timeout", 30 * 2**-10), ("--callback-timeout", 10 * 2**-10)
    limits = itertools.chain([long] * 20, [short], itertools.repeat(long))
    channel = callbacks.CallbackChannel(lambda: None, 1, lambda: next(limits), lambda: False)
    channel._send, closed = lambda data: None, threading.Event()
    answer = channel.start([])
    answer.add_done_callback(lambda _: closed.set())
    channel._watch(closed)
    assert "--idle-timeout" in answer.result().error
