"""Fills an environment with uv, shows its progress, and explains its failures."""

import base64
import contextlib
import os
import pathlib
import re
import shutil
import signal
import subprocess
import sys
from typing import Any

from pathways_plugin.link.install.host import console, get_uv, pip_settings, survey

_NEWER_PYTHONS = 4  # How many versions past the client's to look for.
_QUOTED_LINES = 8
_ADVICE = (
    (
        "invalid peer certificate",
        "In pip's configuration there, set `cert` to the index's authority. If its certificate is "
        "self-signed, which uv refuses, set `trusted-host`.",
    ),
    (
        "Failed to fetch|Request failed|timed out|not found in the|no version of",
        "No package index supplied what it needs. Check that host's network and proxy, and each "
        "index in pip's configuration there.",
    ),
)
# The first two would bring in the host's packages. With the others, each start might compile
# every module again.
_UNSET = "PYTHONPATH", "PYTHONHOME", "PYTHONDONTWRITEBYTECODE", "PYTHONPYCACHEPREFIX"
_LAUNCHER = f"""#!/bin/sh
unset {" ".join(_UNSET)}
exec "${{0%/*}}/bin/pathways" "$@"
"""


class Failure(console.Refusal):
    """A step's failure, with all that it printed."""

    output = ""


def fill(
    environment: pathlib.Path, scratch: pathlib.Path, jax: str, request: "dict[str, Any]"
) -> None:
    """uv's cache goes in `scratch`, and a Python that it fetches in `environment`."""
    uv, variables, flags = prepare_uv(request, environment / "uv", scratch)
    python, own_python = _python(uv, environment, variables, request), f"{environment}/bin/python"
    run(
        "uv",
        [uv, "venv", "--no-project", "--allow-existing", "-p", python, str(environment)],
        variables,
    )

    (scratch / request["wheel_name"]).write_bytes(base64.b64decode(request["wheel"]))
    install = [uv, "pip", "install", "-p", own_python, "--no-build", *flags]
    run("uv", [*install, f"./{request['wheel_name']}", jax, *request["requirements"]], variables)

    console.say("  checking it")  # This also compiles the modules that a server needs.
    check = [own_python, "-Ic", "import jax, pathways_plugin.cli.serve"]
    run("Importing what was installed", check, variables, "Check that JAX supports that host.")
    with contextlib.suppress(FileNotFoundError):
        (environment / "uv").unlink()
    (environment / "pathways").write_text(_LAUNCHER)
    (environment / "pathways").chmod(0o755)


def prepare_uv(
    request: "dict[str, Any]", path: pathlib.Path, scratch: pathlib.Path
) -> "tuple[str, dict[str, str], list[str]]":
    """Gives uv, its variables, and flags for `uv pip install`. If it has to be fetched it goes to
    `path`, as /tmp may allow no programs."""
    settings = pip_settings.Settings(scratch)
    uv = get_uv.get(request, settings, path)
    variables = {name: value for name, value in os.environ.items() if name not in _UNSET}
    base = os.path.dirname(os.path.realpath(sys.executable))  # uv passes over a venv's Python.
    variables.update(settings.for_uv(), PATH=f"{survey.search_path()}:{base}", NO_COLOR="1")
    variables.update(TMPDIR=str(scratch), UV_CACHE_DIR=str(scratch / "cache"))
    # Any Python will do, whichever kind the user prefers for their own projects.
    variables.update(
        UV_PYTHON_PREFERENCE="managed", UV_MANAGED_PYTHON="0", UV_NO_MANAGED_PYTHON="0"
    )
    return uv, variables, ["--link-mode=hardlink"] + ["--no-index"] * settings.no_index


def _python(
    uv: str, environment: pathlib.Path, variables: "dict[str, str]", request: "dict[str, Any]"
) -> str:
    """The client's version, from the host or else through uv. Failing that, the nearest."""
    wanted, oldest = request["python"], request["oldest_python"]

    def find(minor: int) -> str:
        command = [uv, "python", "find", "--system", "--no-project", f"cpython@3.{minor}"]
        return survey.ask(*command, **variables)

    found = find(wanted)
    if found:
        return found
    console.say(f"  fetching Python 3.{wanted}")
    pythons = pathlib.Path(variables["TMPDIR"], "pythons")  # uv needs a lock there.
    advice = (
        f"It has no Python 3.{oldest} or later, which this client needs with jax {request['jax']}, "
        f"and uv could not fetch one. Put python3.{wanted} on the path there, or set "
        "UV_PYTHON_INSTALL_MIRROR there. An older JAX here may also do."
    )
    try:
        command = [uv, "python", "install", "--no-bin", "-i", str(pythons), f"cpython@3.{wanted}"]
        run("uv", command, variables, advice)
    except Failure:
        for minor in sorted(
            range(oldest, wanted + _NEWER_PYTHONS + 1), key=lambda m: abs(m - wanted)
        ):
            found = find(minor)
            if found:
                console.say(
                    f"  using Python 3.{minor}, since uv could not fetch 3.{wanted}. For colocated "
                    f"Python, put python3.{wanted} on the path there, and remove {environment}"
                )
                return found
        raise
    shutil.move(str(next(pythons.glob("cpython-*")).resolve()), str(environment / "python"))
    return f"{environment}/python/bin/python3.{wanted}"


def run(what: str, command: "list[str]", variables: "dict[str, str]", advice: str = "") -> None:
    lines = []
    with subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        cwd=variables["TMPDIR"],
        env=variables,
        close_fds=False,  # It holds the cache's lock with us.
        start_new_session=True,
    ) as process:
        try:
            for line in process.stdout or ():
                lines.append(pip_settings.without_logins(line.decode(errors="replace").rstrip()))
                if lines[-1].startswith("Downloading "):  # uv names only the large ones.
                    console.say(f"  d{lines[-1][1:]}")
            process.wait()
        except BaseException:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            raise
    if process.returncode:
        output = "\n".join(lines)
        words = " ".join(output.split())
        advice = advice or next((text for sign, text in _ADVICE if re.search(sign, words)), "")
        advice = advice or f"{what} says above what stopped the installation."
        quoted = "".join(f"  {line}\n" for line in lines[-_QUOTED_LINES:] if line)
        failure = Failure(f"{what} failed with status {process.returncode}:\n{quoted}{advice}")
        failure.output = output
        raise failure
