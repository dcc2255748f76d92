import os
import pathlib
import signal
import stat
import tempfile
import textwrap

import pytest
from processes import ask, is_gone, wait_until

WAIT = "jax.devices(); print('ready'); input()"


def server_of(program):
    (server,) = [p for p in program.children() if "embedded" in " ".join(ask(p, "cmdline"))]
    return server, pathlib.Path(server.cmdline()[-2])


@pytest.mark.parametrize(
    ("code", "variables"),
    [
        ("", {"JAX_NUM_CPU_DEVICES": 3}),
        ("", {"XLA_FLAGS": "--xla_force_host_platform_device_count=3"}),
        ("jax.config.update('jax_num_cpu_devices', 3)", {"JAX_NUM_CPU_DEVICES": 2}),
    ],
)
def test_it_has_the_devices_asked_for_and_says_so_once(launch, code, variables):
    program = launch.program(f"{code}\nprint(jax.device_count(), jnp.add(1, 2))", **variables)
    assert program.succeeds().stdout == "3 3\n"
    (line,) = program.stderr.splitlines()
    assert line.startswith("pathways: using 3 cpu devices of an embedded server")


@pytest.mark.parametrize("ending", ["exit", "SIGKILL", "SIGKILL with a fork alive"])
def test_it_is_private_and_goes_with_its_parent(launch, ending):
    fork = "jax.devices(); os.fork() or (os.read(0, 1), os._exit(0))\n" if "fork" in ending else ""
    program = launch.program(fork + WAIT)
    assert program.read_line() == "ready"
    server, folder = server_of(program)
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    assert not server.net_connections("inet")
    if ending == "exit":
        program.resume()
    else:
        os.kill(program.pid, signal.SIGKILL)
    program.popen.wait()
    wait_until(lambda: is_gone(server) and not folder.exists(), seconds=15)


def test_it_survives_ctrl_c_and_the_thread_that_started_it(launch):
    program = launch.program("""
        import threading
        thread = threading.Thread(target=jax.devices)
        thread.start(); thread.join()
        try:
            print("ready"); time.sleep(60)
        except KeyboardInterrupt:
            time.sleep(0.5)
            print(jnp.add(1, 2))
    """)
    assert program.read_line() == "ready"
    os.killpg(program.pid, signal.SIGINT)
    assert program.succeeds().stdout == "3\n"


@pytest.mark.parametrize("name", ["Mixed Case 100%?#é", "Long" * 40])
def test_awkward_temporary_folders(launch, name):
    with tempfile.TemporaryDirectory(prefix=name, dir="/tmp") as folder:
        assert launch.program("print(jnp.add(1, 2))", TMPDIR=folder).succeeds().stdout == "3\n"
        wait_until(lambda: not os.listdir(folder), seconds=15)


def test_the_programs_own_settings_and_files_do_not_confuse_it(launch, tmp_path):
    (tmp_path / "absl.py").write_text("raise ImportError('the server imported from its folder')")
    program = launch.program(
        "print(jax.device_get(jax.device_put(np.float32('nan'))))",
        JAX_TRANSFER_GUARD="disallow",
        JAX_PLATFORM_NAME="proxy",
        JAX_PLATFORMS="proxy,cpu",
    )
    assert program.succeeds().stdout == "nan\n"


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"XLA_FLAGS": "--xla_no_such_flag"}, "Unknown flag in XLA_FLAGS: --xla_no_such_flag"),
        ({"PATHWAYS_PRELOAD": "no_such"}, "No module named 'no_such'"),
    ],
)
def test_a_failure_to_start_is_raised_with_the_servers_words(launch, variables, message):
    code = "try: jax.devices()\nexcept RuntimeError as error: print(error)"
    program = launch.program(code, **variables).succeeds()
    assert "The embedded server could not start" in program.stdout
    assert message in program.stdout
    assert not list(pathlib.Path(tempfile.gettempdir()).glob(f"pathways-{program.pid}-*"))


def test_it_keeps_compiled_programs_where_plain_jax_would(launch, tmp_path):
    code = """
        import json, subprocess, sys, psutil, jax.numpy as jnp
        print(jnp.sin(0.0))
        socket = psutil.Process().children()[0].cmdline()[-2] + "/socket"
        status = [sys.executable, "-m", "pathways_plugin", "status", "unix:" + socket, "--json"]
        print(json.loads(subprocess.check_output(status))["compilations"])
    """
    script = tmp_path / "script.py"  # The same file each time: its path is part of the program.
    script.write_text(textwrap.dedent(code))
    for counts in ({"hits": 0, "misses": 1}, {"hits": 1, "misses": 0}):
        program = launch.script(script, JAX_COMPILATION_CACHE_DIR=tmp_path / "cache").succeeds()
        assert program.stdout == f"0.0\n{counts}\n"
        assert len(program.stderr.splitlines()) == 1, program.stderr


def test_a_killed_server_gives_an_error_and_leaves_no_files(launch):
    program = launch.program("jnp.sin(1.0); " + WAIT + "; print(jnp.add(1, 2))")
    program.read_line()
    server, folder = server_of(program)
    server.kill()
    wait_until(lambda: is_gone(server))
    program.resume()
    after_the_traceback = program.fails().stderr.partition("JaxRuntimeError: UNAVAILABLE")[2]
    assert after_the_traceback and "Failed to destroy" not in after_the_traceback
    assert not folder.exists()


def test_child_processes_share_it_unless_they_ask_for_other_devices(launch):
    program = launch.program("""
        import multiprocessing, subprocess, psutil

        def look(_):
            return jax.device_count(), int(jnp.add(1, 2)), len(psutil.Process().children())

        if __name__ == "__main__":
            jax.config.update("jax_num_cpu_devices", 3)
            with multiprocessing.get_context("spawn").Pool(1) as started_before_jax:
                jax.devices()
                print(started_before_jax.map(look, [0]))
            count = [sys.executable, "-c", "import jax; print(jax.device_count())"]
            subprocess.run(count)
            subprocess.run(count, env={**os.environ, "JAX_NUM_CPU_DEVICES": "2"})
    """).succeeds()
    assert program.stdout == "[(3, 3, 0)]\n3\n2\n"
    assert program.stderr.count("pathways: using") == 2
