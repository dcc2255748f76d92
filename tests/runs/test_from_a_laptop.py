"""Through a real sshd and a 40 ms link, between machines that share no files."""

import json
import re
import shlex
import shutil
import signal

import numpy as np
import pytest
import safetensors.numpy
from lab import contents, files_of, publish, write
from processes import PATHWAYS, REPOSITORY, TRAIN, is_gone, wait_until
from sshd import own_servers

pytestmark = [pytest.mark.slow, pytest.mark.any_server, pytest.mark.any_jax]

ONE_DEVICE = {"JAX_PLATFORMS": "cpu"}
GATE = "until [ -e ~/go ]; do sleep 0.1; done"


def test_training_goes_on_without_the_laptop(launch, box, tmp_path):
    shutil.copytree(REPOSITORY / "examples", project := box.laptop / "digits")
    until = "python train.py --checkpoints out --epochs"
    train = f"{until} 2; {GATE}; {until} 4"
    number = (
        box.pathways("run", "--detach", "--", "sh", "-c", train, folder=project)
        .succeeds()
        .stdout.strip()
    )
    watcher = box.pathways("logs", number, "--follow")
    assert watcher.read_line().startswith("training")
    box.network.cut_or_mend()
    for process in (*watcher.children(), watcher.popen):
        process.kill()
    shutil.rmtree(project)
    (box.home / "go").touch()
    wait_until((box.home / "pathways-projects/digits/out/4").exists, 120)
    box.network.cut_or_mend()

    upgraded = {"PATHWAYS_SSH_COMMAND": f"env ANOTHER=1 {shlex.join(PATHWAYS)}"}
    shown = box.pathways("logs", number, "--follow", **upgraded).succeeds().stdout
    plain = [TRAIN, "--checkpoints", tmp_path / "plain", "--epochs"]
    assert shown == "".join(
        launch.script(*plain, n, **ONE_DEVICE).succeeds().stdout for n in (2, 4)
    )
    box.pathways("cp", "pathways://pathways-projects/digits/out", "out", **upgraded).succeeds()
    resumed = launch.script(TRAIN, "--checkpoints", box.laptop / "out", "--epochs", 5, **ONE_DEVICE)
    assert resumed.succeeds().stdout == launch.script(*plain, 5, **ONE_DEVICE).succeeds().stdout
    assert len(own_servers(box.sshd)) == 2


def test_a_run_outlasts_a_break_and_its_client_and_another_server_ends_it(box):
    code = """
        import jax, os, time
        from jax.experimental.colocated_python import colocated_python
        print(jax.device_count())
        x = jax.device_put(0, jax.devices()[0])
        colocated_python(lambda x: (print("from the devices\\n" * 50_000), x)[1])(x)
        while not os.path.exists(os.path.expanduser("~/go")): time.sleep(0.1)
        print("after"); time.sleep(100)
    """
    write(box.laptop, {"x.py": code})
    run = box.pathways("run", "--", "python", "x.py", JAX_NUM_CPU_DEVICES=3)
    assert run.read_line() == "3"
    wait_until(lambda: run.stderr.count("from the devices") == 50_000)
    box.network.reset_connections()
    (box.home / "go").touch()
    assert run.read_line() == "after"
    run.popen.send_signal(signal.SIGHUP)
    run.wait()
    upgraded = {"PATHWAYS_SSH_COMMAND": f"env ANOTHER=1 {shlex.join(PATHWAYS)}"}
    (report,) = json.loads(box.pathways("status", "--json", **upgraded).succeeds().stdout)["runs"]
    assert report["state"] == "running"
    assert "Ended run" in box.pathways("kill", report["number"], **upgraded).succeeds().stdout


def test_an_own_server_stays_for_its_run_and_no_longer(launch, start_sshd, tmp_path):
    sshd = start_sshd()
    (tmp_path / "project").mkdir()
    client = {**sshd.client, "JAX_BACKEND_TARGET": "ssh://GpuBox", "target": None}
    run = [
        "env",
        "-C",
        "project",
        *PATHWAYS,
        "run",
        "--detach",
        "--",
        "sh",
        "-c",
        f"{GATE}; echo done",
    ]
    number = launch.command(*run, **client).succeeds().stdout.strip()
    (server,) = own_servers(sshd)[:1]
    launch.pathways("status", **client).succeeds()
    (tmp_path / "box/go").touch()
    wait_until(lambda: is_gone(server))
    logs = launch.pathways("logs", number, "--follow", **client).succeeds()
    assert (logs.stdout, logs.stderr) == ("done\n", "")


