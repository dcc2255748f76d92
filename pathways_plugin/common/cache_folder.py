"""A bounded cache on disk. Many processes may use it at once, and it is always safe to delete."""

import contextlib
import os
import pathlib
import tempfile
import time
from collections.abc import Container

from absl import logging
from blake3 import blake3

from pathways_plugin.common import config
from pathways_plugin.common.errors import SetupError

_LIMIT_BYTES = 2**33
_CHECKSUM_BYTES = blake3.digest_size
# A file counts as at least one unit, which bounds the number of files that trimming has to look at.
_UNITS = 2**16
# The tally is a file to which every writer appends a byte for each unit. When it has counted this
# many, that writer trims the folder, and leaves room for as many again.
_TALLY, _UNITS_BETWEEN_TRIMS = "pathways-tally", _UNITS // 16


class CacheFolder:
    """One file for each key: a checksum of the key and the data, then the data. A file that does
    not match is a miss. Those that were used least recently go first."""

    def __init__(
        self, path: pathlib.Path, limit: int = _LIMIT_BYTES, kind: str = "program"
    ) -> None:
        self.path, self.limit, self._suffix = path, limit, f".pathways-{kind}"
        self.spared: Container[str] = ()  # The keys that this process trims last.

    def read(self, key: str) -> bytes | None:
        file = self.path / (key + self._suffix)
        try:
            with open(file, "rb", buffering=0) as opened:
                checksum, data = opened.read(_CHECKSUM_BYTES), opened.readall()
            os.utime(file)
        except OSError:
            return None
        return data if checksum == _checksum(key, data) else None

    def write(self, key: str, data: bytes | memoryview, age: float = 0) -> bool:
        """Gives whether it could. The file counts as last used `age` seconds ago."""
        try:
            self.path.mkdir(0o700, parents=True, exist_ok=True)  # It may have been deleted.
            # With the suffix, a draft that a killed process has left is trimmed like the rest.
            descriptor, draft = tempfile.mkstemp(self._suffix, dir=self.path)
            try:
                with open(descriptor, "wb") as file:
                    file.writelines([_checksum(key, data), data])
                os.utime(draft, (time.time() - age,) * 2)
                os.replace(draft, self.path / (key + self._suffix))
            except OSError:
                os.unlink(draft)
                raise
            with open(self.path / _TALLY, "ab", buffering=0) as tally:
                tally.write(bytes(-(-(_CHECKSUM_BYTES + len(data)) // self._unit)))
                if tally.tell() >= _UNITS_BETWEEN_TRIMS:
                    tally.truncate(0)
                    self.trim()
        except OSError as error:
            logging.log_first_n(logging.WARNING, "Cannot write to %s: %s", 1, self.path, error)
            return False
        return True

    def keys(self) -> list[str]:
        with contextlib.suppress(OSError):
            names = os.listdir(self.path)
            return [n.removesuffix(self._suffix) for n in names if n.endswith(self._suffix)]
        return []

    def size(self) -> int:
        return sum(stat.st_size for stat in self._stats().values())

    def cost(self, size: int) -> int:
        """What a file of that size counts for against the limit."""
        return max(size, self._unit)

    def trim(self) -> None:
        files, room = self._stats(), self.limit - self.limit * _UNITS_BETWEEN_TRIMS // _UNITS
        for key in sorted(files, key=lambda k: (k not in self.spared, -files[k].st_mtime_ns)):
            if (cost := self.cost(files[key].st_size)) <= room:
                room -= cost
            else:
                with contextlib.suppress(OSError):
                    os.unlink(self.path / (key + self._suffix))

    @property
    def _unit(self) -> int:
        return max(self.limit // _UNITS, 1)

    def _stats(self) -> dict[str, os.stat_result]:
        files = {}
        for key in self.keys():
            with contextlib.suppress(OSError):  # Another process may be trimming too.
                files[key] = os.stat(self.path / (key + self._suffix))
        return files


def make_private(path: pathlib.Path) -> None:
    """Makes one of the default folders, for this account alone. Whoever can write there can run
    code as us."""
    for folder in (path.parent, path):
        folder.mkdir(0o700, parents=True, exist_ok=True)
        if folder.stat().st_uid != os.getuid():
            raise PermissionError(0, f"{folder} is another account's")
        folder.chmod(0o700)


def open_folder(chosen: pathlib.Path | None) -> CacheFolder | None:
    """For programs: the folder that the user chose, which has to work, or else the default one if
    it works."""
    path = chosen or config.cache_folder() / "programs"
    try:
        if chosen:
            path.mkdir(0o700, parents=True, exist_ok=True)
        else:
            make_private(path)
        tempfile.TemporaryFile(dir=path).close()
        return CacheFolder(path)
    except OSError as error:
        problem = f"Cannot keep compiled programs in {str(path)!r}: {error.strerror}."
        if chosen:
            raise SetupError(f"{problem} Choose a folder that this user can write to.") from None
        logging.warning("%s They last only as long as their process. Give --cache-dir.", problem)
        return None


def _checksum(key: str, data: bytes | memoryview) -> bytes:
    return blake3(key.encode()).update(data).digest()
