"""The processes that a benchmark starts."""

import contextlib
import json
import os
import pathlib
import secrets
import signal
import subprocess
import sys
import tempfile

HERE = pathlib.Path(__file__).parent
DEVICES = 4
PLAIN = ""  # As JAX_PLATFORMS: whatever JAX picks, which is what our servers pick too.
TOKEN = secrets.token_hex()
_CACHES = tempfile.TemporaryDirectory()
os.environ.setdefault("HF_HOME", os.path.expanduser("~/.cache/huggingface"))  # Models do last.


def environment(platform, target="", share=1, devices=""):
    settings = {"JAX_PLATFORMS": platform, "JAX_BACKEND_TARGET": target}
    settings |= {
        "XDG_CACHE_HOME": tempfile.mkdtemp(dir=_CACHES.name),  # A new server has compiled nothing.
        "PATHWAYS_TOKEN": TOKEN,
        "PATHWAYS_SHARE": str(share),
        "PATHWAYS_DEVICES": str(devices),
    }
    sharing = {"JAX_NUM_CPU_DEVICES": str(DEVICES), "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    return {**os.environ, **settings, **sharing}


@contextlib.contextmanager
def listening(*command):
    """Gives the process, with the `target` that it printed."""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
    with subprocess.Popen([sys.executable, *command], env=environment(PLAIN), **options) as process:
        try:
            process.target = process.stdout.readline().strip().partition("=")[2]
            if not process.target:
                sys.exit(f"{command} did not start.")
            yield process
        finally:
            process.terminate()


def server(*program, flags=()):
    program = program or ["-m", "pathways_plugin"]
    return listening(*program, "serve", "--listen", "127.0.0.1:0", *flags)


class Driver:
    """Stopped between its turns, so that an idle client's threads cost the others nothing."""

    def __init__(self, name, *settings):
        self.name = name
        self._process = subprocess.Popen(
            [sys.executable, HERE / "driver.py", *name.split()],
            env=environment(*settings),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def measure(self, workload, arguments, count):
        self.begin(workload, arguments, count)
        return self.result()

    def begin(self, workload, arguments, count):
        self._process.send_signal(signal.SIGCONT)
        with contextlib.suppress(BrokenPipeError):  # `result` says so.
            print(json.dumps([workload, arguments, count]), file=self._process.stdin, flush=True)

    def result(self):
        if not (line := self._process.stdout.readline()):
            sys.exit(f"The contender {self.name!r} ended with status {self._process.wait()}.")
        if not self.name.startswith(("ray", "multi")):  # Their peers would take them for dead.
            self._process.send_signal(signal.SIGSTOP)
        return float(line)

    def close(self):
        self._process.send_signal(signal.SIGCONT)
        self._process.communicate()
