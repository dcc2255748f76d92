"""Programs wait in line for devices, and idle ones give way."""

import signal
import time

import psutil
import pytest
from processes import wait_until

STATE = "x = sharded(np.arange(8.0)); step = jax.jit(lambda x: x + x.sum(), donate_argnums=0); "


def test_first_come_first_served_and_ctrl_c_leaves(lab, console, launch):
    holder = console(lab, 3, "holder", LOGNAME="ann").ready()
    large = console(lab, 4).says(
        "4 devices: number 1 in line. In use: 3 devices by holder.py of ann"
    )
    quitter = console(lab, 1).says("number 2 in line")  # One is free, but it may not overtake.
    shared = console(lab).says("all 4 devices, to share them: number 3 in line")
    assert "4, shared" in launch.pathways("status", lab.target).succeeds().stdout
    quitter.process.popen.send_signal(signal.SIGINT)
    assert "KeyboardInterrupt" in quitter.process.fails().stderr
    shared.says("number 2 in line")
    holder.leave()
    assert large.ready().ids == "[0, 1, 2, 3]"
    assert [request["shared"] for request in lab.status()["queue"]] == [True]
    large.leave()
    assert shared.ready().ask("sharded(np.arange(4)).sum()") == "6"


@pytest.mark.parametrize(
    ("shape", "devices"),
    [
        (("--cpu-devices", 2), 2),
        pytest.param(("--cpu-devices", 2), None, marks=pytest.mark.slow),
        pytest.param(("--local-workers", 2), 2, marks=pytest.mark.slow),
        pytest.param(("--local-workers", 2), None, marks=pytest.mark.slow),
    ],
)
def test_an_idle_session_gives_way_and_goes_on_later(launch, console, shape, devices):
    server = launch.server(*shape, "--idle-timeout", 1)
    idle = console(server, devices).ready()
    assert idle.ask(STATE + "x = step(x); x[0]") == "28.0"
    busy = console(server, 1, "busy").ready()
    (session, _) = server.status()["sessions"]
    states = {a["number"]: a["state"] for a in server.status()["allotments"]}
    assert states[session["allotment"]] == "spilled"
    assert busy.ask("y = forever(jnp.ones(2)); 'looping'") == "looping"
    idle.send("x = step(x); x[0]")
    idle.says("waiting again for").says("1 device by busy.py")
    busy.process.close()
    assert idle.read() == "280.0"


@pytest.mark.slow
def test_a_session_that_would_lose_something_stays(launch, console, tmp_path):
    (tmp_path / "little_memory.py").write_text(
        "from pathways_plugin.common import host_memory; host_memory.available = lambda: 2**20"
    )
    flags = "--idle-timeout", 1, "--allow-python", "--preload", "little_memory"
    server = launch.server(*flags, PYTHONPATH=tmp_path)
    idle = console(server, 1).ready()
    assert idle.ask("x = jnp.ones(2**20); x[0]") == "1.0"
    waiter = console(server, 1)

    def stays_because(text):
        wait_until(lambda: text in server.status()["allotments"][0]["stays_because"])

    stays_because("of arrays do not fit in the 1.0 MiB of host memory")
    assert (
        idle.ask(
            "del x; from jax.experimental.colocated_python import colocated_python_class as wrap; "
            "o = wrap(type('C', (), {'get': lambda self, x: x}))(); "
            "o.get(jax.device_put(7, jax.devices()[0]))"
        )
        == "7"
    )
    stays_because("colocated objects")
    idle.leave()
    waiter.ready()


@pytest.mark.slow
def test_a_waiter_follows_a_restart_of_the_server(launch, console):
    server = launch.server()
    holder, flags = console(server, 1).ready(), {"listen": server.address}
    waiter = console(server, 1).says("number 1 in line")
    server.popen.terminate()
    waiter.says("is shutting down")
    holder.leave()
    server.succeeds()
    launch.server(**flags)
    assert waiter.ready().ids == "[0]"


@pytest.mark.slow
def test_a_program_waits_until_the_host_has_memory_for_its_processes(launch, console, tmp_path):
    (free := tmp_path / "free").write_text("1")
    setup = f"""
        import pathlib
        from pathways_plugin.common import host_memory
        host_memory.available = lambda: int(pathlib.Path({str(free)!r}).read_text() or 1)
    """
    waiter = console(launch.server(setup=setup)).says("of host memory, and")
    free.write_text(str(2**33))
    assert waiter.ready().ask("jnp.arange(3).sum()") == "3"


