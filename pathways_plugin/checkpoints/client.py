"""Asks the workers to write and read a checkpoint's arrays, for our handler in client/orbax."""

import collections
import contextlib
import dataclasses
import hashlib
import itertools
import math
import pathlib
import secrets
import tempfile
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

from pathways_plugin.checkpoints.wire_format import Denial, StorageFault, StoredArray
from pathways_plugin.client import servers
from pathways_plugin.common import permissions, storage
from pathways_plugin.common.user_folders import SCHEME
from pathways_plugin.compat.plugin_executable import (
    PluginExecutable,
    client_of,
    describe_array,
    device_ids,
)
from pathways_plugin.protocol import extensions

DEFAULT_TIMEOUT_SECONDS = 3600.0

# Takes where each captured array goes and the limit on bytes in flight, and waits for the writes.
Write = Callable[[list[StoredArray], float | None], None]

# Files that tell one checkpoint from another at the same path, the surest first.
_DISTINCTIVE = ("manifest.ocdbt", "_CHECKPOINT_METADATA", "../_CHECKPOINT_METADATA", "_METADATA")

_snapshot_numbers = itertools.count(1)


class WorkerStorage:
    """Writing and reading raise a `StorageFault` if TensorStore fails on a worker."""

    def __init__(self, timeout: float) -> None:
        fraction, seconds = math.modf(timeout)
        self._timeout = {"seconds": int(seconds), "nanos": int(fraction * 1e9)}

    def check_folder(self, folder: str, sharding: Any) -> None:
        """Raises unless the workers of that sharding's server see the folder that we see, and can
        be let in to write it."""
        if folder.startswith(SCHEME):  # Only the server touches it.
            return
        client = _our_client(sharding)
        with _fresh_sentinel(folder) as sentinel:
            try:
                self._check(client, folder, sentinel, permissions.WRITE)
            except Denial as denial:
                # Orbax has yet to make the folder, so only the way to it can be opened now.
                if not sentinel or not _let_through(denial, sentinel.parent):
                    raise _refused(denial) from None
                with contextlib.suppress(Denial):  # Compares the sentinel, which it may now reach.
                    self._check(client, folder, sentinel, permissions.READ)

    def capture(self, arrays: Sequence[Any]) -> Write:
        """Has the workers copy the arrays' present values to their host memory."""
        client = _our_client(arrays[0].sharding)
        groups = collections.defaultdict(list)  # One program's arguments must share their devices.
        for index, array in enumerate(arrays):
            groups[device_ids(array.sharding)].append(index)
        snapshots = []
        positions: dict[int, dict[str, int]] = {}
        for indices in groups.values():
            number, chosen = next(_snapshot_numbers), [arrays[index] for index in indices]
            described = [describe_array(a.shape, a.dtype, a.sharding) for a in chosen]
            program = {extensions.SNAPSHOT_REQUEST: {"number": number, "arrays": described}}
            snapshots.append(PluginExecutable(client, program))
            snapshots[-1].start(*chosen)
            positions |= {
                index: {"snapshot": number, "index": i} for i, index in enumerate(indices)
            }

        def write(stored: list[StoredArray], max_bytes: float | None) -> None:
            items = [{**positions[i], **dataclasses.asdict(one)} for i, one in enumerate(stored)]
            try:
                for folder in {one.location for one in stored if not storage.is_url(one.location)}:
                    self._get_access(client, folder, None, permissions.WRITE)
                self._run(client, extensions.SAVE_REQUEST, items, max_bytes)
            finally:
                snapshots.clear()

        return write

    def read(
        self, stored: Sequence[StoredArray], wanted: Sequence[Any], max_bytes: float | None
    ) -> list[Any]:
        """`wanted` has a ShapeDtypeStruct with a sharding for each array."""
        client, folder = _our_client(wanted[0].sharding), stored[0].location
        if not folder.startswith(SCHEME):
            self._get_access(client, folder, _existing_sentinel(folder), permissions.READ)
        items = [
            {**dataclasses.asdict(one), **describe_array(w.shape, w.dtype, w.sharding)}
            for one, w in zip(stored, wanted, strict=True)
        ]
        outputs = [(jax.core.ShapedArray(w.shape, w.dtype), w.sharding) for w in wanted]
        return self._run(client, extensions.RESTORE_REQUEST, items, max_bytes, outputs)

    def _run(
        self,
        client: Any,
        key: str,
        arrays: list[dict[str, Any]],
        max_bytes: float | None,
        outputs: Sequence[Any] = (),
    ) -> list[Any]:
        request = {"arrays": arrays, "timeout": self._timeout, "original_errors": True}
        if max_bytes:
            request["max_bytes"] = float(max_bytes)
        try:
            return PluginExecutable(client, {key: request}, outputs).run()
        except jax.errors.JaxRuntimeError as error:
            if (fault := StorageFault.from_message(str(error))) is None:
                raise
        raise fault

    def _get_access(
        self, client: Any, folder: str, sentinel: pathlib.Path | None, access: int
    ) -> None:
        """Lets in each account that a worker runs under, if it cannot use the folder already."""
        path, admitted = pathlib.Path(folder), set()
        while True:
            try:
                return self._check(client, folder, sentinel, access)
            except Denial as denial:
                if denial.uid in admitted or not _let_through(denial, path):
                    raise _refused(denial) from None
                admitted.add(denial.uid)
                shared = pathlib.Path(denial.writable)
                permissions.let_in(denial.uid, shared, path.resolve(), access)
                if sentinel:  # It may be in the folder above.
                    file = sentinel.parent.resolve() / sentinel.name
                    permissions.let_in(denial.uid, shared, file, access)

    def _check(self, client: Any, folder: str, sentinel: pathlib.Path | None, access: int) -> None:
        request: dict[str, Any] = {"location": folder, "timeout": self._timeout, "access": access}
        if sentinel:
            digest = hashlib.sha256(sentinel.read_bytes()).hexdigest()
            request["witness"] = {"path": str(sentinel), "sha256": digest}
        try:
            PluginExecutable(client, {extensions.CHECK_FOLDER_REQUEST: request}).run()
        except jax.errors.JaxRuntimeError as error:
            if (denial := Denial.from_message(str(error))) is None:
                raise
            raise denial from None


