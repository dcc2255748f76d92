"""`pathways slurm`. The slow tests share one real Slurm, and run one after another."""

import contextlib
import os
import pathlib
import re
import shutil
import signal
import sys
import textwrap

import processes
import psutil
import pytest
import slurm
from processes import REPOSITORY, ask, wait_until

pytestmark = pytest.mark.any_jax

PRELUDE = """\
import os, signal, sys, time, jax, numpy as np
def spread():
    mesh = jax.sharding.Mesh(jax.devices(), "x")
    return jax.device_put(np.arange(4), jax.NamedSharding(mesh, jax.P("x")))
def total():
    return int(spread().sum())
def wait_for(name):
    while not os.path.exists(name): time.sleep(0.05)
"""
# For --preload, which a device process imports as it joins a job.
TELL_SECRETS = """
import inspect
for frame in inspect.stack():
    if form := frame.frame.f_locals.get("form"):
        with open({file!r}, "a") as file:
            print(form.secret, form.process_key, frame.frame.f_locals["options"].token, file=file)
"""


class Job:
    def __init__(self, cluster, folder, code, *options, flags=None):
        """It runs the example's script, unless there are `flags` for `pathways slurm`."""
        self._cluster, self.folder = cluster, folder
        folder.mkdir()
        (folder / "main.py").write_text(PRELUDE + textwrap.dedent(code))
        script = (REPOSITORY / "examples/slurm.sbatch").read_text()
        script = re.sub("#SBATCH --gpus.*\n", "", script)
        (folder / "job").write_text(script.replace("slurm --", f"slurm {flags or ''} --"))
        self.id = cluster.run(
            *("sbatch", "--parsable", "--nodes=2", f"--chdir={folder}", "--output=log", *options),
            *(folder / "job", "main.py"),
            PATH=f"{pathlib.Path(sys.executable).parent}:{os.environ['PATH']}",
            JAX_PLATFORMS="cpu",
        )
        assert self.id.isdigit(), self.id

    @property
    def log(self):
        return path.read_text() if (path := self.folder / "log").exists() else ""

    def says(self, text):
        with contextlib.suppress(AssertionError):
            wait_until(lambda: text in self.log, processes.PATIENCE_SECONDS)
        assert text in self.log, self.log

    def processes(self, node):
        def is_ours(process):
            return dict(ask(process, "environ")).get("SLURM_JOB_ID") == self.id

        return list(filter(is_ours, self._cluster.nodes[node].children()))

    def end(self):
        """Gives its state and exit status."""

        def result():
            text = self._cluster.run("scontrol", "show", "job", self.id)
            state, status = re.search(r"JobState=(\w+).*ExitCode=(\d+)", text, re.S).groups()
            return state not in ("PENDING", "RUNNING", "COMPLETING") and (state, int(status))

        ending = wait_until(result, processes.PATIENCE_SECONDS)
        wait_until(lambda: not any(map(self.processes, slurm.NODES)))
        return ending


@pytest.fixture(scope="module")
def real_slurm(tmp_path_factory):
    if not slurm.is_available():
        pytest.skip("needs root, iproute2, munge and Slurm")
    folder = tmp_path_factory.mktemp("slurm")
    with contextlib.closing(processes.Launcher(folder)) as launcher:
        yield slurm.Slurm(launcher, folder)


@pytest.fixture
def submit(real_slurm, tmp_path):
    jobs = []

    def submit(*arguments, **settings):
        jobs.append(Job(real_slurm, tmp_path / str(len(jobs)), *arguments, **settings))
        return jobs[-1]

    yield submit
    for job in jobs:  # Or a failed test would keep the nodes.
        for process in [p for node in slurm.NODES for p in job.processes(node)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("tcpdump"), reason="needs tcpdump")
def test_a_jobs_traffic_holds_no_token_secret_or_pickle(real_slurm, submit, launch, tmp_path):
    capture = tmp_path / "capture"
    tcpdump = launch.command(
        *real_slurm.hub,
        "tcpdump",
        "-i",
        "lan",
        "--immediate-mode",
        "-U",
        "-Z",
        "root",
        "-w",
        capture,
    )
    wait_until(lambda: "listening on" in tcpdump.stderr)
    (tmp_path / "tell.py").write_text(TELL_SECRETS.format(file=str(tmp_path / "secrets")))
    job = submit(
        """
        import subprocess
        from pathways_plugin.common import address, credentials
        head = address.parse_target(os.environ["JAX_BACKEND_TARGET"], "").address
        print("token:", credentials.find(head).token, total())
        marked = jax.device_put(np.frombuffer(b"an array's bytes", np.uint8), jax.devices()[0])
        assert bytes(np.asarray(jax.device_put(marked, jax.devices()[1]))) == b"an array's bytes"
        subprocess.run(["srun", "--overlap", "true"], check=True)
        """,
        f"--export=ALL,PYTHONPATH={tmp_path}",
        flags="--serve-flags=--preload=tell",
    )
    assert job.end() == ("COMPLETED", 0), job.log
    tcpdump.popen.terminate()
    tcpdump.wait()
    traffic = capture.read_bytes()
    hidden = {re.search(r"token: (\S+) 6", job.log)[1], *(tmp_path / "secrets").read_text().split()}
    assert len(hidden) == 5  # The job's token and secret, the workers' token, and two keys.
    assert [secret for secret in hidden if secret.encode() in traffic] == []
    assert not re.search(
        rb"\x80[\x04\x05]\x95.{4}\0{4}", traffic, re.DOTALL
    )  # How a pickle starts.
    # The capture has what does travel in the clear: Slurm's calls, and arrays between workers.
    assert b"SLURM_JOB_ID=" in traffic and b"an array's bytes" in traffic