@pytest.mark.slow
def test_an_idle_program_that_does_not_answer_is_passed_over(launch, console):
    server = launch.server("--cpu-devices", 2, "--idle-timeout", 1, "--worker-timeout", 600)
    silent = console(server, 1).ready()
    server.device_processes()[0].suspend()
    idle = console(server, 1).ready()
    assert idle.ask("x = jnp.arange(3); x[1]") == "1"
    console(server, 1).ready().leave()
    assert (idle.ask("x.sum()"), silent.process.popen.poll()) == ("3", None)


@pytest.mark.slow
@pytest.mark.parametrize("kib", [256, 1024])
def test_uploads_do_not_pile_up_in_the_head_while_a_program_waits(launch, console, kib):
    server = launch.server("--idle-timeout", 1, "--max-queued-steps", 16)
    waiter = console(server, 1).ready()
    holder = console(server, 1).ready()
    assert holder.ask("y = forever(jnp.ones(2)); 'looping'") == "looping"
    head = psutil.Process(server.pid)
    memory, threads = head.memory_info().rss, head.num_threads()
    put = f"jax.device_put(np.full({kib} * 256, i, 'i'))"
    waiter.send(f"__import__('collections').deque(({put} for i in range(2**21 // {kib})), 1)[0][0]")
    waiter.says("waiting again")
    time.sleep(3)  # For what would pile up.
    assert head.memory_info().rss < memory + 2**29 and head.num_threads() < threads + 60
    holder.process.close()
    assert waiter.read() == str(2**21 // kib - 1)


@pytest.mark.slow
def test_sharers_give_way_together_and_each_comes_back(launch, console):
    server = launch.server("--cpu-devices", 2, "--idle-timeout", 1)
    sharers = console(server).ready(), console(server).ready()
    assert [each.ask(STATE + "x = step(x); x[0]") for each in sharers] == ["28.0"] * 2
    console(server, 1).ready().leave()
    assert [each.ask("step(x)[0]") for each in sharers] == ["280.0"] * 2


@pytest.mark.slow
def test_a_slice_that_is_down_does_not_keep_its_other_workers_from_the_queue(launch, console):
    head = launch.head("--workers", 2, "--idle-timeout", 1)
    workers = [launch.worker(head) for _ in range(2)]
    console(head).ready()
    workers[0].popen.kill()
    wait_until(lambda: "absent" in head.states())
    assert console(head, 1).ready().ask("jnp.arange(3).sum()") == "3"


@pytest.mark.slow
def test_a_session_that_has_run_colocated_python_stays(launch, console, tmp_path):
    (tmp_path / "loader.py").write_text("import itertools\nbatches = itertools.count()")
    server = launch.server("--idle-timeout", 1, "--allow-python", PYTHONPATH=tmp_path)
    idle, next_batch = console(server, 1).ready(), "there(lambda: next(loader.batches))"
    assert idle.ask(f"import loader; {next_batch}, {next_batch}") == "(0, 1)"
    console(server, 1)
    wait_until(lambda: "globals" in server.status()["allotments"][0]["stays_because"])
    assert idle.ask(next_batch) == "2"


@pytest.mark.slow
def test_effects_and_compiler_hooks_go_on_after_giving_way(launch, console):
    server = launch.server("--cpu-devices", 2, "--idle-timeout", 1)
    idle = console(server, 2).ready()
    step = (
        "seen = []; x = sharded(np.arange(2)); step = jax.jit(lambda x: (x + 1, "
        "jax.debug.callback(lambda v: seen.append(int(v)), x[0]), "
        "jax.debug.inspect_array_sharding(x, callback=lambda _: seen.append('hook')))[0]); "
    )
    once = "x = step(x); jax.effects_barrier(); seen"
    assert idle.ask(step + once) == "['hook', 0]"
    say = "jax.debug.callback(lambda: seen.append('ordered'), ordered=True)"
    idle.ask(f"say = jax.jit(lambda: {say}); say()")
    console(server, 1).ready().leave()
    assert idle.ask(f"say(); {once}") == "['hook', 0, 'ordered', 'ordered', 1]"
