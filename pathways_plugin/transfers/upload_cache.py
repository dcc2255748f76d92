"""Keeps each token's uploads on disk, as blocks that are named by their digests.

Weights come back in every run and batches seldom do, but the two look alike at first. So:

  * A session adds at most half of the limit, and what it has used goes last while it lasts.
  * A block that has not come back yet counts as a week older than one that has.
  * Of those, the later that one came in its session, the sooner it goes. Weights come first.
"""

import contextlib
import pathlib
import shutil
import time

from absl import logging

from pathways_plugin.common import config
from pathways_plugin.common.cache_folder import CacheFolder, make_private
from pathways_plugin.common.credentials import Caller
from pathways_plugin.transfers import blocks

DEFAULT_BYTES = 2**35
_DAY_SECONDS = 86400
_UNUSED_DAYS = 30  # After which a token's whole folder goes, as that token may be no more.
_DISK_SHARE = 4  # It takes at most a quarter of the room that the disk has for it.


class UploadCaches:
    """A server's: a folder for each token."""

    def __init__(self, chosen: pathlib.Path | None, limit: int, is_users_own: bool) -> None:
        """On a user's own server, a program may raise the limit too."""
        self._is_default, self.limit, self._is_users_own = not chosen, limit, is_users_own
        self._path = (chosen or config.cache_folder()) / "uploads"

    def limit_for(self, asked: int | None) -> int:
        if asked is None:
            return self.limit
        return asked if self._is_users_own else min(asked, self.limit)

    def open(self, caller: Caller, limit: int) -> "UploadCache | None":
        folder = self._folder(caller, limit)
        try:
            if self._is_default:
                make_private(self._path)
            folder.path.mkdir(0o700, parents=True, exist_ok=True)
            folder.path.touch()
        except OSError as error:
            logging.warning("Cannot keep uploads in %s: %s", folder.path, error)
            return None
        return UploadCache(folder)

    def size(self, caller: Caller) -> int:
        return self._folder(caller).size()

    def clear(self, caller: Caller) -> None:
        self._folder(caller).trim()

    def remove_unused(self) -> None:
        with contextlib.suppress(OSError):
            for folder in self._path.glob("token-*"):
                if time.time() - folder.stat().st_mtime > _UNUSED_DAYS * _DAY_SECONDS:
                    shutil.rmtree(folder, ignore_errors=True)

    def _folder(self, caller: Caller, limit: int = 0) -> CacheFolder:
        """By token and not by name, which an admin may give to somebody else."""
        name = "own" if self._is_users_own else f"token-{caller.digest[:32] or 'none'}"
        return CacheFolder(self._path / name, limit, "upload")


class UploadCache:
    """One session's use of its token's folder. One thread may read while another writes."""

    def __init__(self, folder: CacheFolder) -> None:
        self._folder, self._used = folder, set[str]()
        self._added_bytes = 0
        self.has_room = True
        folder.spared = self._used

    def prefixes(self) -> bytes:
        found = []
        for key in self._folder.keys():  # noqa: SIM118
            with contextlib.suppress(ValueError):  # A draft's name is no digest.
                found.append(bytes.fromhex(key)[: blocks.PREFIX_BYTES])
        return b"".join(prefix for prefix in found if len(prefix) == blocks.PREFIX_BYTES)

    def read(self, digest: bytes) -> bytes | None:
        if block := self._folder.read(digest.hex()):
            self._used.add(digest.hex())
        return block

    def fit_to_disk(self) -> None:
        """Lowers the limit to what the disk can spare. Call it before the first `keep`."""
        folder, held = self._folder, self._folder.size()
        folder.limit = min(folder.limit, (held + self._free_bytes()) // _DISK_SHARE)
        if held > folder.limit:
            folder.trim()

    def keep(self, block: bytes | memoryview) -> bytes | None:
        """Gives its digest, if it was kept."""
        folder = self._folder
        self._added_bytes += folder.cost(len(block))
        self.has_room &= self._added_bytes <= folder.limit // 2
        if not self.has_room:
            return None
        digest = blocks.digest(block)  # The client's word for it would not do.
        self._used.add(digest.hex())
        age = _DAY_SECONDS * (7 + self._added_bytes / folder.limit)
        if self._free_bytes() > folder.limit and folder.write(digest.hex(), block, age):
            return digest
        # The disk or a quota is filling up, and the user's own files matter more.
        self.has_room, folder.limit = False, folder.size() // 2
        folder.trim()
        return None

    def _free_bytes(self) -> int:
        for path in (self._folder.path, *self._folder.path.parents):  # It may have been deleted.
            with contextlib.suppress(OSError):
                return shutil.disk_usage(path).free
        return 0
