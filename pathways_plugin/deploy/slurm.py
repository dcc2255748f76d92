"""A cluster on a Slurm job: the head on this node, and one `srun` with a task on every node.

slurm_node.py is that task, and describes what it and this module say to each other.
"""

import contextlib
import ipaddress
import re
import select
import signal
import socket
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence

from pathways_plugin.cluster.head.membership import check_slices
from pathways_plugin.common import child_process, config
from pathways_plugin.common.address import TlsTarget
from pathways_plugin.common.errors import SetupError
from pathways_plugin.common.logs import logger
from pathways_plugin.deploy import sealing, slurm_node
from pathways_plugin.deploy.head_process import HeadProcess

_SRUN = (
    "srun",
    "--job-name=pathways",
    "--ntasks-per-node=1",
    *("--whole", "--cpu-bind=none"),  # A worker has all that the job has on its node,
    "--overlap",  # and yet the program can start steps of its own.
    *("--no-kill", "--kill-on-bad-exit=0", "--wait=0"),  # One node's end is not the others'.
    *("--export=ALL", "--mpi=none", "--input=all"),
)
# What a job asks for each of its tasks. srun would give a worker just one task's share of its node.
_FOR_EACH_TASK = re.compile(r"(SLURM|SRUN)_(\w+_PER_TASK|NTASKS_PER_\w+|(TRES|GPU|MEM)_BIND\w*)")
_POLL_SECONDS = 0.2
_SCONTROL_SECONDS = 60.0
_STOP_SECONDS = 20.0


@contextlib.contextmanager
def cluster(
    host: str | None,
    slices: int,
    serve_flags: Sequence[str],
    worker_flags: Sequence[str],
    environment: Mapping[str, str],
) -> Iterator[TlsTarget]:
    """Gives the target, once every worker is ready."""
    nodes, patience = _node_addresses(), config.connection_timeout()
    check_slices(count := len(nodes), slices)
    shape = ["--workers", str(count), "--slices", str(slices)]
    with contextlib.ExitStack() as on_exit:
        with _blocked(slurm_node.JOB_SIGNALS):  # The head inherits that.
            head = HeadProcess(host or _own_address(nodes), [*shape, *serve_flags], environment)
            on_exit.callback(head.stop)
        task = [*child_process.python_command("deploy.slurm_node"), "--head", head.target]
        size = f"--nodes={count}", f"--ntasks={count}", *_all_gpus(environment)
        srun = subprocess.Popen(
            [*_SRUN, *size, *task, *worker_flags],
            env={  # srun sends this to each node unencrypted.
                name: value
                for name, value in environment.items()
                if name != config.TOKEN and not _FOR_EACH_TASK.fullmatch(name)
            },
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            start_new_session=True,  # Ctrl-C is for the program.
        )
        on_exit.callback(_stop_workers, srun)
        _wait_for_workers(head, srun, environment[config.TOKEN], patience)
        yield TlsTarget(head.address)
        head.is_muted = True  # It would report the workers that we now stop as lost.


def _all_gpus(environment: Mapping[str, str]) -> list[str]:
    """srun's flag for a job with --gpus-per-task, which the controller applies to each step too."""
    each = re.search(r"\d+$", environment.get("SLURM_GPUS_PER_TASK", ""))
    tasks = re.match(r"\d+", environment.get("SLURM_TASKS_PER_NODE", ""))
    if not (each and tasks):
        return []
    return [
        f"--gpus-per-node={environment.get('SLURM_GPUS_ON_NODE') or int(each[0]) * int(tasks[0])}"
    ]


def _node_addresses() -> list[str]:
    """The name or address by which Slurm itself reaches each of the job's nodes."""
    if not (nodes := config.slurm_nodes()):
        raise SetupError(
            "This is not a Slurm job: SLURM_JOB_NODELIST is unset. Run it in a script that you "
            "give to sbatch, or under salloc."
        )
    command = ["scontrol", "--all", "--oneliner", "show", "node", nodes]
    try:
        done = subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=_SCONTROL_SECONDS
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise SetupError(f"Cannot ask scontrol about the nodes {nodes}: {error}") from None
    found = re.findall(r"^NodeName=.*? NodeAddr=(\S+)", done.stdout, re.MULTILINE)
    if done.returncode or not found:
        said = (done.stderr or done.stdout).strip()
        raise SetupError(f"scontrol does not describe the nodes {nodes}. It said: {said}")
    return found


def _own_address(nodes: Sequence[str]) -> str:
    """Ours on the way to another node. Our name will not do: Debian resolves it to loopback."""
    problem = None
    for node in nodes:
        try:
            family, kind, _, _, theirs = socket.getaddrinfo(node, 9, type=socket.SOCK_DGRAM)[0]
            with socket.socket(family, kind) as route:
                route.connect(theirs)  # For UDP this only looks the route up.
                own: str = route.getsockname()[0]
        except OSError as error:
            problem = f"Found no route to the node {node}: {error}. Give --address."
            continue
        if not ipaddress.ip_address(own).is_loopback:
            return own
    if problem:
        raise SetupError(problem)
    return "127.0.0.1"  # The job has only this machine.


@contextlib.contextmanager
def _blocked(signals: Sequence[signal.Signals]) -> Iterator[None]:
    before = signal.pthread_sigmask(signal.SIG_BLOCK, signals)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _wait_for_workers(
    head: HeadProcess, srun: "subprocess.Popen[bytes]", token: str, patience: float
) -> None:
    assert srun.stdin and srun.stdout
    deadline = time.monotonic() + patience
    while time.monotonic() < deadline:
        if head.is_ready(_POLL_SECONDS):
            return
        while select.select([srun.stdout], [], [], 0)[0]:
            if not (line := srun.stdout.readline().decode(errors="replace")):
                raise SetupError("srun could not start the workers. Its own message is above.")
            if key := line.partition(slurm_node.WANTS_TOKEN)[2].strip():
                with contextlib.suppress(BrokenPipeError):  # The end of its output comes next.
                    srun.stdin.write(f"{key} {sealing.seal(token, key)}\n".encode())
            if node := line.partition(slurm_node.WORKER_EXITED)[2].strip():
                raise SetupError(f"The worker on {node} could not start. Its own message is above.")
    raise SetupError(
        f"The workers were not all ready in {patience:g} s. If they are only slow, raise "
        f"{config.CONNECTION_TIMEOUT}. If they cannot reach {head.address}, give --address."
    )


def _stop_workers(srun: "subprocess.Popen[bytes]") -> None:
    """Waits for srun, or Slurm would log that it had to cancel the step."""
    assert srun.stdin
    srun.stdin.close()
    try:
        srun.wait(_STOP_SECONDS)
    except subprocess.TimeoutExpired:
        logger.warning("some nodes did not stop in %g s; leaving them to Slurm", _STOP_SECONDS)
        srun.terminate()
