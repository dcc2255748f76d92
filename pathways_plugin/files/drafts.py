"""The hidden file in which a copy grows, and from which a later copy goes on."""

import contextlib
import fcntl
import os
import re
import secrets
from collections.abc import Iterator
from typing import IO

from blake3 import blake3

NAME = re.compile(r"\.pathways-[0-9a-f]{16}\.part")


def usual_for(path: str) -> str:
    folder, name = os.path.split(path)
    return os.path.join(folder, f".pathways-{blake3(os.fsencode(name)).hexdigest(8)}.part")


def without_links(path: str, flags: int) -> int:
    """An `opener` for `open`."""
    return os.open(path, flags | os.O_NOFOLLOW, 0o600)


@contextlib.contextmanager
def claim(path: str) -> Iterator[IO[bytes]]:
    """The usual draft, or a new one if another copy has that. The other may be one whose laptop has
    died, as its link is kept for hours, so it is not waited for."""
    with open(usual := usual_for(path), "a+b", opener=without_links) as file:
        if _lock(file):
            yield file
            return
    own = usual_for(os.path.join(os.path.dirname(path), secrets.token_hex()))
    try:
        with open(own, "x+b", opener=without_links) as file:
            yield file
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(own)
    with contextlib.suppress(FileNotFoundError):
        os.unlink(usual)


def publish(file: IO[bytes], path: str) -> None:
    """Does nothing if the draft has gone, which means that another copy has finished first."""
    if _has_its_name(file):
        os.replace(file.name, path)


def _lock(file: IO[bytes]) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:  # Some NFS mounts have no locks. The file's size is checked at the end.
        pass
    return _has_its_name(file)


def _has_its_name(file: IO[bytes]) -> bool:
    with contextlib.suppress(FileNotFoundError):
        return os.path.samestat(os.fstat(file.fileno()), os.lstat(file.name))
    return False
