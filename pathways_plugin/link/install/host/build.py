"""Fills an environment with uv or pip, shows their progress, and explains their failures."""

import contextlib
import os
import pathlib
import re
import shutil
import signal
import ssl
import subprocess

from pathways_plugin.link.install.host import console, get_pip, survey

# uv reads none of pip's settings, so it would go past the index that these name, or not get there.
_INDEX_SETTINGS = {"index-url", "extra-index-url", "no-index", "find-links", "cert", "proxy"}
_PROGRESS = r"(Downloading|Using cached) (?!\S*\.metadata)(\S*/)?(\S+).* \(([\d.]+ ?[MG]i?B)\)"
_NO_INDEX = (
    "Retrying|Could not fetch URL|Failed to fetch|Max retries exceeded|timed out|versions: none"
)
FULL_DISK = "No space left on device|[Qq]uota exceeded"
_QUOTED_LINES = 8
# An older pip has no --python.
_HAS_PIP = "import pip; print(int(pip.__version__.split('.')[0]) >= 23 or '')"


class Failure(console.Refusal):
    """A step's failure, with all that it printed."""

    output = ""


def fill(
    environment: pathlib.Path,
    python: str,
    requirements: "list[str]",
    wheel_name: str,
    wheel: bytes,
) -> None:
    """`python` is a path, or a version that uv is to fetch."""
    scratch, own_python = environment / "tmp", str(environment / "bin/python")
    scratch.mkdir()  # /tmp may be too small, and whatever is here goes with a failed environment.
    (scratch / wheel_name).write_bytes(wheel)
    wanted = [f"./{wheel_name}", *requirements]
    uv = survey.find("uv")
    if os.path.isabs(python):
        _run("venv", [python, "-Im", "venv", "--without-pip", str(environment)], scratch)
    else:
        command = [str(uv), "venv", "--allow-existing", "--python", python, str(environment)]
        _run("uv", command, scratch, f"Install Python {python} there, which uv could not fetch.")
    if uv and _INDEX_SETTINGS.isdisjoint(get_pip.settings()):
        _run("uv", [uv, "pip", "install", "--python", own_python, *wanted], scratch)
    else:
        pip = [*_pip(own_python, scratch), "install", "--no-user", "--no-input"]
        pip += ["--no-compile", "--prefer-binary", "--disable-pip-version-check"]
        _run("pip", [*pip, "--progress-bar=off", *wanted], scratch)
    console.say("  checking it")
    check = [own_python, "-Ic", "import jax, pathways_plugin.cli.serve"]
    _run("Importing what was installed", check, scratch, "Check that JAX supports that host.")
    shutil.rmtree(scratch)


def _pip(python: str, scratch: pathlib.Path) -> "list[str]":
    """The command that runs pip for the environment that `python` belongs to."""
    base = os.path.realpath(python)
    if survey.ask(base, "-Ic", _HAS_PIP):
        return [base, "-Im", "pip", "--python", python]
    if survey.ask(python, "-Im", "ensurepip", "--version"):
        _run("ensurepip", [python, "-Im", "ensurepip"], scratch)
        return [python, "-Im", "pip"]
    return [python, "-I", f"{get_pip.fetch(scratch)}/pip"]  # Python can run the wheel as it is.


def _run(what: str, command: "list[str]", scratch: pathlib.Path, advice: str = "") -> None:
    lines, env = [], {**os.environ, "TMPDIR": str(scratch), "NO_COLOR": "1", "PYTHONPATH": ""}
    authorities = ssl.get_default_verify_paths().cafile
    if authorities:  # By itself uv trusts only public ones, and so no company's proxy.
        env["SSL_CERT_FILE"] = authorities
    with subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        cwd=scratch,
        env=env,
        close_fds=False,  # It holds the cache's lock with us.
        start_new_session=True,
    ) as process:
        try:
            for line in process.stdout or ():
                lines.append(line.decode(errors="replace").rstrip())
                _show(lines[-1].strip())
            process.wait()
        except BaseException:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            raise
    if process.returncode:
        output = "\n".join(lines)
        if not advice and re.search(_NO_INDEX, output):
            advice = (
                "No package index supplied what it needs. Check that host's network and proxy, "
                f"or name an index in {what}'s configuration there."
            )
        advice = advice or f"{what} says above what stopped the installation."
        quoted = "".join(f"  {line}\n" for line in lines[-_QUOTED_LINES:] if line)
        failure = Failure(f"{what} failed with status {process.returncode}:\n{quoted}{advice}")
        failure.output = output
        raise failure


def _show(line: str) -> None:
    """Only downloads of a megabyte or more, and the step after them."""
    download = re.match(_PROGRESS, line)
    if download:
        console.say("  {} {} ({})".format(download.group(1).lower(), *download.group(3, 4)))
    elif line.startswith("Installing collected packages"):
        console.say(f"  unpacking {line.count(',') + 1} packages")
    elif "Retrying" in line:
        console.say("  the package index is not answering; trying again")
