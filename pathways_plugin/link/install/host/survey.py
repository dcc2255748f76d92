"""Finds the host's programs, and asks them what they are."""

import contextlib
import os
import pathlib
import re
import shlex
import shutil
import subprocess
import tempfile

_ANSWER_SECONDS = 30
# A shell that is not interactive often lacks these on its path.
_MORE_FOLDERS = "~/.local/bin", "~/.cargo/bin", "/usr/lib/wsl/lib"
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


def search_path() -> str:
    return os.pathsep.join([*os.get_exec_path(), *map(os.path.expanduser, _MORE_FOLDERS)])


def find(program: str) -> "str | None":
    found = shutil.which(program, path=search_path())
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
