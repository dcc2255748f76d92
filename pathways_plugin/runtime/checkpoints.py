"""Tasks that move arrays between the devices and TensorStore, each distinct shard once."""

import collections
import contextlib
import dataclasses
import hashlib
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from pathways_plugin import storage
from pathways_plugin.compat import profiler, shards
from pathways_plugin.errors import Code, StatusError, invalid
from pathways_plugin.runtime.tasks import Done, Workplace
from pathways_plugin.specs import ArraySpec, HostArray, StoredArray, aligned_bytes

_CONTEXT = {"file_io_concurrency": {"limit": 128}, "cache_pool#ocdbt": {"total_bytes_limit": 10**8}}
_MAX_READING_BYTES = 2**31  # Of host memory, beyond one array.
_POLL_SECONDS = 0.1


class Tiles(dict[shards.Tile, HostArray], Done):
    """The value of a snapshot."""


@dataclasses.dataclass(frozen=True)
class Snapshot:
    """Copies each distinct shard to host memory, where a donation cannot reach it."""

    specs: Sequence[ArraySpec]

    def __call__(self, place: Workplace, values: list[Any]) -> list[Tiles]:
        with profiler.Span("pathways.snapshot"):
            return [
                Tiles(place.shards.fetch_tiles(*pair))
                for pair in zip(values, self.specs, strict=True)
            ]


@dataclasses.dataclass(frozen=True)
class CheckFolder:
    location: str
    witness: str
    sha256: str
    timeout: float

    def __call__(self, place: Workplace, values: list[Any]) -> list[Any]:
        place.roots.admit(self.location)
        if not self.witness:
            return []
        with _Operation(place, self.timeout, "look at") as operation:
            operation.subject = repr(self.location)
            path = storage.kvstore(storage.resolve(self.witness))
            seen = operation.wait(operation.wait(operation.ts.KvStore.open(path)).read(b""))
        if hashlib.sha256(seen.value).hexdigest() != self.sha256:
            raise StatusError(
                Code.FAILED_PRECONDITION,
                f"The client and the workers do not share {self.location!r}, and with "
                "ENABLE_PATHWAYS_PERSISTENCE=1 both have to see a checkpoint. Either (1) use a "
                "shared folder, mounted at the same path on both, (2) use an object store, such as "
                "gs:// or s3://, or (3) unset the variable, so that arrays go through the client.",
            )
        return []


@dataclasses.dataclass(frozen=True)
class Write:
    """Its arguments are snapshots."""

    arrays: Sequence[tuple[ArraySpec, StoredArray]]
    timeout: float

    def __call__(self, place: Workplace, values: list[Any]) -> list[Any]:
        arrays = [array for array, tiles in zip(self.arrays, values, strict=True) if tiles]
        with profiler.Span("pathways.save"), _Operation(place, self.timeout, "save") as operation:
            # One commit for a whole database, instead of one for each chunk.
            transaction = operation.ts.Transaction(atomic=True)
            operation.on_failure(transaction.abort)
            specs = [operation.spec(stored, writes=spec) for spec, stored in arrays]
            databases = {stored.location for _, stored in arrays if stored.ocdbt}
            shared = transaction if len(databases) == 1 else None
            opening = [
                operation.open(spec, create=True, transaction=shared if stored.ocdbt else None)
                for spec, (_, stored) in zip(specs, arrays, strict=True)
            ]
            writes = []
            for (_, stored), future, tiles in zip(
                arrays, opening, filter(None, values), strict=True
            ):
                store = operation.wait(future, stored)
                for tile, data in tiles.items():
                    part = store[shards.slices(tile)]
                    write = part.write(data, can_reference_source_data_indefinitely=True)
                    writes.append((operation.track(write.commit), stored))
            for write, stored in writes:
                operation.wait(write, stored)
            operation.subject = ", ".join(map(repr, databases))
            operation.wait(transaction.commit_async())
        return []


@dataclasses.dataclass(frozen=True)
class Read:
    arrays: Sequence[tuple[ArraySpec, StoredArray]]
    timeout: float

    def __call__(self, place: Workplace, values: list[Any]) -> list[Any]:
        with profiler.Span("pathways.restore"), _Operation(place, self.timeout, "restore") as op:
            return list(self._arrays(place, op))

    def _arrays(self, place: Workplace, operation: "_Operation") -> Iterator[Any]:
        opening = [operation.open(operation.spec(stored)) for _, stored in self.arrays]
        reading: collections.deque[_Reading] = collections.deque()
        for (spec, stored), future in zip(self.arrays, opening, strict=True):
            reading.append(_Reading(place, operation, operation.wait(future, stored), spec, stored))
            while sum(array.bytes for array in reading) > _MAX_READING_BYTES:
                yield reading.popleft().finish()
        while reading:
            yield reading.popleft().finish()


