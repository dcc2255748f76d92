"""Ctrl-C works, and leaves little to wait for."""

import json
import sys

import pytest
from processes import REPOSITORY, Server

SPIN = """
spin = jax.jit(lambda x, n: jax.lax.fori_loop(0, n, lambda _, x: jnp.sin(x) + 1, x))
x = spin(jnp.ones(1000), 1).block_until_ready()
def iterations_for(seconds):
    start = time.monotonic(); spin(x, 5000).block_until_ready()
    return int(5000 * seconds / (time.monotonic() - start))
"""
# Counts on the server, so that no figure depends on the machine's speed.
LEAD = f"""{SPIN}
import json
from pathways_plugin.rpc import client as rpc
from pathways_plugin.client import servers
from pathways_plugin.protocol import extensions, messages
def started():
    server = servers.of(jax.devices()[0].client).endpoint
    report = messages.StatusReport.FromString(rpc.call(server, extensions.STATUS_METHOD, b"", 30))
    (session,) = json.loads(report.json)["sessions"]
    return session["steps"]
def unstarted(step, count):
    global x
    x = step(x).block_until_ready(); before = started()
    for _ in range(count): x = step(x)
    return before + count - started()
"""


def test_no_wait_swallows_what_a_signal_handler_raises(launch, vacant_server):
    program = launch.program(
        SPIN
        + """
import signal
n = iterations_for(0.2)
calling_back = jax.jit(lambda x: jax.pure_callback(lambda x: x, x, x))
calling_back(x)
waits = {
    "asarray": np.asarray,
    "array of arrays": lambda y: np.array([y, y]),
    "ufunc": np.negative,
    "tolist": lambda y: y.tolist(),
    "device_get": jax.device_get,
    "block_until_ready": jax.block_until_ready,
    "callback": calling_back,
    "running ahead": lambda y: [spin(y, 1) for _ in range(200)],
}
def fail(*_): raise kind(62, "Timer expired")
signal.signal(signal.SIGALRM, fail)
for name, wait in waits.items():
    for kind in (KeyboardInterrupt, SystemExit, TimeoutError)[:: 1 if name == "asarray" else 2]:
        if name == "running ahead":  # So that the alarm meets the wait, and not a connect.
            jax.block_until_ready(wait(x))
        y = spin(x, n)
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.02)
            wait(y); time.sleep(0.1)
            print(name, "swallowed", kind)
        except kind:
            assert np.asarray(y).shape == (1000,)  # It is raised once.
""",
        target=vacant_server.target,
    )
    assert program.succeeds().stdout == ""


@pytest.mark.parametrize(
    "flags",
    [[], ["--max-queued-steps", 4], pytest.param(["--local-workers", 2], marks=pytest.mark.slow)],
    ids=str,
)
def test_long_steps_run_no_further_ahead_than_on_plain_jax(launch, request, flags):
    server = launch.server(*flags) if flags else request.getfixturevalue("vacant_server")
    program = launch.program(
        LEAD
        + """
n, tiny = iterations_for(0.01), jax.jit(jnp.negative)
compiled = spin.lower(x, n).compile()
unstarted(tiny, 1000)  # Their lead must not carry over.
leads = [unstarted(lambda x: spin(x, n), 120)]
with jax.debug_nans(False):  # JAX resets the hook that we count with.
    leads.append(unstarted(lambda x: compiled(x, n), 120))
print(max(leads))
""",
        target=server.target,
    )
    assert int(program.succeeds().stdout) <= (8 if 4 in flags else 64)


@pytest.mark.slow
def test_nor_do_colocated_calls_or_steps_beside_a_callback(launch):
    program = launch.program(
        SPIN
        + """
import threading
from jax.experimental.colocated_python import colocated_python
def unfinished(step, count):
    results = [x]
    for _ in range(count): results.append(step(results[-1]))
    results[count // 2].is_ready(); time.sleep(0.2)  # The first question only asks the server.
    return not results[count // 2].is_ready()
print(unfinished(colocated_python(lambda x: time.sleep(0.03) or x), 50))
n, entered, leave = iterations_for(0.015), threading.Event(), threading.Event()
threading.Thread(target=jax.debug.callback, args=[lambda: (entered.set(), leave.wait(60))]).start()
entered.wait()  # Steps now skip the order, in case that callback is waiting for them.
print(unfinished(lambda x: spin(x, n), 140))
leave.set()
"""
    )
    assert program.succeeds().stdout == "False\nFalse\n"


@pytest.mark.any_jax
def test_ctrl_c_as_jax_starts_leaves_nothing_half_done(launch):
    program = launch.program("""
        import gc, psutil
        from pathways_plugin.client.patches.installing import Patch
        def interrupt(patch, *arguments, stock=Patch.run):
            if patch.installer.startswith("moves"):
                Patch.run = stock
                raise KeyboardInterrupt
            stock(patch, *arguments)
        Patch.run = interrupt
        try: jax.devices()
        except KeyboardInterrupt: print("interrupted")
        print([int(jax.jit(jnp.negative)(np.array(i))) for i in range(3)])
        gc.collect()
        while len(psutil.Process().children()) > 1: time.sleep(0.1)
    """).succeeds()
    assert program.stdout == "interrupted\n[0, -1, -2]\n"
    assert len(program.stderr.splitlines()) == 1, program.stderr


@pytest.mark.slow
def test_short_steps_fill_a_slow_link_and_long_ones_do_not(launch):
    server = launch.server()
    relay = REPOSITORY / "benchmarks/slow_link.py", server.target.rpartition(":")[2], 0.2
    link = launch.command(sys.executable, *relay, kind=Server).wait_until_ready()
    program = launch.program(
        LEAD
        + """
throttle, tiny, n = servers.of(jax.devices()[0].client).throttle, jax.jit(jnp.negative), 5000
def most_ahead(step, count):
    global x
    most = 0
    for _ in range(count):
        x = step(x)
        most = max(most, sum(len(mark.steps) for mark in throttle._markers))
    return most
short = most_ahead(tiny, 1500)
throttle.close()
print(json.dumps([short, most_ahead(lambda x: spin(x * 1, n), 50)]))
""",
        target=link.target,
        PATHWAYS_TOKEN=server.token,
    )
    short, long = json.loads(program.succeeds().stdout)
    assert short > 300
    assert long < 100


def test_a_long_chain_keeps_few_threads_and_no_arrays(launch, server):
    program = launch.program(
        """
        import psutil
        step, x = jax.jit(lambda x: x + 1), jnp.zeros(())
        for _ in range(10_011): x = step(x)
        print(int(x), len(jax.live_arrays()), psutil.Process().num_threads())
        """,
        target=server.target,
    )
    total, alive, threads = map(int, program.succeeds().stdout.split())
    assert (total, alive) == (10_011, 1)
    assert threads < 250
