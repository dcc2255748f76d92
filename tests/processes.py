"""Real servers and real client programs, as processes that end with the test that started them."""

import atexit
import contextlib
import functools
import json
import os
import pathlib
import re
import select
import socket
import subprocess
import sys
import tempfile
import textwrap
import time
import urllib.request

import fork_server
import grpc
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from pathways_plugin.common import address, credentials
from pathways_plugin.protocol import extensions, messages

REPOSITORY = pathlib.Path(__file__).parent.parent
TRAIN = REPOSITORY / "examples/train.py"
PATHWAYS = [sys.executable, "-P", "-m", "pathways_plugin"]
PATIENCE_SECONDS = 90
_OURS = ("JAX_", "XLA_", "PATHWAYS_", "IFRT_", "TF_CPP_", "ENABLE_PATHWAYS")
OFFLINE = {"NO_GCE_CHECK": "true", "AWS_EC2_METADATA_DISABLED": "true"}
OFFLINE |= {f"GCE_METADATA_{name}": "127.0.0.1:9" for name in ("HOST", "ROOT", "IP")}
# So that a server goes even if pytest is killed.
_END_WITH_STDIN = """import os, threading
threading.Thread(target=lambda: os.read(0, 1) or os._exit(0), daemon=True).start()"""
_PRELUDE = """\
import os, sys, time, jax, jax.numpy as jnp, numpy as np
def sharded(values, devices=None):
    mesh = jax.sharding.Mesh(devices or jax.devices(), "x")
    return jax.device_put(values, jax.NamedSharding(mesh, jax.P("x")))
"""


def environment(**variables):
    """Without the developer's own settings or GPUs, and with no cloud metadata server to ask."""
    clean = {name: value for name, value in os.environ.items() if not name.startswith(_OURS)}
    given = {name: str(value) for name, value in variables.items() if value is not None}
    # OpenBLAS's threads spin as numpy loads. Without bytecode, each process would compile it all.
    quick = {"OPENBLAS_NUM_THREADS": "1", "PYTHONDONTWRITEBYTECODE": "", "PYTHONUNBUFFERED": "1"}
    return {**clean, **OFFLINE, **quick, "CUDA_VISIBLE_DEVICES": "", **given}


def imitation_gpus(file, words):
    """The variables for a server of such GPUs. See imitation_gpus/jax_plugins/imitation.py."""
    file.write_text(words)
    path = [REPOSITORY / "tests/imitation_gpus", *filter(None, [os.environ.get("PYTHONPATH")])]
    return {
        "PYTHONPATH": os.pathsep.join(map(str, path)),
        "IMITATION_GPUS": file,
        "CUDA_VISIBLE_DEVICES": ",".join(map(str, range(len(words.split())))),
    }


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still waiting after {seconds} s"
        time.sleep(0.05)
    return result


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as sock:
        return sock.getsockname()[1]


