"""`pathways run`, `logs`, `status` and `kill`, on a server that has users."""

import json
import os
import pty
import signal
import subprocess
import sys
import termios

import lab
import processes
import psutil
import pytest
from processes import PATHWAYS, is_gone, wait_until

from pathways_plugin.runs import log, records

pytestmark = [pytest.mark.any_server, pytest.mark.any_jax]

WAITS = "import os, time; print(os.getpid()); time.sleep(100)"


def first_line(laptop, number):
    return wait_until(lambda: laptop.pathways("logs", number).succeeds().stdout).split()[0]


def test_arguments_output_and_status_are_exact(laptop):
    words = ["", "a b", "--", "--detach", "$HOME; `x` '\"\\", "é\n", os.fsdecode(b"\xff"), "*"]
    code = "import os, sys; print(ascii(sys.argv[1:])); os.write(2, b'to 2'); sys.exit(7)"
    run = laptop.run("python", "-c", code, *words)
    assert (run.wait(), run.stdout, run.stderr.endswith("\nto 2")) == (7, f"{words!a}\n", True)
    ((number, report),) = [pair for pair in laptop.runs().items() if code in pair[1]["command"]]
    assert (report["state"], report["exit_status"]) == ("exited", 7)
    again = laptop.pathways("logs", number, "--follow")
    assert (again.wait(), again.stdout, again.stderr) == (7, run.stdout, "to 2")
    assert "exited with 7" in laptop.pathways("status").succeeds().stdout


def test_binary_output_arrives_whole(laptop):
    laptop.write(
        {"x.py": "import random, sys; sys.stdout.buffer.write(random.Random(0).randbytes(2**25))"}
    )
    run = laptop.run("python", "x.py")
    expected = subprocess.check_output([sys.executable, laptop.folder / "x.py"])
    assert run.popen.communicate(timeout=60)[0] == expected


@pytest.mark.parametrize(
    ("words", "status", "said"),
    [
        (["--", "sh", "-c", "kill -KILL $$"], 137, "run"),
        (["--", "no-such"], 127, "cannot run 'no-such'"),
        (["python", "train.py"], 1, "after `--`"),
        (["--env", "UNSET_HERE", "--", "true"], 1, "not set"),
        (["--env", "PATHWAYS_TOKEN", "--", "true"], 1, "never sent"),
        (["--with", "a b", "--", "true"], 1, "no requirement"),
    ],
)
def test_failures(laptop, words, status, said):
    run = laptop.pathways("run", *words)
    assert (run.wait(), said in run.stderr, "Traceback" in run.stderr) == (status, True, False)


def test_only_settings_and_named_variables_go(laptop):
    flags = "--env", "NAMED", "--env", "GIVEN=a=b"
    own = {"NAMED": "1", "OTHER": "2", "JAX_ENABLE_X64": "1", "PATHWAYS_DEVICES": "1"}
    own |= {"PATHWAYS_PROFILING_AUTH_TOKEN": "secret", "JAX_COMPILATION_CACHE_DIR": "/here"}
    code = "import json, os; print(json.dumps(dict(os.environ)))"
    run = laptop.pathways("run", *flags, "--", "python", "-c", code, **own).succeeds()
    seen = json.loads(run.stdout)
    assert {name: seen[name] for name in (*own, "GIVEN", "XLA_FLAGS") if name in seen} == {
        "NAMED": "1",
        "GIVEN": "a=b",
        "JAX_ENABLE_X64": "1",
        "PATHWAYS_DEVICES": "1",
    }
    assert laptop.token not in run.stdout


def test_output_comes_as_it_is_printed_and_ctrl_c_reaches_the_program(laptop):
    code = "import time\ntry: print('up'); time.sleep(100)"
    code += "\nexcept KeyboardInterrupt: print('saved'); exit(3)"
    run = laptop.run("python", "-c", code)
    assert run.read_line() == "up"
    run.popen.send_signal(signal.SIGINT)
    assert (run.wait(), run.stdout) == (3, "saved\n")


