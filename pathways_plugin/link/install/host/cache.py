"""Makes and removes the folders of environments. ready.py says which are whole and in use.

Only the holder of their parent's lock does either. Some NFS mounts have no locks, so each
installation also has a folder of its own, and there only age tells that one is out of use.
"""

import contextlib
import fcntl
import os
import pathlib
import shutil
import tempfile
import time
from collections.abc import Iterator

from pathways_plugin.link.install.host import console, ready

_KEPT_SECONDS = 30 * 86400
_IN_USE_SECONDS = 7 * 86400  # How long a server is taken to run, where no lock can tell.


def find(name: str, folder: str) -> "pathlib.Path | None":
    """One that is ready, which this process then holds."""
    paths = sorted(pathlib.Path(folder).glob(f"{name}-*"))
    return next((path for path in paths if ready.use(str(path))), None)


@contextlib.contextmanager
def locked(folder: str) -> "Iterator[bool]":
    """Gives whether the disk has locks. uv inherits it, so one that outlives us is waited for."""
    os.makedirs(folder, mode=0o700, exist_ok=True)
    with open(f"{folder}/lock", "a") as lock:
        has_locks = True
        try:
            if not _try_lock(lock.fileno()):
                console.say(f"waiting for another run, which is installing in {folder}")
                while not _try_lock(lock.fileno()):
                    time.sleep(0.1)
        except OSError:
            has_locks = False
        os.set_inheritable(lock.fileno(), True)
        yield has_locks
        if has_locks:
            fcntl.flock(lock, fcntl.LOCK_UN)


@contextlib.contextmanager
def making(name: str, folder: str) -> "Iterator[pathlib.Path]":
    environment = pathlib.Path(tempfile.mkdtemp(prefix=f"{name}-", dir=folder))
    try:
        yield environment
        (environment / "ready").touch()
    except BaseException:
        try:
            shutil.rmtree(environment, ignore_errors=True)
        finally:  # The client may go, which interrupts us once.
            shutil.rmtree(environment, ignore_errors=True)
        raise


def clear_old(has_locks: bool, folder: str, kept: int) -> bool:
    """Keeps the `kept` that were used last. Gives whether it removed any."""
    paths = [*pathlib.Path(folder).glob("jax-*"), *pathlib.Path(folder).glob("packages-*")]
    used = {path: _last_use(path) for path in paths}
    for rank, path in enumerate(sorted(used, key=used.__getitem__, reverse=True)):
        with contextlib.suppress(FileNotFoundError):
            idle = time.time() - (used[path] or path.stat().st_mtime)
            is_old = not used[path] or rank >= kept or idle > _KEPT_SECONDS
            if is_old and (_retire(path) if has_locks else idle > _IN_USE_SECONDS):
                shutil.rmtree(path, ignore_errors=True)
                console.say(
                    f"removed the {'old' if used[path] else 'unfinished'} environment {path}"
                )
    return not all(path.exists() for path in paths)


def _last_use(environment: pathlib.Path) -> float:
    try:
        return (environment / "ready").stat().st_mtime
    except OSError:
        return 0


def _retire(environment: pathlib.Path) -> bool:
    """Makes an environment no longer ready unless it is in use, and gives whether it did."""
    with contextlib.suppress(FileNotFoundError), open(environment / "ready", "r+") as file:
        if not _try_lock(file.fileno()):
            return False
        os.unlink(file.name)
    return True


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