def fetch(request):
    """Like `urlopen`, but past any HTTP proxy."""
    return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request)


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def peak_memory(pid):
    status = pathlib.Path(f"/proc/{pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024


def reset_peak_memory(pid):
    """Gives what the process has now."""
    pathlib.Path(f"/proc/{pid}/clear_refs").write_text("5")
    return peak_memory(pid)


def ask(process, question, *arguments):
    """psutil's list, or an empty one: any process may end between being found and being asked."""
    try:
        return getattr(process, question)(*arguments)
    except psutil.NoSuchProcess:
        return []


def private_folders(processes):
    """The temporary folders of ours that their command lines name, but for the one that all of a
    user's servers on an ssh host share."""
    commands = " ".join(word for process in processes for word in ask(process, "cmdline"))
    return set(re.findall(r"/[\w/.-]*/pathways-(?!ssh-)[\w-]+", commands))


@contextlib.contextmanager
def refused(code, text):
    with pytest.raises(grpc.RpcError) as caught:
        yield
    assert (caught.value.code().name, text in caught.value.details()) == (code, True), caught.value


@functools.cache
def _fork_server(role):
    """Programs and servers have one each, so that an address in one means nothing in the other."""
    server = fork_server.ForkServer(environment())
    atexit.register(server.close)
    return server


class Process:
    def __init__(self, command, cwd, fork=False, **variables):
        """With `fork`, a command that runs this Python skips importing JAX. See fork_server.py."""
        self._stderr = tempfile.TemporaryFile("a+")  # noqa: SIM115
        command, env = list(map(str, command)), environment(**variables)
        if fork and command[0] == sys.executable and all(map(fork_server.can_set, variables)):
            self.popen = _fork_server(type(self)).start(command[1:], cwd, env, self._stderr)
        else:
            self.popen = subprocess.Popen(
                command,
                cwd=cwd,
                env=env,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._stderr,
                bufsize=0,
                start_new_session=True,
            )
        self.pid = self.popen.pid
        self.stdout = None

    @property
    def stderr(self):
        return os.pread(self._stderr.fileno(), 2**24, 0).decode(errors="replace")

    def read_line(self):
        assert select.select([self.popen.stdout], [], [], PATIENCE_SECONDS)[0], self.stderr
        line = self.popen.stdout.readline().decode()
        assert line, f"it ended with:\n{self.stderr}"
        return line.rstrip("\n")

    def resume(self):
        """For a program that is waiting in input()."""
        self.popen.stdin.write(b"\n")

    def wait(self):
        self.stdout = self.popen.communicate(timeout=PATIENCE_SECONDS)[0].decode()
        return self.popen.returncode

    def succeeds(self):
        assert self.wait() == 0, self.stdout + self.stderr
        return self

    def fails(self):
        assert self.wait() != 0, self.stdout
        return self

    def children(self):
        return psutil.Process(self.pid).children(recursive=True)

    def close(self):
        if self.popen.poll() is None:
            children = self.children()
            self.popen.kill()
            self.popen.wait()
            with contextlib.suppress(AssertionError):  # They remove their files as they end.
                wait_until(lambda: all(map(is_gone, children)), seconds=2)
            for child in children:
                with contextlib.suppress(psutil.NoSuchProcess):
                    child.kill()
        self.popen.stdin.close()
        self.popen.stdout.close()
        self._stderr.close()


class Server(Process):
    def wait_until_ready(self):
        name, _, target = self.read_line().partition("=")
        assert name == "JAX_BACKEND_TARGET"
        return self.find(target)

    def find(self, target):
        self.target, self.address = target, target.partition("://")[2]
        listener = address.parse_target(self.address, "")
        self.found = (
            credentials.find(listener) if hasattr(listener, "port") else credentials.Found()
        )
        self.token = self.found.token
        self.bearer = [("authorization", f"Bearer {self.token}")] if self.token else []
        return self

    def wait(self):
        self.popen.wait(PATIENCE_SECONDS)  # Before its standard input is closed.
        return super().wait()

    def channel(self):
        options = [("grpc.enable_http_proxy", 0), ("grpc.max_receive_message_length", -1)]
        if certificate := self.found.certificate_file:
            trust = grpc.ssl_channel_credentials(pathlib.Path(certificate).read_bytes())
            return grpc.secure_channel(self.address, trust, options)
        return grpc.insecure_channel(self.address, options)

    def status(self):
        with self.channel() as channel:
            reply = channel.unary_unary(extensions.STATUS_METHOD)(
                b"", PATIENCE_SECONDS, self.bearer
            )
        return json.loads(messages.StatusReport.FromString(reply).json)

    def metrics_url(self):
        """The server needs `--metrics-port`."""
        return self.stderr.partition("metrics at ")[2].split()[0]

    def metrics(self):
        with fetch(
            urllib.request.Request(self.metrics_url(), headers=dict(self.bearer))
        ) as response:
            families = text_string_to_metric_families(response.read().decode())
            return [sample for family in families for sample in family.samples]

    def states(self):
        return [worker["state"] for worker in self.status()["workers"]]

    def memory(self):
        processes = [psutil.Process(self.pid), *self.children()]
        return sum(info.rss for process in processes if (info := ask(process, "memory_info")))

    def device_processes(self):
        """A fork server's children, oldest first."""
        forks = {
            p.pid: p for p in self.children() if "worker.fork_server" in " ".join(ask(p, "cmdline"))
        }
        found = [p for p in forks.values() if ask(p, "ppid") in list(forks)]
        return sorted(found, key=psutil.Process.create_time)


class Launcher:
    def __init__(self, folder):
        self._folder = folder
        self._started = []
        self.at_close = contextlib.ExitStack()

    def command(self, *command, kind=Process, **variables):
        self._started.append(kind(command, self._folder, **variables))
        return self._started[-1]

    def pathways(self, *arguments, **variables):
        return self.command(*PATHWAYS, *arguments, **variables)

    def server(self, *arguments, listen="127.0.0.1:0", **settings):
        return self._serve("--listen", listen, *arguments, **settings).wait_until_ready()

    def _serve(self, *arguments, setup="", under=(), fork=True, **variables):
        """`setup` is Python that runs in the server's own process first. To reach the devices, it
        needs --single-process."""
        main = f"{_END_WITH_STDIN}\n{textwrap.dedent(setup)}\nimport pathways_plugin.__main__"
        command = [*under, sys.executable, "-P", "-c", main, "serve", *arguments]
        return self.command(*command, kind=Server, fork=fork, **variables)

    def head(self, *arguments, listen=None, under=()):
        """One that is still waiting for its workers."""
        listen = listen or f"127.0.0.1:{free_port()}"
        head = self._serve("--listen", listen, *arguments, under=under)
        wait_until(lambda: "Waiting for" in head.stderr or head.popen.poll())
        return head.find(f"grpc://{listen}")

    def worker(self, head, *arguments, under=(), **variables):
        command = [*under, *PATHWAYS, "worker", "--head", head.target, *arguments]
        return self.command(*command, **{"PATHWAYS_TOKEN": head.token, **variables})

    def script(self, path, *arguments, target=None, under=(), **variables):
        variables = {"JAX_PLATFORMS": "proxy", "JAX_BACKEND_TARGET": target, **variables}
        return self.command(*under, sys.executable, path, *arguments, **variables)

    def program(self, code, name=None, fork=True, **settings):
        """Runs `code` after `_PRELUDE`. With no `target`, it starts an embedded server."""
        path = self._folder / f"{name or f'program_{len(self._started)}'}.py"
        path.write_text(_PRELUDE + textwrap.dedent(code))
        return self.script(path, fork=fork, **settings)

    def close(self):
        for process in reversed(self._started):
            process.close()
        self.at_close.close()
