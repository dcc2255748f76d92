"""Finds out what the host has: a `pathways`, Pythons, uv and an NVIDIA driver."""

import contextlib
import os
import pathlib
import re
import shlex
import shutil
import subprocess
import sys
import tempfile

from pathways_plugin.link.install.host import console

_ANSWER_SECONDS = 30
# A shell that is not interactive often lacks these on its path.
_MORE_FOLDERS = "~/.local/bin", "~/.cargo/bin", "/usr/lib/wsl/lib"
_NEWER_PYTHONS = 4  # How many versions past the client's to look for.
_DRIVER_FILE = "/proc/driver/nvidia/version"
_PRINT_VERSIONS = """
import atexit, sys
@atexit.register
def report():
    if "pathways_plugin" in sys.modules:
        import importlib.metadata
        print("has jax", importlib.metadata.version("jax"), end="")
        from pathways_plugin.protocol.extensions import PROTOCOL
        print(" and protocol", PROTOCOL)
"""


def find(program: str) -> "str | None":
    folders = [*os.get_exec_path(), *map(os.path.expanduser, _MORE_FOLDERS)]
    found = shutil.which(program, path=os.pathsep.join(folders))
    return found and os.path.abspath(found)


def ask(*command: str, **variables: str) -> str:
    """A command's output, or nothing if it fails."""
    quiet, env = subprocess.DEVNULL, {**os.environ, **variables}
    try:
        output = subprocess.check_output(
            command, stdin=quiet, stderr=quiet, cwd="/", env=env, timeout=_ANSWER_SECONDS
        )
    except (OSError, subprocess.SubprocessError):
        return ""
    return os.fsdecode(output).strip()


def versions_of(pathways: str) -> "str | None":
    """Its versions, as in "jax 0.12.2 and protocol 2". None if it is broken, or not ours."""
    python = _interpreter(pathways)
    if python:
        answer = ask(*python, "-c", f"import pathways_plugin{_PRINT_VERSIONS}")
    else:
        answer = _ask_wrapper(pathways)
    found = re.search(r"has (jax \d[\w.]*)( and protocol \d+)?", answer)
    if found:
        return found.group(1) + (found.group(2) or " and protocol 1")
    return "unknown versions" if "usage: pathways" in answer else None


def _ask_wrapper(pathways: str) -> str:
    """Asks through a wrapper such as pyenv's shim, whose Python will import `sitecustomize`."""
    with contextlib.suppress(OSError), tempfile.TemporaryDirectory() as folder:
        pathlib.Path(folder, "sitecustomize.py").write_text(_PRINT_VERSIONS)
        folders = filter(None, [folder, os.environ.get("PYTHONPATH")])
        return ask(pathways, "--help", PYTHONPATH=os.pathsep.join(folders))
    return ask(pathways, "--help")


def _interpreter(script: str) -> "list[str]":
    """A script's Python. pip puts a path that is long or has spaces on the second line."""
    with contextlib.suppress(OSError, ValueError), open(script, "rb") as file:
        head = os.fsdecode(file.read(4096))
        found = re.match(r"#!/bin/sh\n'''exec' (.*) \"\$0\"|#!(.*python.*)", head)
        if found:
            return shlex.split(found.group(1) or found.group(2))
    return []


def python(wanted: int, oldest: int) -> "tuple[int, str] | None":
    """The minor version and the path of the Python that is nearest to the client's."""
    uv = find("uv")
    for minor in sorted(range(oldest, wanted + _NEWER_PYTHONS + 1), key=lambda m: abs(m - wanted)):
        if minor == sys.version_info.minor:
            return minor, sys.executable
        path = find(f"python3.{minor}")
        # pyenv has shims that fail for versions that are not selected.
        path = path and ask(path, "-Ic", "import sys; print(sys.executable)")
        path = path or (uv and ask(uv, "python", "find", "--system", f"3.{minor}"))
        if path:
            return minor, path
    return None


def jax_build() -> str:
    """`cpu`, or JAX's extra for the newest CUDA that the driver and all the GPUs support."""
    smi = find("nvidia-smi")
    report = smi and ask(smi, "--query-gpu=driver_version,compute_cap", "--format=csv,noheader")
    gpus = re.findall(r"^(\d+)\.[\d.]+, (\d+\.\d+)", report or "", re.MULTILINE)
    if not gpus:
        with contextlib.suppress(OSError), open(_DRIVER_FILE) as file:
            gpus = [(major, "0") for major in re.findall(r" (\d{3,})\.\d+", file.readline())]
    if not gpus:
        return "cpu"
    driver = int(gpus[0][0])
    if driver >= 580 and all(float(capability) >= 7.5 for _, capability in gpus):
        return "cuda13"
    if driver >= 525:
        return "cuda12"
    console.say(f"using no GPU: the NVIDIA driver is release {driver}, and JAX needs 525 or later")
    return "cpu"
