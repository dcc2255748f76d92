"""A program that loops for ever, pauses or crashes harms only its own allotment."""

import ctypes
import os
import select

import allotment_chaos
import neighbour_chaos
import psutil
import pytest
from processes import imitation_gpus, is_gone, wait_until

STATE = "x = sharded(np.arange(8.0)); step = jax.jit(lambda x: x + x.sum(), donate_argnums=0); "
PAUSE = (
    "wait = lambda v: (print('paused'), os.read(0, 1), v)[2]; "
    "jax.jit(lambda x: x + jax.pure_callback(wait, x.sum(), x.sum()))(sharded(np.ones(4)))"
)


def test_a_killed_loop_ends_and_the_others_keep_their_processes(lab, console, launch):
    other, looper = console(lab).ready(), console(lab, name="looper").ready()
    assert other.ask(STATE + "x = step(x); x[0]") == "28.0"
    own, theirs = (int(each.ask("there(os.getpid)")) for each in (other, looper))
    process = psutil.Process(theirs)
    steps = lambda: sum(session["steps"] for session in lab.status()["sessions"])  # noqa: E731
    started = steps()
    looper.send("forever(sharded(np.ones(4))).block_until_ready()")
    wait_until(lambda: steps() > started)
    assert other.ask("x = step(x); x[0]") == "280.0"
    (number,) = [s["number"] for s in lab.status()["sessions"] if s["program"] == "looper.py"]
    launch.pathways("kill", lab.target, number).succeeds()
    assert "pathways kill" in looper.read()
    wait_until(lambda: is_gone(process))
    assert other.ask("x.sum(), there(os.getpid)") == f"(Array(2268., dtype=float32), {own})"


def test_a_dead_clients_loop_goes_with_its_own_process(lab, console):
    looper = console(lab, 4).ready()
    process = psutil.Process(int(looper.ask("there(os.getpid)")))
    assert looper.ask("y = forever(jnp.ones(2)); 'looping'") == "looping"
    looper.process.close()
    wait_until(lambda: is_gone(process))


def test_a_callback_that_never_returns_holds_nobody_up(lab, console):
    other, sleeper = console(lab), console(lab)
    assert other.ready().ask(STATE + "x = step(x); x[0]") == "28.0"
    assert sleeper.ready().ask(PAUSE) == "paused"
    assert other.ask("x = step(x); x[0]") == "280.0"
    assert sleeper.ask("") == "[5. 5. 5. 5.]"


@pytest.mark.slow
def test_in_a_single_process_a_callback_may_keep_others_waiting_only_so_long(
    launch, console, tmp_path
):
    gpus = imitation_gpus(tmp_path / "gpus", "G G")
    server = launch.server("--single-process", "--callback-timeout", 1, **gpus)
    other, sleeper = console(server), console(server)
    assert other.ready().ask(STATE + "x = step(x); x[0]") == "28.0"
    assert sleeper.ready().ask(PAUSE) == "paused"
    assert other.ask("x = step(x); x[0]") == "280.0"
    assert "longer than the server's --callback-timeout of 1 s" in sleeper.read()


def test_a_frozen_device_process_with_uploads_on_their_way_holds_nobody_up(lab, console):
    other, frozen = console(lab).ready(), console(lab).ready()
    process = psutil.Process(int(frozen.ask("there(os.getpid)")))
    process.suspend()
    frozen.send("xs = [jax.device_put(np.ones(2**13, 'f')) for _ in range(999)]; sum(xs[-9:])[0]")
    wait_until(lambda: any(session["arrays"] > 200 for session in lab.status()["sessions"]))
    assert other.ask(STATE + "x = step(x); x[0]") == "28.0"
    process.resume()
    assert frozen.read() == "9.0"


