"""One save of arrays that are on the workers.

Orbax's own code chooses the chunks, the compression and the order, and writes the side files, so
the result is an ordinary checkpoint.
"""

import asyncio
import dataclasses
import json
import math
import time
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import tensorstore
from orbax.checkpoint._src.metadata import array_metadata
from orbax.checkpoint._src.serialization import jax_array_handlers as stock
from orbax.checkpoint._src.serialization import replica_slices, tensorstore_utils, types

from pathways_plugin.checkpoints.client import WorkerStorage, Write
from pathways_plugin.checkpoints.wire_format import StorageFault, StoredArray
from pathways_plugin.client.orbax import conversions

_OCDBT_OPTIONS = ("config", "assume_config", "target_data_file_size")

Item = tuple[Any, Any, Any]  # An array, with Orbax's ParamInfo and SaveArgs for it.


@dataclasses.dataclass
class _Captured:
    """Describes an array without holding it, so that the program can free it."""

    like: Any
    write_shape: tuple[int, ...]
    info: Any
    arg: Any


class Save:
    """The constructor snapshots the arrays that Orbax would copy to the host before `save` returns.
    `commit` writes them in the background, and then the arrays that Orbax defers, in batches."""

    def __init__(self, handler: Any, workers: WorkerStorage, items: Sequence[Item]) -> None:
        self._handler, self._workers = handler, workers
        values, self._infos, args = zip(*items, strict=True)
        stock.check_array_values(values, self._infos)
        first = self._infos[0]
        workers.check_folder(conversions.eventual_folder(first), values[0].sharding)
        self._key_kinds = {
            info.name: {array_metadata.RANDOM_KEY_IMPL: str(jax.random.key_impl(value))}
            for value, info, _ in items
            if jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)
        }
        arrays = [jax.random.key_data(v) if i.name in self._key_kinds else v for v, i, _ in items]
        self._shardings = [array.sharding for array in arrays]
        self._bytes = sum(array.nbytes for array in arrays)

        limit = conversions.max_bytes(first.device_host_byte_limiter)
        now, soon, last = stock._partition_arrays_by_priority(
            arrays, self._infos, args, handler._callback, limit
        )
        later = soon + last
        if first.copy_device_arrays_for_async_transfer:
            now, later, _, _ = stock._offload_device_arrays(
                now, later, [None] * len(now), [None] * len(later)
            )
        self._first = self._capture(now) if now else None
        self._later = stock._get_deprioritized_batches_to_serialize(
            later, device_host_max_bytes=limit, replica_ids=[None] * len(later), dispatcher=None
        )

    def _capture(self, items: Sequence[Item]) -> tuple[Write, list[_Captured]]:
        for array, _, _ in items:
            array._check_if_deleted()
        captured = [
            _Captured(
                jax.ShapeDtypeStruct(array.shape, array.dtype), self._write_shape(array), info, arg
            )
            for array, info, arg in items
        ]
        write = self._workers.capture([array for array, _, _ in items])
        for one in captured:
            self._handler._callback.on_transfer_end(one.info.keypath)
        return write, captured

    def _write_shape(self, array: Any) -> tuple[int, ...]:
        """The shape that Orbax bases chunks on: a shard, or the part that one replica writes."""
        handler, shape = self._handler, None
        if handler._use_replica_parallel:
            _, shape, _ = replica_slices._get_replica_parallel_axis_and_local_shape(
                array,
                handler._min_slice_bytes_for_replica_parallel,
                handler._max_replicas_for_replica_parallel,
            )
        return tuple(shape or array.sharding.shard_shape(array.shape))

    async def commit(self, after: Sequence[Any]) -> None:
        """`after` has the futures of other writers to the same side files."""
        for other in after:
            await asyncio.to_thread(other.result)
        await asyncio.gather(*(info.await_path_creation() for info in self._infos))
        handler, folder, start = self._handler, self._infos[0].parent_dir, time.time()
        metadata = await self._write(*self._first) if self._first else []
        for batch in self._later:
            captured = self._capture(list(zip(*batch, strict=True)))
            del batch  # Frees its device memory during the write.
            metadata += await self._write(*captured)
        if handler._enable_write_sharding_file:
            await stock._async_serialize_shardings(self._shardings, self._infos, primary_host=None)
        if handler._array_metadata_store is not None:
            await handler._array_metadata_store.write(folder, metadata, process_index=0)
        stock._log_io_metrics(types.IoDirection.WRITE, self._bytes, start, folder)

    async def _write(self, write: Write, captured: list[_Captured]) -> list[Any]:
        limiter = self._infos[0].byte_limiter
        specs = [self._spec(one) for one in captured]
        stored = [self._stored(c.info, spec.json) for c, spec in zip(captured, specs, strict=True)]
        for one in captured:
            await conversions.check_fits(
                limiter, math.prod(one.write_shape) * one.like.dtype.itemsize
            )
        try:
            await asyncio.to_thread(write, stored, conversions.max_bytes(limiter))
        except StorageFault as fault:
            raise fault.error from None
        for one in captured:
            self._handler._callback.on_write_end(one.info.keypath)
        return [spec.metadata for spec in specs]

    def _spec(self, one: _Captured) -> Any:
        arg = one.arg
        if arg.dtype is not None:
            arg = dataclasses.replace(arg, dtype=np.dtype(arg.dtype))
        return tensorstore_utils.build_array_write_spec(
            one.info,
            arg,
            global_shape=one.like.shape,
            local_shape=one.write_shape,
            dtype=one.like.dtype,
            use_ocdbt=one.info.is_ocdbt_checkpoint,
            ext_metadata=self._key_kinds.get(one.info.name),
        )

    def _stored(self, info: Any, spec: dict[str, Any]) -> StoredArray:
        tensorstore.Spec(spec)  # Raises what Orbax would for a bad name or option. It does no I/O.
        spec = json.loads(json.dumps(spec, default=int))  # A size may be one of numpy's integers.
        spec = spec["base"] if spec["driver"] == "cast" else spec
        return conversions.stored_array(
            info,
            self._handler._metadata_key,
            cast=spec["dtype"],
            metadata=spec["metadata"],
            ocdbt_options={k: v for k, v in spec["kvstore"].items() if k in _OCDBT_OPTIONS},
        )