def test_colocated_python_gets_the_projects_modules_and_packages(box, tmp_path):
    for version in "12":
        publish(tmp_path / "index", "apple", version)
    write(box.home, {".config/pip/pip.conf": f"[global]\nno-index=1\nfind-links={tmp_path}/index"})
    write(box.home, {"number": "100"})
    write(box.laptop / "site-packages", files_of("apple", "1"))
    own = "def add(x):\n import apple, lazy\n return x + int(apple.version) + lazy.read() + {}"
    main = f"""
        import importlib, jax, pathlib, own
        from jax.experimental.colocated_python import colocated_python
        x = jax.device_put(0, jax.devices()[0])
        print(colocated_python(own.add)(x))
        pathlib.Path(own.__file__).write_text({own.format(2000)!r})
        pathlib.Path("fresh.py").write_text("n = 1")
        print(colocated_python(lambda x: own.add(x) + __import__("fresh").n)(x))
        print(colocated_python(importlib.reload(own).add)(x))
    """
    lazy = "import os\ndef read(): return int(open(os.path.expanduser('~/number')).read())"
    files = {
        "main.py": main,
        "own.py": own.format(10),
        "lazy.py": lazy,
        "requirements.txt": "apple",
    }
    write(box.laptop / "project", files)
    write(box.laptop, {"venv/bin/tool": "import sys; sys.path[0] = '.'; import main"})
    settings = {"folder": box.laptop / "project", "PYTHONPATH": box.laptop / "site-packages"}
    program = box.python("../venv/bin/tool", **settings).succeeds()
    assert program.stdout == "111\n112\n2101\n"
    wait_until(lambda: not list(box.home.glob(".cache/pathways/colocated/*")))


def test_colocated_python_in_the_home_folder_sends_only_its_modules(box):
    main = """
        import jax, own
        from jax.experimental.colocated_python import colocated_python
        print(colocated_python(own.count)(jax.device_put(0, jax.devices()[0])))
    """
    own = """
        import os
        def count(x): return x + len(set(os.listdir(os.path.dirname(__file__))) - {"__pycache__"})
    """
    write(box.laptop, {"main.py": main, "own.py": own, ".ssh/id_ed25519": "secret"})
    program = box.python("main.py", HOME=box.laptop).succeeds()
    assert (program.stdout, "only the modules" in program.stderr) == ("1\n", True)


@pytest.mark.timeout(600)
def test_the_guide_as_written(box):
    shutil.copytree(REPOSITORY / "examples", box.laptop / "clone/examples")
    weights = safetensors.numpy.save({"dense": np.ones((4, 4), "f")})
    write(box.laptop, {"weights/model.safetensors": weights, "data/.keep": ""})
    np.save(box.laptop / "data/0.npy", np.full((8, 2), 0.25))
    blocks = re.findall(
        r"```(sh|python)\n(.*?)```", (REPOSITORY / "docs/guide.md").read_text(), re.S
    )
    steps = [code if kind == "sh" else f"python <<'END'\n{code}END\n" for kind, code in blocks]
    unset = {"JAX_PLATFORMS": None, "JAX_BACKEND_TARGET": None}
    shown = (
        box.command("bash", "-ec", "".join(steps), folder=box.laptop / "clone", **unset)
        .succeeds()
        .stdout
    )
    for expected in (
        "{'dense': ",
        "0.npy\n",
        "shape (8, 2), mean 0.250",
        "exited with 0",
        "epoch  5",
    ):
        assert expected in shown
    assert shown.count("epoch  3") == 2  # One resumed run, and the overnight one.
    assert (box.home / "checkpoints/first/3").is_dir()
    assert contents(box.laptop / "out") == contents(box.home / "pathways-projects/digits/out") != {}


def test_the_main_steps_are_in_the_readme_and_the_help(launch):
    steps = re.findall(
        r"^  (\S.*?)(?:  |$)",
        launch.pathways("--help").succeeds().stdout.partition("a day's work")[2],
        re.M,
    )
    readme = (REPOSITORY / "README.md").read_text()
    assert len(steps) > 5 and [step for step in steps if step not in readme] == []