class _Reading:
    def __init__(
        self,
        place: Workplace,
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
        self._operation, self._spec, self._stored = operation, spec, stored
        self._shards, self._tiles = place.shards, place.shards.own_tiles(spec)
        self._parts = {tile: self._start(store, tile) for tile in dict.fromkeys(self._tiles)}
        self.bytes = spec.shard_bytes * len(self._parts)

    def _start(self, store: Any, tile: shards.Tile) -> tuple[HostArray, Any]:
        dtype, shape = store.dtype.numpy_dtype, self._spec.shard_shape
        part = np.ndarray(shape, dtype, aligned_bytes(dtype.itemsize * int(np.prod(shape))))
        held = tuple((min(a, n), min(b, n)) for (a, b), n in zip(tile, store.shape, strict=True))
        if held != tile:
            part[...] = 0
        corner: Any = (*(slice(b - a) for a, b in held), ...)
        target = self._operation.ts.array(part[corner], write=True)
        source = store[shards.slices(held)].translate_to[0] if held else store
        return part, self._operation.track(target.write(source).commit)

    def finish(self) -> Any:
        if not self._tiles:
            return None
        parts = {}
        for tile, (part, future) in self._parts.items():
            self._operation.wait(future, self._stored)
            parts[tile] = part.astype(self._spec.dtype, copy=False)
        value = self._shards.put(
            self._shards.own_part(self._spec), [parts[tile] for tile in self._tiles]
        )
        return value.block_until_ready()


class _Operation(contextlib.AbstractContextManager["_Operation"]):
    """Gives TensorStore's futures a deadline, and its errors our codes."""

    def __init__(self, place: Workplace, timeout: float, verb: str) -> None:
        import tensorstore  # A server that stores nothing starts faster without it.

        self.ts: Any = tensorstore
        self.subject: object = "the checkpoint"
        self._place, self._timeout, self._verb = place, timeout, verb
        self._deadline = time.monotonic() + timeout
        self._context = tensorstore.Context(_CONTEXT)
        self._folders: dict[str, str] = {}
        self._undo = contextlib.ExitStack()
        self.on_failure = self._undo.callback

    def spec(self, stored: StoredArray, writes: ArraySpec | None = None) -> dict[str, Any]:
        """Built here, and not taken from the client, so that it stays within the roots."""
        self.subject = stored
        spec: dict[str, Any] = {"driver": stored.driver, "kvstore": self._kvstore(stored, writes)}
        spec |= {"recheck_cached_data": False, "recheck_cached_metadata": False}
        if stored.metadata_key:
            spec["metadata_key"] = _relative(stored.metadata_key)
        if not writes:
            spec["fill_missing_data_reads"] = stored.may_lack_chunks
            return {"driver": "cast", "dtype": stored.cast, "base": spec} if stored.cast else spec
        # With every chunk stored, a missing one is known to be lost.
        spec |= {"store_data_equal_to_fill_value": True, "metadata": stored.metadata}
        spec["dtype"] = stored.cast or writes.dtype.name
        if spec["dtype"] == writes.dtype.name:
            return spec
        return {"driver": "cast", "dtype": writes.dtype.name, "base": spec}

    def _kvstore(self, stored: StoredArray, writes: ArraySpec | None) -> dict[str, Any]:
        if stored.location not in self._folders:
            self._folders[stored.location] = self._place.roots.admit_tree(stored.location)
        folder = self._folders[stored.location]
        if not stored.ocdbt:
            return storage.kvstore(f"{folder}/{_relative(stored.name)}/")
        # Orbax merges every ocdbt.process_* folder when it finalises a checkpoint.
        base = storage.kvstore(f"{folder}/" + f"ocdbt.process_{self._place.name}/" * bool(writes))
        kvstore: dict[str, Any] = {"driver": "ocdbt", "base": base, "path": stored.name}
        if writes and base["driver"] == "file":  # Data files have unique names, and need no locks.
            kvstore |= {"base": {**base, "file_io_locking": {"mode": "non_atomic"}}}
            kvstore |= {"manifest": base}
        elif base["driver"] != "file":  # Each request to an object store is slow.
            kvstore["experimental_read_coalescing_threshold_bytes"] = 10**6
        return {**stored.ocdbt_options, **kvstore, "cache_pool": "cache_pool#ocdbt"}

    def open(self, spec: dict[str, Any], **options: Any) -> Any:
        return self.track(self.ts.open(spec, open=True, context=self._context, **options))

    def track(self, future: Any) -> Any:
        self.on_failure(future.cancel)
        return future

    def wait(self, future: Any, subject: object = None) -> Any:
        self.subject = subject or self.subject
        while not self._place.session_ended.is_set():
            if (seconds := self._deadline - time.monotonic()) <= 0:
                raise StatusError(
                    Code.ABORTED,
                    f"Could not {self._verb} {self.subject} within the timeout of "
                    f"{self._timeout:g} s. Check the storage, or register a longer timeout.",
                )
            with contextlib.suppress(TimeoutError):
                return future.result(min(seconds, _POLL_SECONDS))
        raise StatusError(Code.CANCELLED, "The session has ended.")

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error:
            with contextlib.suppress(ValueError):  # A commit that has begun cannot be aborted.
                self._undo.close()
        if isinstance(error, ValueError | TypeError | IndexError):
            raise storage.failure(f"{self._verb} {self.subject}", error) from None


def _relative(name: str) -> str:
    if ".." in name.split("/") or name.startswith("/"):
        raise invalid(f"The name {name!r} leads out of its checkpoint's folder.")
    return name


def plain_zarr(location: str, name: str, shard_shape: Iterable[int], shape: Any) -> StoredArray:
    """As Orbax describes what Google's workers write: zarr 2, with a chunk for each shard."""
    chunks = [max(size, 1) for size in shard_shape]
    metadata = {"shape": list(shape), "chunks": chunks, "compressor": {"id": "zstd"}}
    return StoredArray(location, name, metadata=metadata)
