"""Finds the environment that suits this client and this host, or has it made."""

import contextlib
import os
import pathlib
import re
import shutil
import tempfile
import time
from typing import Any

from pathways_plugin.link.install.host import build, cache, console, cuda, ready, watch

_KEPT = 2  # The old environments kept beside a new one. With CUDA, each takes gigabytes.


def find_or_make(request: "dict[str, Any]", why: str) -> str:
    extra = cuda.jax_build()
    # Hosts of different kinds may share a home folder.
    name = f"jax-{request['jax']}-{extra}-{os.uname().machine}-{request['digest']}"
    try:
        environment = cache.find(name, ready.folder()) or _make(name, request, extra, why)
    except (OSError, build.Failure) as error:
        raise _explain(error, extra) from None
    with contextlib.suppress(OSError):
        (environment / ready.note(request["stamp"])).touch()
    return str(environment)


def _make(name: str, request: "dict[str, Any]", extra: str, why: str) -> pathlib.Path:
    with watch.watching_client(), cache.locked(ready.folder()) as has_locks:
        found = cache.find(name, ready.folder())
        if found:
            return found
        console.say(why)
        cache.clear_old(has_locks, ready.folder(), _KEPT)
        start, jax = time.monotonic(), f"jax[{extra}]=={request['jax']}"
        with cache.making(name, ready.folder()) as environment:
            console.say(
                f"installing this client's pathways-plugin and {jax} on {console.HOST}, in "
                f"{environment} (PATHWAYS_SSH_INSTALL=0 turns this off)"
            )
            # /tmp may be small or read-only, so it serves only where uv could take no lock.
            scratch = tempfile.mkdtemp(prefix="uv-", dir=str(environment) if has_locks else None)
            try:
                build.fill(environment, pathlib.Path(scratch), jax, request)
            finally:
                shutil.rmtree(scratch, ignore_errors=True)
        ready.use(str(environment))
    console.say(f"installed in {time.monotonic() - start:.0f} s; later runs will reuse it")
    return environment


def _explain(error: "OSError | build.Failure", extra: str) -> console.Refusal:
    folder, output = pathlib.Path(ready.folder()), getattr(error, "output", str(error))
    elsewhere = "set XDG_CACHE_HOME there to a folder on another disk."
    if re.search("No space left on device|[Qq]uota exceeded", output):
        existing = next(path for path in (folder, *folder.parents) if path.exists())
        free, needed = shutil.disk_usage(existing).free / 1e9, 1 if extra == "cpu" else 8
        return console.Refusal(
            f"The disk or your quota is full: {folder} has {free:.1f} GB free, and installing "
            f"takes about {needed} GB. Make room, or {elsewhere}"
        )
    if "Could not acquire lock" in output:
        return console.Refusal(
            f"uv needs file locks, which neither {folder} nor {tempfile.gettempdir()} has. Set "
            f"TMPDIR there to a folder on a local disk, or {elsewhere}"
        )
    if isinstance(error, OSError):
        return console.Refusal(f"It cannot use {folder}: {error}. Correct that, or {elsewhere}")
    return error
