"""A bounded cache on disk. Many processes may use it at once, and it is always safe to delete."""

import contextlib
import hashlib
import os
import pathlib
import tempfile

from absl import logging

from pathways_plugin.common import config
from pathways_plugin.common.errors import SetupError

_LIMIT_BYTES = 2**33
_SUFFIX = ".pathways-program"
_DIGEST_BYTES = hashlib.sha256().digest_size
# Sizes are counted in blocks, which also bounds the number of files that trimming has to look at.
_BLOCKS = 2**16
# The tally is a file to which every writer appends a byte for each block. When it has counted this
# many, that writer trims the folder, and leaves room for as many again.
_TALLY, _BLOCKS_BETWEEN_TRIMS = "pathways-tally", _BLOCKS // 16


class CacheFolder:
    """One file for each key: a SHA-256 of the key and the data, then the data. A file that does not
    match is a miss. Those that were used least recently go first."""

    def __init__(self, path: pathlib.Path, limit: int = _LIMIT_BYTES) -> None:
        self._path, self._block_bytes = path, limit // _BLOCKS
        path.mkdir(0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path).close()

    def read(self, key: str) -> bytes | None:
        file = self._path / (key + _SUFFIX)
        try:
            content = file.read_bytes()
            os.utime(file)
        except OSError:
            return None
        digest, data = content[:_DIGEST_BYTES], content[_DIGEST_BYTES:]
        return data if digest == _digest(key, data) else None

    def write(self, key: str, data: bytes) -> None:
        try:
            self._path.mkdir(0o700, parents=True, exist_ok=True)  # It may have been deleted.
            # With the suffix, a draft that a killed process has left is trimmed like the rest.
            descriptor, draft = tempfile.mkstemp(_SUFFIX, dir=self._path)
            try:
                with open(descriptor, "wb") as file:
                    file.writelines([_digest(key, data), data])
                os.replace(draft, self._path / (key + _SUFFIX))
            except OSError:
                os.unlink(draft)
                raise
            with open(self._path / _TALLY, "ab", buffering=0) as tally:
                tally.write(bytes(self._blocks(_DIGEST_BYTES + len(data))))
                if tally.tell() >= _BLOCKS_BETWEEN_TRIMS:
                    tally.truncate(0)
                    self._trim()
        except OSError as error:
            logging.log_first_n(logging.WARNING, "Cannot write to the compile cache: %s", 1, error)

    def _blocks(self, size: int) -> int:
        return -(-size // self._block_bytes)

    def _trim(self) -> None:
        files = []
        for file in self._path.glob("*" + _SUFFIX):
            with contextlib.suppress(FileNotFoundError):  # Another process may be trimming too.
                stat = file.stat()
                files.append((stat.st_mtime_ns, self._blocks(stat.st_size), file))
        room = _BLOCKS - _BLOCKS_BETWEEN_TRIMS
        for _, blocks, file in sorted(files, reverse=True):
            if blocks <= room:
                room -= blocks
            else:
                file.unlink(missing_ok=True)


def open_folder(chosen: pathlib.Path | None) -> CacheFolder | None:
    """The folder that the user chose, which has to work, or else the default one if it works."""
    path = chosen or config.cache_folder() / "programs"
    try:
        if not chosen:
            for folder in (path.parent, path):  # Whoever can write there can run code as us.
                folder.mkdir(0o700, parents=True, exist_ok=True)
                if folder.stat().st_uid != os.getuid():
                    raise PermissionError(0, f"{folder} is another account's")
                folder.chmod(0o700)
        return CacheFolder(path)
    except OSError as error:
        problem = f"Cannot keep compiled programs in {str(path)!r}: {error.strerror}."
        if chosen:
            raise SetupError(f"{problem} Choose a folder that this user can write to.") from None
        logging.warning("%s They last only as long as their process. Give --cache-dir.", problem)
        return None


def _digest(key: str, data: bytes) -> bytes:
    (digest := hashlib.sha256(key.encode())).update(data)
    return digest.digest()