def test_a_terminal_here_is_one_there(laptop):
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (30, 111))
    code = "import os; print(os.get_terminal_size(2).columns, end='\\r50%\\r100%\\n')"
    settings = {"JAX_BACKEND_TARGET": laptop.server.target, "PATHWAYS_TOKEN": laptop.token}
    with open(ours, "rb", buffering=0) as screen, open(theirs, "wb") as terminal:
        subprocess.run(
            [*PATHWAYS, "run", "--", "python", "-c", code],
            stdout=terminal,
            stderr=terminal,
            cwd=laptop.folder,
            env=processes.environment(**settings),
            check=True,
        )
        shown = b""
        while b"100%\r\n" not in shown:
            shown += screen.read(4096)
    assert shown.endswith(b"\n111\r50%\r100%\r\n")


def test_a_kill_lets_it_save_and_ends_its_descendants(laptop):
    laptop.write(
        {
            "x.py": f"""
                import signal, subprocess, time
                signal.signal(15, lambda *_: (time.sleep(1), open("saved", "w"), exit(5)))
                subprocess.run(["sh", "-c", "setsid python -c '{WAITS}' &"])
                time.sleep(100)
            """
        }
    )
    number = laptop.detach("sh", "-c", "python x.py; true")
    orphan = psutil.Process(int(first_line(laptop, number)))
    assert laptop.pathways("kill", number).succeeds().stdout == f"Ended run {number}.\n"
    assert is_gone(orphan) and (laptop.there / "saved").exists()
    assert laptop.runs()[number]["state"] == "killed"
    assert "has ended already" in laptop.pathways("kill", number).fails().stderr


@pytest.mark.slow
def test_a_kill_ends_what_ignores_it(laptop):
    number = laptop.detach(
        "python", "-c", f"import signal; signal.signal(15, signal.SIG_IGN); {WAITS}"
    )
    program = psutil.Process(int(first_line(laptop, number)))
    laptop.pathways("kill", number).succeeds()
    assert is_gone(program) and laptop.runs()[number]["exit_status"] == 137


def test_a_run_whose_supervisor_is_killed_is_lost(laptop):
    number = laptop.detach("python", "-c", WAITS)
    (program := psutil.Process(int(first_line(laptop, number)))).parent().kill()
    assert "left no exit status" in laptop.pathways("logs", number, "-f").fails().stderr
    wait_until(lambda: is_gone(program))
    laptop.write({"edited": ""})
    assert laptop.run("pwd").succeeds().stdout == f"{laptop.there}\n"


@pytest.mark.slow
def test_a_run_is_its_owners(launch, laptop, tmp_path):
    ann, bob = laptop.add_user(launch, tmp_path), laptop.add_user(launch, tmp_path)
    number = ann.detach("python", "-c", f"import jax; jax.devices(); {WAITS}")
    program = psutil.Process(int(first_line(ann, number)))
    assert ann.name in [session["user"] for session in laptop.server.status()["sessions"]]
    assert program.cwd() == str(ann.home / "pathways-projects" / ann.folder.name)
    for command in ("logs", "kill"):
        assert "Only its owner" in bob.pathways(command, number).fails().stderr
    assert (number in bob.runs(), number in laptop.runs()) == (False, True)
    assert first_line(laptop, number) == str(program.pid)
    assert "may not" in ann.run("pathways", "token", "list").fails().stderr
    laptop.pathways("token", "revoke", ann.name).succeeds()
    wait_until(lambda: is_gone(program))


@pytest.mark.slow
def test_with_a_single_process_one_runs_folder_reaches_no_other(launch, tmp_path):
    server = lab.start(launch, tmp_path, "--allow-python", "--single-process")
    ann, bob = (lab.Laptop(launch, server, tmp_path) for _ in range(2))
    code = "import jax; from jax.experimental.colocated_python import colocated_python as there"
    code += "; print(there(lambda x: x)(jax.device_put(1, jax.devices()[0])))"
    ann.write({"anns.py": code})
    ann.run("python", "anns.py").succeeds()
    assert "No module named 'anns'" in bob.run("python", "-c", "import anns").fails().stderr


