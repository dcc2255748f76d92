"""The folder of environments: which are whole, which are in use, and which can go.

- An environment is whole once it has a file called `ready`, whose time is that of its last use.
- Whatever runs from one holds a shared lock on that file, through an inherited descriptor.
- Only the holder of the folder's own lock makes or removes one.
"""

import contextlib
import fcntl
import os
import pathlib
import shutil
import time
from collections.abc import Iterator

from pathways_plugin.link.install.host import console

_KEPT = 2  # The old environments kept beside a new one. With CUDA, each takes gigabytes.
_KEPT_SECONDS = 30 * 86400


def folder() -> pathlib.Path:
    base = os.environ.get("XDG_CACHE_HOME", "")
    base = base if os.path.isabs(base) else os.path.expanduser("~/.cache")
    return pathlib.Path(base, "pathways", "environments")


def use(environment: pathlib.Path) -> bool:
    """If it is whole, keeps it from being removed while this process or an heir of it lives."""
    ready = environment / "ready"
    try:
        descriptor = os.open(ready, os.O_RDONLY)
    except FileNotFoundError:
        return False
    fcntl.flock(descriptor, fcntl.LOCK_SH)
    # It may have been removed before we had the lock, or have lost the Python that it links to.
    if not all((environment / name).exists() for name in ("ready", "bin/python", "bin/pathways")):
        os.close(descriptor)
        return False
    os.set_inheritable(descriptor, True)
    with contextlib.suppress(OSError):
        os.utime(ready)
    return True


@contextlib.contextmanager
def locked() -> "Iterator[None]":
    """Installers inherit the lock, so one that outlives us is waited for too."""
    folder().mkdir(mode=0o700, parents=True, exist_ok=True)
    with open(folder() / "lock", "a") as lock:
        if not _try_lock(lock.fileno()):
            console.say(f"waiting for another run, which is installing in {folder()}")
            while not _try_lock(lock.fileno()):
                time.sleep(0.1)
        os.set_inheritable(lock.fileno(), True)
        yield
        fcntl.flock(lock, fcntl.LOCK_UN)


@contextlib.contextmanager
def making(environment: pathlib.Path) -> "Iterator[None]":
    if environment.exists() and not _remove(environment):
        raise console.Refusal(
            f"{environment} is damaged, and a server still runs from it. End that server, or "
            "remove the folder."
        )
    environment.mkdir()
    try:
        yield
        (environment / "ready").touch()
    except BaseException:
        try:
            shutil.rmtree(environment, ignore_errors=True)
        finally:  # The client may go, which interrupts us once.
            shutil.rmtree(environment, ignore_errors=True)
        raise


def clear_old() -> None:
    used = {path: _last_use(path) for path in folder().glob("jax-*")}
    for rank, path in enumerate(sorted(used, key=used.__getitem__, reverse=True)):
        if (rank >= _KEPT or time.time() - used[path] > _KEPT_SECONDS) and _remove(path):
            console.say(f"removed the {'old' if used[path] else 'unfinished'} environment {path}")


def _last_use(environment: pathlib.Path) -> float:
    try:
        return (environment / "ready").stat().st_mtime
    except OSError:
        return 0


def _remove(environment: pathlib.Path) -> bool:
    """Removes an environment unless it is in use, and gives whether it did."""
    with contextlib.suppress(FileNotFoundError), open(environment / "ready", "r+") as ready:
        if not _try_lock(ready.fileno()):
            return False
        os.unlink(ready.name)
    shutil.rmtree(environment, ignore_errors=True)
    return True


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
