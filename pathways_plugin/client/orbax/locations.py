"""Teaches Orbax about s3:// and pathways://, and keeps the latter's arrays on the server."""

import asyncio
from typing import Any

import jax
import numpy as np
from etils import epath
from orbax.checkpoint._src.path import gcs_utils
from orbax.checkpoint._src.path import utils as path_utils
from orbax.checkpoint._src.serialization import jax_array_handlers, tensorstore_utils
from orbax.checkpoint.experimental.v1._src.context import context
from orbax.checkpoint.experimental.v1._src.layout import safetensors_layout

from pathways_plugin.checkpoints.wire_format import RAW, StorageFault, StoredArray
from pathways_plugin.client.orbax import conversions, registries
from pathways_plugin.client.orbax.handler import WorkerArrayHandler
from pathways_plugin.client.patches import wrap
from pathways_plugin.common import storage
from pathways_plugin.common.user_folders import SCHEME

_S3 = "s3://"


def install_schemes() -> None:
    """As on gs://, a checkpoint in S3 is finalised without being renamed."""
    gcs_utils._GCS_PATH_PREFIX = (*gcs_utils._GCS_PATH_PREFIX, _S3)

    @wrap(gcs_utils, "get_kvstore_for_gcs")
    def get_kvstore(original: Any, path: Any) -> Any:
        if str(path).startswith(SCHEME):
            from pathways_plugin.files import kvstore

            return kvstore.spec(str(path))
        return storage.kvstore(str(path)) if str(path).startswith(_S3) else original(path)

    @wrap(tensorstore_utils, "_use_gcs_driver")
    def has_a_driver(original: Any, path: str) -> bool:
        return path.startswith((_S3, SCHEME)) or original(path)

    @wrap(tensorstore_utils, "_normalize_path")
    def normalize(original: Any, path: str) -> Any:
        scheme = next((scheme for scheme in (_S3, SCHEME) if path.startswith(scheme)), "")
        return scheme + original(path.removeprefix(scheme))

    @wrap(path_utils, "recursively_copy_files")  # For snapshots. It uses `os.walk`.
    def copy_files(original: Any, src: Any, dst: Any, *, skip_paths: Any = None) -> None:
        if not str(src).startswith(SCHEME):
            original(src, dst, skip_paths=skip_paths)
            return
        skipped = {epath.Path(src, name) for name in skip_paths or ()}
        for folder, folders, files in epath.Path(src).walk():
            folders[:] = [name for name in folders if folder / name not in skipped]
            (target := epath.Path(dst) / folder.relative_to(src)).mkdir(parents=True, exist_ok=True)
            for name in files:
                if folder / name not in skipped:
                    (folder / name).copy(target / name)


def install_workers() -> None:
    """Whichever of Orbax's handlers the program has, and whatever its options."""

    def ours(handler: Any, infos: Any) -> Any:
        if (
            infos
            and conversions.eventual_folder(infos[0]).startswith(SCHEME)
            and not isinstance(handler, WorkerArrayHandler)
        ):
            return WorkerArrayHandler(registries.workers(), handler)
        return None

    @wrap(jax_array_handlers.ArrayHandler, "serialize")
    def serialize(original: Any, self: Any, values: Any, infos: Any, args: Any = None) -> Any:
        if handler := ours(self, infos):
            return handler.serialize(values, infos, args)
        return original(self, values, infos, args)

    @wrap(jax_array_handlers.ArrayHandler, "deserialize")
    def deserialize(original: Any, self: Any, infos: Any, args: Any = None) -> Any:
        if handler := ours(self, infos):
            return handler.deserialize(infos, args)
        return original(self, infos, args)

    @wrap(safetensors_layout.SafetensorsLayout, "_load")
    async def load(original: Any, self: Any, file_index: Any, abstract_state: Any) -> Any:
        wanted = _for_the_workers(file_index, abstract_state or {})
        rest = abstract_state and {n: a for n, a in abstract_state.items() if n not in wanted}
        arrays = await original(self, file_index, rest)
        if wanted:
            stored = [_stored(name, file_index[name]) for name in wanted]
            limit = context.get_context().memory_options.read_concurrent_bytes
            read = registries.workers().read
            try:
                results = await asyncio.to_thread(read, stored, list(wanted.values()), limit)
            except StorageFault as fault:
                raise fault.error from None
            arrays = dict(sorted({**arrays, **dict(zip(wanted, results, strict=True))}.items()))
        return arrays


def _for_the_workers(file_index: Any, abstract_state: Any) -> dict[str, Any]:
    """Leaves out what is missing or of another shape, for Orbax to raise its own error."""
    wanted = {}
    for name, leaf in abstract_state.items():
        entry = file_index.get(name)
        if entry and str(entry.path).startswith(SCHEME) and entry.info["shape"] == [*leaf.shape]:
            sharding = getattr(leaf, "sharding", None) or safetensors_layout._replicated_sharding()
            if conversions.is_remote(sharding):
                dtype = jax.dtypes.canonicalize_dtype(leaf.dtype)
                wanted[name] = jax.ShapeDtypeStruct(leaf.shape, dtype, sharding=sharding)
    return wanted


def _stored(name: str, entry: Any) -> StoredArray:
    dtype = np.dtype(safetensors_layout._get_array_properties(entry.info)[1])
    facts = {"offset": entry.data_start + entry.info["data_offsets"][0], "dtype": dtype.name}
    return StoredArray(str(entry.path), name, RAW, metadata=facts)
