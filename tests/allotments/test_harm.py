"""A program that loops for ever, pauses or crashes harms only its own allotment."""

import ctypes
import os
import select
import signal

import allotment_chaos
import psutil
import pytest
from processes import is_gone, wait_until

STATE = "x = sharded(np.arange(8.0)); step = jax.jit(lambda x: x + x.sum(), donate_argnums=0); "


def test_a_killed_loop_ends_and_the_others_keep_their_arrays(lab, console, launch):
    other, looper = console(lab), console(lab, name="looper")
    assert other.ready().ask(STATE + "x = step(x); x[0]") == "28.0"
    before = psutil.Process(int(other.ask("there(os.getpid)")))
    steps = lambda: sum(session["steps"] for session in lab.status()["sessions"])  # noqa: E731
    started = steps()
    looper.ready().send("forever(sharded(np.ones(4))).block_until_ready()")
    wait_until(lambda: steps() > started)
    other.send("x = step(x); x[0]")  # It donates, so a step that was lost would take `x` with it.
    (number,) = [s["number"] for s in lab.status()["sessions"] if s["program"] == "looper.py"]
    launch.pathways("kill", lab.target, number).succeeds()
    assert "pathways kill" in looper.read()
    assert other.read() == "280.0"
    assert is_gone(before)


def test_a_dead_clients_loop_goes_with_its_own_process(lab, console):
    looper = console(lab, 4).ready()
    process = psutil.Process(int(looper.ask("there(os.getpid)")))
    assert looper.ask("y = forever(jnp.ones(2)); 'looping'") == "looping"
    looper.process.close()
    wait_until(lambda: is_gone(process))


def test_a_callback_may_keep_others_waiting_only_so_long(lab, console):
    other, sleeper = console(lab), console(lab)
    assert other.ready().ask(STATE + "x = step(x); x[0]") == "28.0"
    pause = "jax.pure_callback(lambda v: (print('paused'), os.read(0, 1), v)[2], x.sum(), x.sum())"
    assert sleeper.ready().ask(f"jax.jit(lambda x: x + {pause})(sharded(np.ones(4)))") == "paused"
    assert other.ask("x = step(x); x[0]") == "280.0"
    assert "longer than the server's --callback-timeout of 2 s" in sleeper.read()


def test_a_crash_ends_only_its_own_allotment(lab, console):
    bystander, crasher = console(lab, 1), console(lab, 1)
    assert bystander.ready().ask(STATE + "x = step(x); x[0]") == "28.0"
    assert "device process ended with SIGABRT" in crasher.ready().ask("there(os.abort)")
    victim = console(lab, 3).ready()  # It needs the device of the one that crashed.
    os.kill(int(victim.ask("there(os.getpid)")), signal.SIGKILL)
    victim.says("SIGKILL, as when the machine runs out of memory")
    assert bystander.ask("x = step(x); x[0]") == "280.0"


def test_the_server_outlives_a_crash_of_the_shared_allotment(lab, console):
    crasher, other = console(lab), console(lab)
    assert other.ready().ask("x = sharded(np.arange(4)); x.sum()") == "6"
    pids = [worker["pid"] for worker in lab.status()["workers"]]
    assert "device process ended with SIGSEGV" in crasher.ready().ask(
        "there(lambda: __import__('ctypes').string_at(0))"
    )
    assert "device process ended with SIGSEGV" in other.ask("x.sum()")
    wait_until(lambda: set(lab.states()) == {"ready"})
    assert console(lab).ready().ask("sharded(np.arange(4)).sum()") == "6"
    assert [worker["pid"] for worker in lab.status()["workers"]] == pids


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
def test_a_short_run_of_the_chaos_script(launch):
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
    old = max(server.device_processes(), key=lambda process: process.create_time())
    waiter = console(server).says("number 1 in line")
    assert ptrace(seize, old.pid, 0, stop_at_exit) == 0
    try:
        holder.process.close()
        assert not select.select([waiter.process.popen.stdout], [], [], 6)[0]
        assert server.status()["queue"]
    finally:
        ptrace(detach, old.pid, 0, 0)
    assert waiter.ready().ask("jnp.arange(3).sum()") == "3"
