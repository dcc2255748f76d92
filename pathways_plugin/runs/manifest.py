"""How both sides describe a project's files."""

import os
import stat

from blake3 import blake3

MAX_BYTES, MAX_FILES = 2**28, 20_000  # The server holds a project in memory as it arrives.
LINK = "link to "

# For each name: its content, and whether it is executable. The content is a digest, or LINK and
# the link's text.
Manifest = dict[str, tuple[str, bool]]


def digest(data: bytes) -> str:
    return blake3(data).hexdigest(20)


def content_of(path: str) -> str | None:
    """None for what no project has: a folder, a very large file, or nothing."""
    try:
        if stat.S_ISLNK((status := os.lstat(path)).st_mode):
            return LINK + os.readlink(path)
        if stat.S_ISREG(status.st_mode) and status.st_size <= MAX_BYTES:
            with open(path, "rb") as file:
                return digest(file.read())
    except OSError:
        pass
    return None
