"""The server's side of the Files call, which makes one operation on a `pathways://` path."""

import errno
import functools
import os
import posixpath
import stat
from collections.abc import Callable
from typing import Any

from pathways_plugin.common import storage
from pathways_plugin.common.credentials import Caller
from pathways_plugin.common.errors import StatusError, invalid
from pathways_plugin.common.user_folders import SCHEME, UserFolder
from pathways_plugin.files import copying
from pathways_plugin.protocol import handshake
from pathways_plugin.rpc.exchange import Exchange, in_pieces


def serve(roots: storage.Roots, caller: Caller, exchange: Exchange) -> None:
    request, _ = exchange.receive()
    handshake.check_protocol(client=request.pop("protocol"))
    (folder := UserFolder.of(caller)).make()
    operations = _Operations(roots.for_user(folder, SCHEME), exchange)
    if (name := request.pop("operation")).startswith("_") or not hasattr(operations, name):
        raise invalid(f"There is no operation {name!r} on files.")
    getattr(operations, name)(**request)


class _Operations:
    """Those of `epath` use its own functions, so that they behave as on a local path."""

    def __init__(self, roots: storage.Roots, exchange: Exchange) -> None:
        self._roots, self._exchange = roots, exchange

    def stat(self, path: str) -> None:
        """`epath`'s own would fail for an owner or a group that has no name."""
        found = os.stat(self._admit(path))
        facts = {"length": found.st_size, "mtime": int(found.st_mtime), "mode": found.st_mode}
        self._exchange.send(is_directory=stat.S_ISDIR(found.st_mode), **facts)

    def list(self, path: str) -> None:
        names = _local().listdir(folder := self._admit(path))
        is_folder = {name: os.path.isdir(os.path.join(folder, name)) for name in names}
        links = [name for name in names if os.path.islink(os.path.join(folder, name))]
        self._exchange.send(is_folder=is_folder, links=links)

    def make_folder(self, path: str, parents: bool, exist_ok: bool, mode: int | None) -> None:
        make = _local().makedirs if parents else _local().mkdir
        make(self._admit(path), exist_ok=exist_ok, mode=mode)
        self._exchange.send()

    def remove(self, path: str, with_contents: bool) -> None:
        (_local().rmtree if with_contents else _local().remove)(self._admit_name(path))
        self._exchange.send()

    def rename(self, path: str, to: str, overwrite: bool) -> None:
        rename = _local().replace if overwrite else _local().rename
        rename(self._admit_name(path), self._admit_name(to))
        self._exchange.send()

    def copy(self, path: str, to: str, overwrite: bool) -> None:
        _local().copy(self._admit(path), self._admit(to), overwrite)
        self._exchange.send()

    def read(self, path: str, start: int, size: int) -> None:
        with open(self._admit(path), "rb") as file:
            file.seek(start)
            self._exchange.send(file.read(size), file_size=os.fstat(file.fileno()).st_size)

    def write(self, path: str, append: bool) -> None:
        with open(self._admit(path), "ab" if append else "wb") as file:
            file.writelines(self._exchange.receive_pieces())
        self._exchange.send()

    def read_value(self, path: str, start: int, stop: int | None) -> None:
        """This and the next two are for files/kvstore.py."""
        part = slice(start, stop) if start or stop is not None else None
        found = self._on_key(path, lambda store, key: store.read(key, byte_range=part))
        self._exchange.send(exists=found.state == "value", generation=found.stamp.generation.hex())
        self._exchange.send_pieces(in_pieces(found.value))

    def write_value(self, path: str, if_equal: str, delete: bool) -> None:
        value = None if delete else b"".join(self._exchange.receive_pieces())
        condition = bytes.fromhex(if_equal) or None
        stamp = self._on_key(path, lambda store, key: store.write(key, value, if_equal=condition))
        self._exchange.send(generation=stamp.generation.hex())

    def list_keys(self, path: str) -> None:
        found = self._on_key(path, lambda store, key: (store / f"{os.fsdecode(key)}/").list())
        self._exchange.send(keys=list(map(os.fsdecode, found)))

    def upload(self, path: str, **source: Any) -> None:
        destination = copying.destination_for(self._roots.expand(path), **source)
        self._exchange.send(destination=destination)
        copying.receive(self._exchange, destination, self._admit)

    def download(self, path: str) -> None:
        source = self._admit(path)
        self._exchange.send(**copying.describe_source(self._roots.expand(path)))
        copying.send(self._exchange, source, self._admit)

    def _admit(self, path: str) -> str:
        return self._as_os_error(self._roots.admit, os.path.join("/", self._roots.expand(path)))

    def _admit_name(self, path: str) -> str:
        """For an operation on all that is below a name, or on a link itself."""
        folder, name = posixpath.split(self._roots.expand(path).rstrip("/"))
        if name in ("", ".", "..") or not os.path.islink(link := f"{folder}/{name}"):
            refuse = functools.partial(self._roots.refuse_if_private, or_above=True)
            return self._as_os_error(refuse, self._admit(path))
        self._admit(folder)
        return link

    def _as_os_error(self, check: Callable[[str], str], path: str) -> str:
        try:
            return check(path)
        except StatusError as error:
            raise PermissionError(errno.EACCES, error.message) from None

    def _on_key(self, path: str, start: Callable[[Any, bytes], Any]) -> Any:
        import tensorstore

        key = os.fsencode(self._admit(path).lstrip("/"))
        try:
            return start(tensorstore.KvStore.open("file:///").result(), key).result()
        except storage.ERRORS as error:
            raise OSError(errno.EIO, storage.failure(f"use {path}", error).message) from None


def _local() -> Any:
    from etils.epath import backend

    return backend.os_backend