@pytest.mark.slow
def test_ctrl_c_gets_the_terminal_back_from_a_frozen_server(launch, tmp_path):
    laptop = lab.Laptop(launch, server := lab.start(launch, tmp_path, "--allow-python"), tmp_path)
    program = psutil.Process(int((run := laptop.run("python", "-c", WAITS)).read_line()))
    os.kill(server.pid, signal.SIGSTOP)
    wait_until(lambda: run.popen.send_signal(signal.SIGINT) or run.popen.poll())
    assert "does not answer" in run.stderr
    os.kill(server.pid, signal.SIGKILL)
    wait_until(lambda: is_gone(program))


def test_it_needs_allow_python(launch, vacant_server, tmp_path):
    (tmp_path / "x").mkdir()
    run = launch.command("env", "-C", "x", *PATHWAYS, "run", vacant_server.target, "--", "true")
    assert "--allow-python" in run.fails().stderr


@pytest.mark.slow
def test_a_stopping_server_lets_runs_save_and_the_next_has_their_logs(launch, tmp_path):
    listen = f"127.0.0.1:{processes.free_port()}"
    server = lab.start(launch, tmp_path, "--allow-python", listen=listen)
    laptop = lab.Laptop(launch, server, tmp_path)
    code = "import jax, signal; x = jax.numpy.ones(3)"
    code += "; signal.signal(15, lambda *_: exit(print(x.sum())))"
    number = laptop.detach("python", "-c", f"{code}; {WAITS}")
    first_line(laptop, number)
    server.popen.terminate()
    server.wait()
    (tmp_path / "home").rename(tmp_path / "old")
    lab.start(launch, tmp_path, "--allow-python", listen=listen)
    assert laptop.pathways("logs", number).succeeds().stdout.split()[1:] == ["3.0"]
    assert int(laptop.detach("true")) > int(number)


@pytest.mark.slow
def test_on_a_cluster_it_is_a_client_of_the_head(launch, tmp_path):
    server = lab.start(launch, tmp_path, "--allow-python", "--local-workers", 2)
    laptop = lab.Laptop(launch, server, tmp_path)
    main = """
        import jax, numpy as np, own
        from jax.experimental.colocated_python import colocated_python
        x = jax.device_put(np.ones(2), jax.NamedSharding(jax.make_mesh([2], ["x"]), jax.P("x")))
        print(jax.device_count(), colocated_python(own.scale)(x))
    """
    own = "def scale(x): return x * int(open('factor').read())"
    laptop.write({"main.py": main, "own.py": own, "factor": "3"})
    assert laptop.run("python", "main.py").succeeds().stdout == "2 [3. 3.]\n"


def test_a_long_log_keeps_its_start_and_its_end(tmp_path, monkeypatch):
    monkeypatch.setattr(log, "_FILE_BYTES", 100)
    writer = log.Writer(tmp_path)
    for number in range(1000):
        writer.write(log.STDOUT, b"%d\n" % number)
    writer._file.close()
    shown = list(log.read(tmp_path, lambda: True))
    numbers = [
        int(n) for descriptor, data in shown if descriptor == log.STDOUT for n in data.split()
    ]
    assert numbers[:3] == [0, 1, 2] and numbers[-100:] == list(range(900, 1000))
    assert [b"dropped" in data for descriptor, data in shown if descriptor == log.STDERR] == [True]
    assert log.size(tmp_path) < 16 * 110


def test_only_a_users_oldest_finished_runs_are_dropped(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "_KEPT_RUNS", 3)
    monkeypatch.setattr(records, "_KEPT_BYTES", 100)
    running = records.lineage.name_of(os.getpid())
    for number, owner in enumerate("abaaaaa", 1):
        records.begin(
            tmp_path / str(number), {"owner": owner, "supervisor": running * (number == 1)}
        )
    records.trim(tmp_path, "a")
    assert records.numbers(tmp_path) == [1, 2, 5, 6, 7]
    (tmp_path / "6/log.0").write_bytes(bytes(101))
    records.trim(tmp_path, "a")
    assert records.numbers(tmp_path) == [1, 2, 7]