def test_a_crash_ends_only_its_own_allotment(lab, console):
    bystander, crasher = console(lab, 1), console(lab, 1)
    assert bystander.ready().ask(STATE + "x = step(x); x[0]") == "28.0"
    assert "device process ended with SIGABRT" in crasher.ready().ask("there(os.abort)")
    crasher.leave()
    victim = console(lab, 3).ready()  # It needs the device of the one that crashed.
    process = psutil.Process(int(victim.ask("x = sharded(np.ones(3)); there(os.getpid)")))
    process.kill()
    wait_until(lambda: is_gone(process))
    assert "SIGKILL, as when the machine runs out of memory" in victim.ask("x.sum()")
    assert bystander.ask("x = step(x); x[0]") == "280.0"


def test_a_crash_on_shared_devices_costs_the_others_nothing(lab, console):
    crasher, other = console(lab), console(lab)
    own = other.ready().ask("x = sharded(np.arange(4)); there(os.getpid)")
    segfault = "there(lambda: __import__('ctypes').string_at(0))"
    assert "device process ended with SIGSEGV" in crasher.ready().ask(segfault)
    assert (other.ask("x.sum()"), other.ask("there(os.getpid)")) == ("6", own)
    if lab.is_cluster:  # There it is the loss of a slice, which comes back.
        wait_until(lambda: set(lab.states()) == {"ready"})
        assert crasher.ask("sharded(np.arange(4)).sum()") == "6"


@pytest.mark.slow
def test_a_server_outlives_its_fork_server(launch, console):
    server = launch.server()
    client = console(server).ready()
    assert client.ask("jnp.arange(3).sum()") == "3"
    server.device_processes()[0].parent().kill()
    client.says("ended with SIGKILL")
    assert console(server).ready().ask("jnp.arange(3).sum()") == "3"


@pytest.mark.slow
def test_a_gpu_error_that_sticks_is_a_crash(launch, console, tmp_path):
    (tmp_path / "broken.py").write_text(
        "import os; from pathways_plugin.compat import devices\n"
        "devices.still_work = lambda: 'BROKEN' not in os.environ"
    )
    server = launch.server("--allow-python", "--preload", "broken", PYTHONPATH=tmp_path)
    client, fail = console(server, 1).ready(), "there(lambda: int('CUDA_ERROR_ILLEGAL_ADDRESS'))"
    assert "CUDA_ERROR_ILLEGAL_ADDRESS" in client.ask(fail)
    assert client.ask("there(lambda: len(os.environ.setdefault('BROKEN', '1')))") == "1"
    assert "a GPU error that only a restart clears" in client.ask(fail)


@pytest.mark.slow
@pytest.mark.parametrize("is_cluster", [False, True])
def test_a_short_run_of_faults_among_neighbours(launch, is_cluster):
    neighbour_chaos.Run(launch, 0, is_cluster).run(faults=8, clients=4)  # It asserts.


@pytest.mark.slow
def test_a_short_run_of_the_fight_over_devices(launch):
    allotment_chaos.Run(launch, seed=0, clients=5, is_cluster=False).run()  # It asserts.


@pytest.mark.slow
@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to trace a process")
def test_a_device_goes_to_nobody_until_its_last_process_is_gone(launch, console):
    """ptrace holds the process at its exit, as a GPU's driver can, for longer than the head waits
    for a silent worker."""
    seize, detach, stop_at_exit = 0x4206, 17, 0x40
    ptrace = ctypes.CDLL(None).ptrace
    ptrace.argtypes = [ctypes.c_long] * 4
    server = launch.server("--default-devices", 1, "--worker-timeout", 2)
    holder = console(server).ready()
    old = server.device_processes()[0]
    waiter = console(server).says("number 1 in line")
    assert ptrace(seize, old.pid, 0, stop_at_exit) == 0
    try:
        holder.process.close()
        assert not select.select([waiter.process.popen.stdout], [], [], 6)[0]
        assert server.status()["queue"]
    finally:
        ptrace(detach, old.pid, 0, 0)
    assert waiter.ready().ask("jnp.arange(3).sum()") == "3"
