"""Tasks that move arrays between the devices and TensorStore, each distinct shard once."""

import collections
import contextlib
import dataclasses
import functools
import hashlib
import math
import os
import pathlib
import posixpath
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from pathways_plugin.checkpoints.wire_format import RAW, Denial, StorageFault, StoredArray
from pathways_plugin.common import permissions, storage
from pathways_plugin.common.errors import Code, StatusError, as_status, invalid
from pathways_plugin.common.specs import ArraySpec, HostArray, aligned_bytes
from pathways_plugin.common.user_folders import SCHEME, UserFolder
from pathways_plugin.compat import profiler, shards
from pathways_plugin.runtime.operations import SESSION_ENDED
from pathways_plugin.runtime.tasks import Done, TaskContext

_CONTEXT = {"file_io_concurrency": {"limit": 128}, "cache_pool#ocdbt": {"total_bytes_limit": 10**8}}
# The most host memory that a restore holds at once. A larger shard is read alone.
_MAX_READING_BYTES = 2**31
_POLL_SECONDS = 0.1


class Tiles(dict[shards.Tile, HostArray], Done):
    """A snapshot of one array: the contents of each distinct shard here."""


@dataclasses.dataclass(frozen=True)
class Snapshot:
    """Copies each distinct shard to host memory, where a donation cannot reach it."""

    specs: Sequence[ArraySpec]

    def __call__(self, context: TaskContext, values: list[Any]) -> list[Tiles]:
        with profiler.Span("pathways.snapshot"):
            return [
                Tiles(context.shards.fetch_tiles(*pair))
                for pair in zip(values, self.specs, strict=True)
            ]


@dataclasses.dataclass(frozen=True)
class CheckFolder:
    """Checks that a folder is shared with the client, by hashing a file that the client sees."""

    user: UserFolder
    location: str
    sentinel: str  # That file's path, or empty for an object store.
    sha256: str
    timeout: float
    access: int = 0  # `permissions.READ` or `WRITE`, from a client that understands a `Denial`.

    def __call__(self, context: TaskContext, values: list[Any]) -> list[Any]:
        roots = context.roots.for_user(self.user, self.location)
        if storage.is_url(location := roots.admit(self.location)):
            return []
        folder = pathlib.Path(location)
        if self.sentinel:  # First, as permissions say nothing if it is another folder.
            sentinel = pathlib.Path(roots.refuse_if_private(self.sentinel))
            if self.access and not permissions.may(sentinel, permissions.READ):
                raise self._deny(folder)
            self._compare(context)
        if self.access and not permissions.may(folder, self.access):
            raise self._deny(folder)
        return []

    def _compare(self, context: TaskContext) -> None:
        with _Operation(context, StorageOptions(self.user, self.timeout), "look at") as operation:
            operation.subject = repr(self.location)
            path = storage.kvstore(storage.resolve(self.sentinel))
            seen = operation.wait(operation.wait(operation.ts.KvStore.open(path)).read(b""))
        if hashlib.sha256(seen.value).hexdigest() != self.sha256:
            raise StatusError(
                Code.FAILED_PRECONDITION,
                f"The client and the workers do not share {self.location!r}, and with "
                "ENABLE_PATHWAYS_PERSISTENCE=1 both have to see a checkpoint. Either (1) write it "
                f"as {SCHEME}PATH, to keep it on the server, (2) use a shared folder, mounted at "
                "the same path on both, (3) use an object store, such as gs:// or s3://, or (4) "
                "unset the variable, so that arrays go through the client.",
            )

    def _deny(self, folder: pathlib.Path) -> StatusError:
        text, writable = (
            permissions.refusal(folder, self.access),
            permissions.writable_above(folder),
        )
        return Denial(text, os.geteuid(), str(writable or "")).to_status()


@dataclasses.dataclass(frozen=True)
class StorageOptions:
    """The options of one save or restore."""

    user: UserFolder
    timeout: float
    max_bytes: float = math.inf  # The most that one worker writes or reads at once.
    original_errors: bool = False  # Whether to report a failure as a `StorageFault`.


