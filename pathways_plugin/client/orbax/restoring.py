"""One restore onto the workers' devices.

The client opens each array's metadata and puts it through Orbax's own checks, so a bad restore
raises what it would on plain JAX. Only the workers read the chunks.
"""

import asyncio
import contextlib
import dataclasses
import time
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import tensorstore
from jax.experimental.layout import Format
from orbax.checkpoint._src.arrays import numpy_utils
from orbax.checkpoint._src.serialization import jax_array_handlers as stock
from orbax.checkpoint._src.serialization import serialization, tensorstore_utils, types

from pathways_plugin.checkpoints.client import WorkerStorage
from pathways_plugin.checkpoints.wire_format import StorageFault, StoredArray
from pathways_plugin.client.orbax import conversions

Item = tuple[Any, Any, Any]  # Orbax's ParamInfo and RestoreArgs, and a sharding or a Format.


@dataclasses.dataclass
class _Plan:
    stored: StoredArray
    wanted: Any  # A ShapeDtypeStruct with a sharding.
    store: Any


async def restore(handler: Any, workers: WorkerStorage, items: Sequence[Item]) -> list[Any]:
    infos, start = [info for info, _, _ in items], time.time()
    if not stock._validate_ocdbt_settings(infos):
        await stock._validate_non_ocdbt_files(infos, handler._metadata_key)
    plans = await asyncio.gather(*(_plan(handler._metadata_key, *item) for item in items))
    stored, wanted = [plan.stored for plan in plans], [plan.wanted for plan in plans]
    limit = conversions.max_bytes(infos[0].byte_limiter)
    try:
        arrays = await asyncio.to_thread(workers.read, stored, wanted, limit)
    except StorageFault as fault:
        if fault.tile is None:
            raise fault.error from None
        store = next(plan.store for plan in plans if plan.stored.name == fault.array)
        raise _failed_read(store, fault.tile) from fault.error
    for index, (_, _, target) in enumerate(items):
        if isinstance(target, Format) and target.layout is not None:
            arrays[index] = jax.device_put(arrays[index], target)
    folder, size = infos[0].parent_dir, sum(array.nbytes for array in arrays)
    stock._log_io_metrics(types.IoDirection.READ, size, start, folder)
    side_files = handler._array_metadata_store
    if side_files is not None and (metadata := await side_files.read(folder)):
        return list(stock._wrap_random_key_data(metadata, infos, arrays))
    return arrays


async def _plan(metadata_key: str | None, info: Any, arg: Any, target: Any) -> _Plan:
    spec = tensorstore_utils.build_array_read_spec(
        info,
        use_ocdbt=info.is_ocdbt_checkpoint,
        metadata_key=metadata_key,
        raise_array_data_missing_error=info.raise_array_data_missing_error,
        target_dtype=arg.dtype,
    )
    shape, cast, sharding = stock._physical_read_spec(arg, conversions.sharding_of(target))
    if stock._has_prng_key_dtype(arg):
        cast = None  # A key's data is read as it is stored.
    store = await tensorstore.open(spec.json, open=True, context=info.ts_context)
    shape, strict = tuple(store.shape if shape is None else shape), getattr(arg, "strict", True)
    await _check_first_shard(store, shape, sharding, strict, info.byte_limiter)
    stored = conversions.stored_array(
        info,
        metadata_key,
        cast="" if cast is None else np.dtype(cast).name,
        strict=bool(strict),
        may_lack_chunks=not info.raise_array_data_missing_error,
    )
    dtype = jax.dtypes.canonicalize_dtype(store.dtype.numpy_dtype if cast is None else cast)
    wanted = jax.ShapeDtypeStruct(tuple(map(int, shape)), dtype, sharding=sharding)
    return _Plan(stored, wanted, store)


async def _check_first_shard(
    store: Any, shape: tuple[int, ...], sharding: Any, strict: bool, limiter: Any
) -> None:
    """A dry run of Orbax's read of one shard. Orbax reserves memory once all its checks have
    passed, so a limiter that raises `_Checked` stops it there, before any data is read."""
    shard_shape = sharding.shard_shape(shape)
    with contextlib.suppress(_Checked):
        await serialization._read_array_index_and_device_put(
            [],
            _index([(0, size) for size in shard_shape]),
            store,
            global_shape=shape,
            new_shard_shape=shard_shape,
            dtype=None,
            byte_limiter=_StopBeforeReading(limiter),
            strict=strict,
            dll=None,
            memory_kind=None,
        )


class _Checked(Exception):
    pass


@dataclasses.dataclass
class _StopBeforeReading:
    limiter: Any

    async def wait_for_bytes(self, size: int) -> None:
        await conversions.check_fits(self.limiter, size)
        raise _Checked


def _index(tile: Sequence[Sequence[int]]) -> Any:
    return numpy_utils.from_hashable_index(tuple((start, stop, 1) for start, stop in tile))


def _failed_read(store: Any, tile: Sequence[Sequence[int]]) -> Exception:
    """The type and the text have to match those of Orbax's own failed read."""
    return Exception(
        f"Encountered error while reading array index: {_index(tile)}. See full TensorStore "
        f"details: {store.spec}."
    )
