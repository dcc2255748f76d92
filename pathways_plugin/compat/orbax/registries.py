"""Puts our handler where Orbax looks for one, and teaches Orbax about s3://."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from orbax.checkpoint._src.metadata import array_metadata_store
from orbax.checkpoint._src.path import gcs_utils
from orbax.checkpoint._src.serialization import (
    cloud_pathways_array_handler,
    jax_array_handlers,
    pathways_handler_registry,
    tensorstore_utils,
    type_handler_registry,
)

from pathways_plugin.compat.orbax.handler import WorkerArrayHandler, Workers
from pathways_plugin.compat.patches import pathwaysutils_handler, wrap

_S3 = "s3://"
# Options of v1 for reading once and broadcasting, which the workers have no need of.
_BROADCAST_OPTIONS = ("replica_axis_index", "primary_replica_id", "broadcast_memory_limit_bytes",
                      "broadcast_memory_scaling_factor")  # fmt: skip


def register(workers: Workers, replace_any: bool) -> None:
    def make_handler(**options: Any) -> WorkerArrayHandler:
        options.setdefault("array_metadata_store", array_metadata_store.Store())
        ignored = (*_BROADCAST_OPTIONS, "timeout", "use_ocdbt")
        return WorkerArrayHandler(workers, **{k: v for k, v in options.items() if k not in ignored})

    # v1 builds a registry of its own, with Google's handler from this function.
    pathways_handler_registry._get_pathways_persistence_array_handler = make_handler
    if replace_any or not _was_chosen_by_hand(type_handler_registry.get_type_handler(jax.Array)):
        type_handler_registry.GLOBAL_TYPE_HANDLER_REGISTRY.add(
            jax.Array, make_handler(), override=True, ignore_warnings=True
        )


def _was_chosen_by_hand(handler: Any) -> bool:
    if type(handler) is cloud_pathways_array_handler.CloudPathwaysArrayHandler:
        return not pathwaysutils_handler.has_run()
    return type(handler) is not jax_array_handlers.ArrayHandler or handler.has_dispatcher()


@functools.cache
def allow_s3(kvstore: Callable[[str], dict[str, Any]]) -> None:
    """Upstream limit: Orbax takes s3:// for a relative path. Treated like gs://, a checkpoint is
    finalised by a marker file, as an object store cannot rename."""
    gcs_utils._GCS_PATH_PREFIX = (*gcs_utils._GCS_PATH_PREFIX, _S3)

    @wrap(gcs_utils, "get_kvstore_for_gcs")
    def get_kvstore(original: Any, path: Any) -> Any:
        return kvstore(str(path)) if str(path).startswith(_S3) else original(path)

    @wrap(tensorstore_utils, "_use_gcs_driver")
    def is_object_store(original: Any, path: str) -> bool:
        return path.startswith(_S3) or original(path)

    @wrap(tensorstore_utils, "_normalize_path")
    def normalize(original: Any, path: str) -> Any:
        return _S3 + original(path[len(_S3) :]) if path.startswith(_S3) else original(path)