@pytest.mark.slow
def test_a_worker_has_all_its_nodes_gpus_and_cpus_whatever_a_task_has(submit):
    options = "--ntasks-per-node=2", "--gpus-per-task=1", "--cpus-per-task=1"
    job = submit('print("ready", flush=True); wait_for("go")', *options)
    job.says("ready")
    for node in slurm.NODES:
        (worker,) = [p for p in job.processes(node) if "worker" in ask(p, "cmdline")]
        assert worker.environ()["CUDA_VISIBLE_DEVICES"] == "0,1"
        assert worker.environ()["SLURM_CPUS_ON_NODE"] == "2"
    (job.folder / "go").touch()
    assert job.end() == ("COMPLETED", 0), job.log


@pytest.mark.slow
def test_a_killed_worker_is_replaced_while_a_second_job_shares_the_nodes(submit):
    first = submit("""
        print("before:", total(), flush=True)
        witness = jax.device_put(np.arange(4), jax.devices()[1]).block_until_ready()
        print("ready to lose one", flush=True)
        wait_for("killed")
        try: print("still there:", np.asarray(witness + 1))
        except jax.errors.JaxRuntimeError as error: assert "DATA_LOSS" in str(error)
        while True:
            try: print("after:", total()); break
            except jax.errors.JaxRuntimeError: time.sleep(0.2)
    """)
    second = submit("""
        print("devices:", jax.device_count(), total(), flush=True)
        wait_for("go")
        print("undisturbed:", total())
    """)
    first.says("ready to lose one")
    second.says("devices: 2 6")
    (worker,) = [p for p in first.processes("n2") if "worker" in ask(p, "cmdline")]
    worker.kill()
    first.says("is lost")
    (first.folder / "killed").touch()
    assert first.end() == ("COMPLETED", 0), first.log
    assert "after: 6" in first.log and "still there" not in first.log
    (second.folder / "go").touch()
    assert second.end() == ("COMPLETED", 0), second.log
    assert "undisturbed: 6" in second.log
    assert f"on {slurm.NODES['n1']}:" in second.log
    assert not re.search("(?i)error|lost|gone|again|cancel|kill|traceback", second.log), second.log


@pytest.mark.slow
def test_a_warned_and_then_cancelled_program_can_save(submit, real_slurm):
    job = submit("""
        import orbax.checkpoint as ocp
        got = []
        for number in (signal.SIGUSR1, signal.SIGTERM):
            signal.signal(number, lambda n, _: got.append(signal.Signals(n).name))
        state = spread()
        print("training", flush=True)
        while len(got) < 1: time.sleep(0.05)
        print("warned", flush=True)
        while len(got) < 2: time.sleep(0.05)
        time.sleep(2)  # For a second SIGTERM, if one were to come.
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(os.path.abspath("saved"), {"state": state})
        print("saved after", got, total(), flush=True)
    """)
    job.says("training")
    real_slurm.run("scancel", "--batch", "--signal=USR1", job.id)
    job.says("warned")
    real_slurm.run("scancel", job.id)
    assert job.end() == ("CANCELLED", 0), job.log
    assert "saved after ['SIGUSR1', 'SIGTERM'] 6" in job.log, job.log
    assert (job.folder / "saved/_CHECKPOINT_METADATA").exists()


@pytest.mark.slow
def test_a_worker_that_cannot_start_fails_the_job(submit):
    job = submit("print('it ran')", flags="--worker-flags='--preload no_such_module'")
    assert job.end() == ("FAILED", 1), job.log
    assert "no_such_module" in job.log and "could not start" in job.log and "it ran" not in job.log


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["true"], "not a Slurm job"),
        (["train.py"], "no command 'train.py'"),
        (["--serve-flags=--listen=x:1", "true"], "cannot have --listen"),
        (["--worker-flags=--cpu-devices 0", "true"], "In --worker-flags: argument --cpu-devices"),
    ],
)
def test_bad_use_starts_nothing(launch, arguments, message):
    command = launch.pathways("slurm", *arguments, SLURM_JOB_NODELIST="").fails()
    assert message in command.stderr and "Traceback" not in command.stderr


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_the_program_gets_a_signal_once_and_gives_its_status(launch, send):
    program = """if True:
        import signal, sys
        signal.pthread_sigmask(signal.SIG_BLOCK, both := [signal.SIGTERM, signal.SIGUSR1])
        print(flush=True)
        while signal.sigwait(both) == signal.SIGUSR1: print("USR1", flush=True)
        sys.exit(7)"""
    code = f"""if True:
        import os, sys
        from pathways_plugin.deploy import program
        sys.exit(program.run([sys.executable, "-c", {program!r}], os.environ))"""
    launcher = launch.command(sys.executable, "-c", code)
    launcher.read_line()
    wait_until(lambda: len(launcher.children()) == 2)
    send(launcher.pid, signal.SIGUSR1)
    assert launcher.read_line() == "USR1"
    os.kill(launcher.pid, signal.SIGTERM)
    assert (launcher.wait(), launcher.stdout) == (7, "")