def _let_through(denial: Denial, folder: pathlib.Path) -> bool:
    shared = pathlib.Path(denial.writable)
    return bool(denial.writable) and permissions.let_through(denial.uid, shared, folder.resolve())


def _refused(denial: Denial) -> ValueError:
    """An error of the type that Orbax raises for a missing permission."""
    return ValueError(
        f"PERMISSION_DENIED: {denial.text} Without ENABLE_PATHWAYS_PERSISTENCE, arrays go through "
        "the client and the server needs no access."
    )


def _our_client(sharding: Any) -> Any:
    if not servers.of(client := client_of(sharding)):
        raise RuntimeError(
            "pathways_plugin.persistence.register() needs a `pathways serve` server, and this one "
            "is another maker's. Use pathwaysutils' handler with it."
        )
    return client


@contextlib.contextmanager
def _fresh_sentinel(folder: str) -> Iterator[pathlib.Path | None]:
    """A temporary file, which the workers can read only if they share the folder with us."""
    if storage.is_url(folder):
        yield None
        return
    home = permissions.lasting_folder(pathlib.Path(folder).absolute())
    with tempfile.NamedTemporaryFile("w", dir=home, prefix=".pathways-") as file:
        print(secrets.token_hex(), file=file, flush=True)
        pathlib.Path(file.name).chmod(0o644)  # The server may be another user's.
        yield pathlib.Path(file.name)


def _existing_sentinel(folder: str) -> pathlib.Path | None:
    """A restore's sentinel is one of the checkpoint's own files, as the folder may be read-only."""
    files = [] if storage.is_url(folder) else [pathlib.Path(folder, n) for n in _DISTINCTIVE]
    return next((file for file in files if file.is_file()), None)
