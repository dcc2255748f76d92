"""Chooses a `pathways`, installs one if need be, and becomes it."""

import os
import pathlib
import re
import shutil
import signal
import socket
import sys
import time
from typing import Any

from pathways_plugin.link.install.host import build, cache, console, survey

_HOST = socket.gethostname()
_BY_HAND = "You can also install it there yourself, and name it in PATHWAYS_SSH_COMMAND."


def main(request: "dict[str, Any]") -> None:
    try:
        program = _choose(request)
    except console.Refusal as refusal:
        lack = f"{_HOST} has no working `pathways` on its path, and none could be installed."
        console.tell_client(refusal=f"{lack} {refusal}\n{_BY_HAND}")
        sys.exit(1)
    # In a plain locale, Python 3.6 takes paths for ASCII.
    console.tell_client(program=os.fsencode(program).decode(errors="surrogateescape"))
    arguments = [argument.encode(errors="surrogateescape") for argument in request["arguments"]]
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    os.execv(program, [program, *arguments])


def _choose(request: "dict[str, Any]") -> str:
    found = shutil.which("pathways")
    found = found and os.path.abspath(found)
    has = found and survey.versions_of(found)
    wanted = f"jax {request['jax']} and protocol {request['protocol']}"
    if found and has == wanted:
        return found
    try:
        return str(_environment(request, found, has) / "bin/pathways")
    except console.Refusal as refusal:
        if not found or not has:
            raise
        details, _, reason = str(refusal).rpartition("\n")
        console.say(details)
        console.say(f"using {found} on {_HOST}, though it has {has}, not {wanted}. {reason}")
        return found


def _environment(request: "dict[str, Any]", found: "str | None", has: "str | None") -> pathlib.Path:
    if request["off"]:
        raise console.Refusal(f"{request['off']} to have it installed.")
    minor, python = _python(request)
    extra = survey.jax_build()
    # Hosts of different kinds may share a home folder.
    name = f"jax-{request['jax']}-{extra}-py3.{minor}-{os.uname().machine}-{request['digest']}"
    environment = cache.folder() / name
    try:
        if cache.use(environment):
            return environment
        wheel = console.receive_wheel()
        with console.watching_client(), cache.locked():
            if cache.use(environment):
                return environment
            if found:
                console.say(f"{found} on {_HOST} " + (f"has {has}" if has else "does not work"))
            cache.clear_old()
            wanted = f"jax[{extra}]=={request['jax']}"
            console.say(
                f"installing this client's pathways-plugin and {wanted} for Python 3.{minor} on "
                f"{_HOST}, in {environment} (PATHWAYS_SSH_INSTALL=0 turns this off)"
            )
            start, requirements = time.monotonic(), [wanted, *request["requirements"]]
            with cache.making(environment):
                build.fill(environment, python, requirements, request["wheel"], wheel)
            cache.use(environment)
        console.say(f"installed in {time.monotonic() - start:.0f} s; later runs will reuse it")
        if minor != request["python"]:
            console.say(f"colocated Python will need Python 3.{request['python']} on {_HOST}")
        return environment
    except (OSError, build.Failure) as error:
        raise _explain(error, extra) from None


def _python(request: "dict[str, Any]") -> "tuple[int, str]":
    wanted, oldest = request["python"], request["oldest_python"]
    found = survey.python(wanted, oldest)
    if found:
        return found
    if survey.find("uv"):
        return wanted, f"3.{wanted}"
    raise console.Refusal(
        f"Its Python is {sys.version.split()[0]}, which is too old: this client, with jax "
        f"{request['jax']}, needs 3.{oldest} or later. Put python3.{wanted} on the path there, or "
        "uv, which can fetch it. An older JAX here may also do."
    )


def _explain(error: "OSError | build.Failure", extra: str) -> console.Refusal:
    folder = cache.folder()
    elsewhere = "set XDG_CACHE_HOME there to a folder on another disk."
    if re.search(build.FULL_DISK, getattr(error, "output", str(error))):
        existing = next(path for path in (folder, *folder.parents) if path.exists())
        free, needed = shutil.disk_usage(existing).free / 1e9, 1 if extra == "cpu" else 8
        return console.Refusal(
            f"The disk or your quota is full: {folder} has {free:.1f} GB free, and installing "
            f"takes about {needed} GB. Make room, or {elsewhere}"
        )
    if isinstance(error, OSError):
        return console.Refusal(f"It cannot use {folder}: {error}. Correct that, or {elsewhere}")
    return error
