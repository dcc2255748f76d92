"""A private server behaves as a part of its program."""

import os
import signal
import textwrap

import psutil
import pytest
from processes import is_gone, wait_until

SERVERS = """
import gc, psutil, jax.extend
def servers():
    try: return [child for child in psutil.Process().children() if child.status() != "zombie"]
    except psutil.NoSuchProcess: return servers()
def eventually(condition):
    for _ in range(300):
        if condition(): return True
        time.sleep(0.1)
"""


@pytest.mark.parametrize("route", ["embedded", pytest.param("tls", marks=pytest.mark.slow)])
def test_child_processes_outlive_a_jobs_signals_and_the_loss_of_their_folder(launch, route):
    target = launch.server("--tls-self-signed").target if route == "tls" else None
    program = launch.program(
        """
        import concurrent.futures, glob, shutil, signal, subprocess, tempfile
        x = jnp.arange(4.0) + 1
        print("ready"); input()
        (folder,) = glob.glob(f"{tempfile.gettempdir()}/pathways-{os.getpid()}-*")
        shutil.rmtree(folder)
        with concurrent.futures.ThreadPoolExecutor(3) as pool:  # Each opens a connection.
            print(list(pool.map(lambda n: float(x[n]), range(3))))
        print(jax.device_get(jax.pure_callback(np.negative, x, x)))
        print(oct(os.stat(folder).st_mode), folder)
        """,
        target=target,
    )
    assert program.read_line() == "ready"
    (child,) = psutil.Process(program.pid).children()
    everyone = program.children()  # A near end has a child of its own, outside the job's group.
    for name in ("TERM", "INT", "HUP", "QUIT", "USR1", "USR2", "XCPU"):
        child.send_signal(signal.Signals[f"SIG{name}"])
    program.resume()
    reads, callback, last = program.succeeds().stdout.splitlines()
    mode, folder = last.split()
    assert (reads, callback, mode) == ("[1.0, 2.0, 3.0]", "[-1. -2. -3. -4.]", "0o40700")
    assert not os.path.exists(folder)
    wait_until(lambda: all(map(is_gone, everyone)))


def test_it_lives_for_as_long_as_a_descendant_uses_it(launch, tmp_path):
    (tmp_path / "trainer.py").write_text(
        "import os, time, jax.numpy as jnp\n"
        "x = jnp.ones(2).block_until_ready(); print(os.getpid(), flush=True)\n"
        "for _ in range(600): os.path.exists('go') or time.sleep(0.1)\n"
        "open('result', 'w').write(str(float(x.sum())))\n"
    )
    launcher = launch.program("""
        import psutil, subprocess
        jax.devices()
        (server,) = psutil.Process().children()
        trainer = subprocess.Popen([sys.executable, "trainer.py"], stdout=subprocess.PIPE)
        print(server.pid, int(trainer.stdout.readline()))
    """)
    try:
        # This returns at the end of the launcher's output, which the server must not hold open.
        server, trainer = (psutil.Process(int(pid)) for pid in launcher.succeeds().stdout.split())
        assert not trainer.children()
    finally:
        (tmp_path / "go").touch()
    wait_until(lambda: is_gone(trainer) and is_gone(server))
    assert (tmp_path / "result").read_text() == "2.0"


def test_the_programs_code_in_it_has_ended_in_good_order_when_the_program_has(launch, tmp_path):
    (tmp_path / "loader.py").write_text(
        textwrap.dedent("""
            import atexit, pathlib
            def load(x):
                global log
                (log := open("log", "w")).write("buffered")
                atexit.register(pathlib.Path("handler").write_text, "ran")
                return x
        """)
    )
    program = launch.program("""
        import atexit, loader
        from jax.experimental.colocated_python import colocated_python
        load = colocated_python(loader.load)
        # Before JAX starts, so it runs after any handler of ours.
        atexit.register(lambda: load(jnp.ones(1)).block_until_ready())
        jax.devices()
    """)
    assert program.popen.wait(90) == 0, program.stderr
    assert [(tmp_path / name).read_text() for name in ("log", "handler")] == ["buffered", "ran"]


def test_clear_backends_gives_everything_back_unless_an_array_is_held(launch):
    program = launch.program(
        SERVERS
        + textwrap.dedent("""
        import threading
        def use(count):
            jax.config.update("jax_num_cpu_devices", count)
            x = sharded(np.arange(6.0))
            for _ in range(100): y = jnp.negative(x)
            jax.debug.callback(lambda: None); jax.effects_barrier()
            assert (len(x.devices()), float(y.sum())) == (count, -15)
        def clear():
            jax.extend.backend.clear_backends()
            assert eventually(lambda: not servers() and threading.active_count() == 1)
            return psutil.Process().num_fds()
        use(1); first = clear()
        use(2); assert clear() == first
        held = jax.device_put(np.float32(7))
        jax.extend.backend.clear_backends()
        assert float(held) == 7
        del held; jax.clear_caches(); gc.collect()  # Reading it filled one, as on plain JAX.
        assert eventually(lambda: not servers())
        """)
    ).succeeds()
    assert [line[:15] for line in program.stderr.splitlines()] == ["pathways: using"] * 3


def test_clear_backends_ends_the_session_on_a_running_server(launch, vacant_server):
    code = SERVERS + "float(jnp.sin(1.0)); jax.extend.backend.clear_backends(); print(); input()"
    program = launch.program(code, target=vacant_server.target)
    program.read_line()
    wait_until(lambda: not vacant_server.status()["sessions"])
    wait_until(lambda: not psutil.Process(program.pid).net_connections("tcp"))
    program.resume()
    assert len(program.succeeds().stderr.splitlines()) == 1, program.stderr


def test_clear_backends_is_silent_with_replies_still_on_their_way(launch):
    server = launch.server(
        setup="""
        from pathways_plugin.server import requests
        requests.HANDLERS["loaded_executable_destruct_request"] = lambda *arguments: None
        """
    )
    code = "import jax.extend; print(jnp.ones(2).sum()); jax.extend.backend.clear_backends()"
    program = launch.program(code, target=server.target).succeeds()
    assert len(program.stderr.splitlines()) == 1, program.stderr