@dataclasses.dataclass(frozen=True)
class Write:
    """Writes snapshots, which are its arguments, to storage."""

    arrays: Sequence[tuple[ArraySpec, StoredArray]]
    options: StorageOptions

    def __call__(self, context: TaskContext, values: list[Any]) -> list[Any]:
        with profiler.Span("pathways.save"), _Operation(context, self.options, "save") as operation:
            ours = [stored for (_, stored), tiles in zip(self.arrays, values, strict=True) if tiles]
            with permissions.inheriting(operation.folders_to_write(ours)):
                for batch in self._batches(values):
                    self._write(operation, batch)
        return []

    def _batches(self, snapshots: list[Tiles | None]) -> Iterator[dict[int, Tiles]]:
        """Shards by their array's index: as many as fit in `max_bytes`, and at least one."""
        batch: dict[int, Tiles] = {}
        size = 0
        for index, tiles in enumerate(snapshots):
            for tile, data in (tiles or {}).items():
                if batch and size + data.nbytes > self.options.max_bytes:
                    yield batch
                    batch, size = {}, 0
                batch.setdefault(index, Tiles())[tile] = data
                size += data.nbytes
        if batch:
            yield batch

    def _write(self, operation: "_Operation", batch: dict[int, Tiles]) -> None:
        arrays = [self.arrays[index] for index in batch]
        # One commit for a whole database, instead of one for each chunk.
        transaction = operation.ts.Transaction(atomic=True)
        operation.on_failure(transaction.abort)
        databases = {stored.location for _, stored in arrays if stored.ocdbt}
        shared = transaction if len(databases) == 1 else None
        opening = [
            operation.open(
                operation.spec(stored, writes=spec),
                create=True,
                transaction=shared if stored.ocdbt else None,
            )
            for spec, stored in arrays
        ]
        writes = []
        for (_, stored), future, tiles in zip(arrays, opening, batch.values(), strict=True):
            store = operation.wait(future, stored)
            for tile, data in tiles.items():
                part = store[shards.slices(tile)]
                write = part.write(data, can_reference_source_data_indefinitely=True)
                writes.append((operation.track(write.commit), stored))
        for write, stored in writes:
            operation.wait(write, stored)
        operation.subject = ", ".join(map(repr, databases))
        operation.wait(transaction.commit_async())


@dataclasses.dataclass(frozen=True)
class Read:
    """Reads from storage the shards that this worker's devices need."""

    arrays: Sequence[tuple[ArraySpec, StoredArray]]
    options: StorageOptions

    def __call__(self, context: TaskContext, values: list[Any]) -> list[Any]:
        with profiler.Span("pathways.restore"), _Operation(context, self.options, "restore") as op:
            opening = [op.open_to_read(spec, stored) for spec, stored in self.arrays]
            window = _Window(min(self.options.max_bytes, _MAX_READING_BYTES))
            readings = []
            for (spec, stored), future in zip(self.arrays, opening, strict=True):
                readings.append(_Reading(context, op, op.wait(future, stored), spec, stored))
                readings[-1].start(window)
            window.finish_all()
            return [reading.value() for reading in readings]


class _Window:
    """A sliding window over the reads under way, which holds `max_bytes` or else one read."""

    def __init__(self, max_bytes: float) -> None:
        self._free = max_bytes
        self._reads: collections.deque[tuple[int, Callable[[], None]]] = collections.deque()

    def add(self, size: int, start: Callable[[], Callable[[], None]]) -> None:
        """`start` begins a read, and gives the function that finishes it."""
        while self._reads and size > self._free:
            self._finish_oldest()
        self._free -= size
        self._reads.append((size, start()))

    def finish_all(self) -> None:
        while self._reads:
            self._finish_oldest()

    def _finish_oldest(self) -> None:
        size, finish = self._reads.popleft()
        finish()
        self._free += size


