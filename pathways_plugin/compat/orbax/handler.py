"""Orbax's handler for `jax.Array`, with the reading and writing left to the workers.

Orbax's own code chooses the chunks and the compression and writes the side files, so the result is
an ordinary checkpoint.
"""

import asyncio
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax
import numpy as np
import tensorstore
from jax.experimental.layout import Format
from orbax.checkpoint._src.futures import future
from orbax.checkpoint._src.metadata import array_metadata
from orbax.checkpoint._src.path import async_path
from orbax.checkpoint._src.serialization import jax_array_handlers as stock
from orbax.checkpoint._src.serialization import tensorstore_utils, types

from pathways_plugin.compat.patches import is_proxy
from pathways_plugin.compat.plugin_executable import client_of
from pathways_plugin.specs import StoredArray

_OCDBT_OPTIONS = ("config", "assume_config", "target_data_file_size")


class Workers(Protocol):
    def capture(self, folder: str, arrays: Sequence[Any]) -> Callable[[list[StoredArray]], None]:
        """Takes the values as they are now. Gives the function that writes them, and waits."""

    def read(self, stored: Sequence[StoredArray], wanted: Sequence[Any]) -> list[Any]:
        """`wanted` has a ShapeDtypeStruct with a sharding for each."""


class WorkerArrayHandler(stock.ArrayHandler):  # type: ignore[misc]
    """Arrays on this process's own devices are left to Orbax."""

    def __init__(self, workers: Workers, **options: Any) -> None:
        super().__init__(**options)
        self._workers = workers

    async def serialize(self, values: Any, infos: Any, args: Any = None) -> list[Any]:
        items = list(zip(values, infos, args or [types.SaveArgs()] * len(values), strict=True))
        local = [item for item in items if not _is_remote(item[0].sharding)]
        futures = list(await super().serialize(*zip(*local, strict=True))) if local else []
        if len(local) == len(items):
            return futures
        values, infos, args = zip(*(i for i in items if _is_remote(i[0].sharding)), strict=True)
        stock.check_array_values(values, infos)
        arrays = [jax.random.key_data(v) if _is_key(v.dtype) else v for v in values]
        write = self._workers.capture(_eventual_folder(infos[0]), arrays)
        # Only descriptions go on, so that the program can free the arrays.
        shapes = [jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=a.sharding) for a in arrays]
        extras = [_key_metadata(value) for value in values]
        commit = self._commit(write, list(zip(shapes, infos, args, extras, strict=True)), futures)
        return [future.CommitFutureAwaitingContractedSignals(commit, name="pathways_workers")]

    async def _commit(self, write: Any, items: list[Any], local_futures: list[Any]) -> None:
        for local in local_futures:  # First, as they add to the same side files.
            await asyncio.to_thread(local.result)
        infos = [info for _, info, _, _ in items]
        await asyncio.gather(*(info.await_path_creation() for info in infos))
        specs = [self._write_spec(*item) for item in items]
        stored = [self._to_write(i, spec.json) for i, spec in zip(infos, specs, strict=True)]
        await asyncio.to_thread(write, stored)
        for info in infos:
            self._callback.on_transfer_end(info.keypath)
            self._callback.on_write_end(info.keypath)
        if self._enable_write_sharding_file:
            shardings = [array.sharding for array, _, _, _ in items]
            await stock._async_serialize_shardings(shardings, infos, primary_host=None)
        if self._array_metadata_store is not None:
            metadata = [spec.metadata for spec in specs]
            await self._array_metadata_store.write(infos[0].parent_dir, metadata, process_index=0)

    def _write_spec(self, array: Any, info: Any, arg: Any, extra: Any) -> Any:
        if arg.dtype is not None:
            arg = dataclasses.replace(arg, dtype=np.dtype(arg.dtype))
        return tensorstore_utils.build_array_write_spec(
            info,
            arg,
            global_shape=array.shape,
            local_shape=array.sharding.shard_shape(array.shape),
            dtype=array.dtype,
            use_ocdbt=info.is_ocdbt_checkpoint,
            ext_metadata=extra,
        )

    def _stored(self, info: Any, **details: Any) -> StoredArray:
        driver = "zarr3" if info.use_zarr3 else "zarr"
        folder, key = info.parent_dir.as_posix(), self._metadata_key or ""
        return StoredArray(
            folder, info.name, driver, bool(info.is_ocdbt_checkpoint), key, **details
        )

    def _to_write(self, info: Any, spec: dict[str, Any]) -> StoredArray:
        spec = spec["base"] if spec["driver"] == "cast" else spec
        options = {k: v for k, v in spec["kvstore"].items() if k in _OCDBT_OPTIONS}
        return self._stored(
            info, cast=spec["dtype"], metadata=spec["metadata"], ocdbt_options=options
        )

    async def deserialize(self, infos: Any, args: Any = None) -> list[Any]:
        if args is None:
            return list(await super().deserialize(infos, args))  # For its error.
        await asyncio.gather(*(info.await_path_creation() for info in infos))
        folder = infos[0].parent_dir
        has_shardings = await async_path.exists(folder / stock._SHARDING_FILE_NAME)
        places = await stock._deserialize_shardings(infos, args, has_shardings)
        items = list(zip(infos, args, places, strict=True))
        results: dict[int, Any] = {}
        if local := [item for item in items if not _is_remote(item[2])]:
            arrays = await stock._deserialize_arrays(
                *zip(*local, strict=True), self._metadata_key, self._array_metadata_store
            )
            results.update(zip((id(item) for item in local), arrays, strict=True))
        if remote := [item for item in items if _is_remote(item[2])]:
            results.update(zip(map(id, remote), await self._restore(remote), strict=True))
        return [results[id(item)] for item in items]

    async def _restore(self, items: list[Any]) -> list[Any]:
        stored, wanted = zip(*await asyncio.gather(*(self._plan(*i) for i in items)), strict=True)
        arrays = await asyncio.to_thread(self._workers.read, stored, wanted)
        for index, (_, _, place) in enumerate(items):
            if isinstance(place, Format) and place.layout is not None:
                arrays[index] = jax.device_put(arrays[index], place)
        infos, store = [info for info, _, _ in items], self._array_metadata_store
        if store is not None and (metadata := await store.read(infos[0].parent_dir)):
            return list(stock._wrap_random_key_data(metadata, infos, arrays))
        return arrays

    async def _plan(self, info: Any, arg: Any, place: Any) -> tuple[StoredArray, Any]:
        shape, dtype, sharding = stock._physical_read_spec(arg, _sharding_of(place))
        stored = self._stored(
            info,
            cast="" if dtype is None else np.dtype(dtype).name,
            strict=getattr(arg, "strict", True),
            may_lack_chunks=not info.raise_array_data_missing_error,
        )
        if shape is None or dtype is None:
            spec = tensorstore_utils.build_array_read_spec(
                info, use_ocdbt=info.is_ocdbt_checkpoint, metadata_key=self._metadata_key
            )
            found = await tensorstore.open(spec.json, open=True, context=info.ts_context)
            shape = found.shape if shape is None else shape
            dtype = found.dtype.numpy_dtype if dtype is None else dtype
        sharding.shard_shape(tuple(shape))  # JAX's own error, if it does not divide.
        dtype = jax.dtypes.canonicalize_dtype(dtype)
        return stored, jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)


def _sharding_of(place: Any) -> Any:
    return place.sharding if isinstance(place, Format) else place


def _is_remote(place: Any) -> bool:
    sharding = _sharding_of(place)
    return isinstance(sharding, jax.sharding.Sharding) and is_proxy(client_of(sharding))


def _is_key(dtype: Any) -> bool:
    return bool(jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key))


def _key_metadata(value: Any) -> dict[str, str] | None:
    if not _is_key(value.dtype):
        return None
    return {array_metadata.RANDOM_KEY_IMPL: str(jax.random.key_impl(value))}


def _eventual_folder(info: Any) -> str:
    """Orbax may still be making it, in the background."""
    folder = info._parent_dir
    return str((folder if hasattr(folder, "as_posix") else folder.path).as_posix())