class _Reading:
    """One array on its way from storage to this worker's devices."""

    def __init__(
        self,
        context: TaskContext,
        operation: "_Operation",
        store: Any,
        spec: ArraySpec,
        stored: StoredArray,
    ) -> None:
        if store.rank != len(spec.shape) or (stored.strict and store.shape != spec.shape):
            raise invalid(
                f"Requested shape: {spec.shape} is not compatible with the stored shape: "
                f"{store.shape} of {stored}. To pad or truncate it, set `strict=False` in "
                "ArrayRestoreArgs, or `enable_padding_and_truncation=True` in Orbax v1."
            )
        self._operation, self._store, self._stored = operation, store, stored
        self._shards, self._spec = context.shards, context.shards.own_part(spec)
        self._holders = collections.defaultdict(list)  # Each tile's positions in our devices.
        for index, tile in enumerate(context.shards.own_tiles(spec)):
            self._holders[tile].append(index)
        self._values: list[Any] = [None] * len(self._spec.devices)

    def start(self, window: _Window) -> None:
        for tile in self._holders:
            window.add(self._footprint(tile), functools.partial(self._start, tile))

    def value(self) -> Any:
        return self._shards.join(self._spec, self._values) if self._values else None

    def _footprint(self, tile: shards.Tile) -> int:
        """The memory needed to read a tile: TensorStore decodes each chunk it touches, whole."""
        chunk = [size or 1 for size in self._store.chunk_layout.read_chunk.shape or [1] * len(tile)]
        sizes = [math.ceil(b / n) * n - a // n * n for (a, b), n in zip(tile, chunk, strict=True)]
        return int(math.prod(sizes) * self._store.dtype.numpy_dtype.itemsize)

    def _start(self, tile: shards.Tile) -> Callable[[], None]:
        store, shape = self._store, self._spec.shard_shape
        dtype = store.dtype.numpy_dtype
        part = np.ndarray(shape, dtype, aligned_bytes(dtype.itemsize * math.prod(shape)))
        # Unless it is strict, the stored array may be smaller, and the rest is padded with zeros.
        held = tuple((min(a, n), min(b, n)) for (a, b), n in zip(tile, store.shape, strict=True))
        if held != tile:
            part[...] = 0
        corner: Any = (*(slice(b - a) for a, b in held), ...)
        target = self._operation.ts.array(part[corner], write=True)
        source = store[shards.slices(held)].translate_to[0] if held else store
        future = self._operation.track(target.write(source).commit)
        return functools.partial(self._finish, tile, part, future)

    def _finish(self, tile: shards.Tile, part: HostArray, future: Any) -> None:
        self._operation.wait(future, self._stored, tile)
        part = part.astype(self._spec.dtype, copy=False)
        for index in self._holders[tile]:
            self._values[index] = self._shards.put(self._spec.shard(index), [part])
        for index in self._holders[tile]:
            self._values[index].block_until_ready()


class _Operation(contextlib.AbstractContextManager["_Operation"]):
    """One save or restore's use of TensorStore. It adds a deadline, cancels what is unfinished
    after a failure, and turns TensorStore's errors into ours."""

    def __init__(self, context: TaskContext, options: StorageOptions, verb: str) -> None:
        import tensorstore  # A server that stores nothing starts faster without it.

        self.ts: Any = tensorstore
        self.subject: object = "the checkpoint"  # What an error message will name.
        self._tile: shards.Tile | None = None  # The part of the subject that is being read.
        self._task, self._options, self._verb = context, options, verb
        self._deadline = time.monotonic() + options.timeout
        self._context = tensorstore.Context(_CONTEXT)
        self._folders: dict[str, str] = {}
        self._undo = contextlib.ExitStack()
        self.on_failure = self._undo.callback

    def spec(self, stored: StoredArray, writes: ArraySpec | None = None) -> dict[str, Any]:
        """TensorStore's spec. One taken from the client could point outside --storage-root."""
        self.subject = stored
        spec: dict[str, Any] = {"driver": stored.driver, "kvstore": self._kvstore(stored, writes)}
        spec |= {"recheck_cached_data": False, "recheck_cached_metadata": False}
        if stored.metadata_key:
            spec["metadata_key"] = _relative(stored.metadata_key)
        if not writes:
            spec["fill_missing_data_reads"] = stored.may_lack_chunks
            return {"driver": "cast", "dtype": stored.cast, "base": spec} if stored.cast else spec
        # Chunks of zeros are stored too, so that a restore can treat a missing chunk as an error.
        spec |= {"store_data_equal_to_fill_value": True, "metadata": stored.metadata}
        spec["dtype"] = stored.cast or writes.dtype.name
        if spec["dtype"] == writes.dtype.name:
            return spec
        return {"driver": "cast", "dtype": writes.dtype.name, "base": spec}

    def open_to_read(self, spec: ArraySpec, stored: StoredArray) -> Any:
        if stored.driver != RAW:
            return self.open(self.spec(stored))
        self.subject, facts = stored, stored.metadata
        dtype = self.ts.dtype(facts["dtype"]).numpy_dtype
        if not math.prod(spec.shape):
            data = np.empty(spec.shape, dtype)
        else:
            file = self._roots(stored).admit(stored.location)
            _check_shared(stored, file)
            data = np.memmap(file, dtype, "r", facts["offset"], spec.shape or (1,))
        promise, future = self.ts.Promise.new()
        promise.set_result(self.ts.array(data.reshape(spec.shape), copy=False, write=False))
        return future

    def folders_to_write(self, arrays: Iterable[StoredArray]) -> list[pathlib.Path]:
        """The local ones. Raises if this account may not write one."""
        folders: dict[str, None] = {}
        for stored in arrays:
            self.subject, folder = stored, self._folder(stored, writes=True)
            if not storage.is_url(folder) and folder not in folders:
                storage.check_access(folder, permissions.WRITE)
                folders |= dict.fromkeys([folder, f"{folder}d"] if stored.ocdbt else [folder])
        return list(map(pathlib.Path, folders))

    def _roots(self, stored: StoredArray) -> storage.Roots:
        return self._task.roots.for_user(self._options.user, stored.location)

    def _folder(self, stored: StoredArray, writes: bool) -> str:
        if stored.location not in self._folders:
            self._folders[stored.location] = self._roots(stored).admit_tree(stored.location)
            _check_shared(stored, self._folders[stored.location])
            if not writes:
                storage.check_access(self._folders[stored.location], permissions.READ)
        folder = self._folders[stored.location]
        if not stored.ocdbt:
            return posixpath.join(folder, _relative(stored.name), "")
        # Orbax merges every ocdbt.process_* folder when it finalises a checkpoint.
        return f"{folder}/" + f"ocdbt.process_{self._task.name}/" * writes

    def _kvstore(self, stored: StoredArray, writes: ArraySpec | None) -> dict[str, Any]:
        base = storage.kvstore(self._folder(stored, bool(writes)))
        if not stored.ocdbt:
            return base
        kvstore: dict[str, Any] = {"driver": "ocdbt", "base": base, "path": stored.name}
        if writes and base["driver"] == "file":  # Data files have unique names, and need no locks.
            kvstore |= {"base": {**base, "file_io_locking": {"mode": "non_atomic"}}}
            kvstore |= {"manifest": base}
        elif base["driver"] != "file":  # Coalesces reads, as each request to a bucket is slow.
            kvstore["experimental_read_coalescing_threshold_bytes"] = 10**6
        return {**stored.ocdbt_options, **kvstore, "cache_pool": "cache_pool#ocdbt"}

    def open(self, spec: dict[str, Any], **options: Any) -> Any:
        return self.track(self.ts.open(spec, open=True, context=self._context, **options))

    def track(self, future: Any) -> Any:
        self.on_failure(future.cancel)
        return future

    def wait(self, future: Any, subject: object = None, tile: shards.Tile | None = None) -> Any:
        self.subject, self._tile = subject or self.subject, tile
        while not self._task.session_ended.is_set():
            if (seconds := self._deadline - time.monotonic()) <= 0:
                raise StatusError(
                    Code.ABORTED,
                    f"Could not {self._verb} {self.subject} within the timeout of "
                    f"{self._options.timeout:g} s. Check the storage, or register a longer "
                    "timeout.",
                )
            with contextlib.suppress(TimeoutError):
                return future.result(min(seconds, _POLL_SECONDS))
        raise as_status(SESSION_ENDED)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error:
            with contextlib.suppress(ValueError):  # A commit that has begun cannot be aborted.
                self._undo.close()
        if not isinstance(error, storage.ERRORS):
            return
        action = f"{self._verb} {self.subject}"
        if not self._options.original_errors:
            raise storage.failure(action, error) from None
        name = self.subject.name if isinstance(self.subject, StoredArray) else ""
        raise StorageFault(error, name, self._tile).to_status(action) from None


def _check_shared(stored: StoredArray, path: str) -> None:
    """Orbax has made or found a `pathways://` path through the head, so it is there."""
    if stored.location.startswith(SCHEME) and not os.path.exists(path):
        raise StatusError(
            Code.FAILED_PRECONDITION,
            f"{stored.location} is {path} on the head's machine, and the worker on "
            f"{os.uname().nodename} cannot find it. Use a folder that the head and all the workers "
            "share, or an object store.",
        )


def _relative(name: str) -> str:
    if ".." in name.split("/") or name.startswith("/"):
        raise invalid(f"The name {name!r} leads out of its checkpoint's folder.")
    return name


def plain_zarr(location: str, name: str, shard_shape: Iterable[int], shape: Any) -> StoredArray:
    """Orbax's description of what Google's workers write: zarr 2, with a chunk for each shard."""
    chunks = [max(size, 1) for size in shard_shape]
    metadata = {"shape": list(shape), "chunks": chunks, "compressor": {"id": "zstd"}}
    return StoredArray(location, name, metadata=metadata)
