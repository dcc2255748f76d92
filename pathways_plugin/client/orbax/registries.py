"""Puts our handler where Orbax looks for one."""

import functools
import sys
from typing import Any

import jax
from orbax.checkpoint._src.metadata import array_metadata_store
from orbax.checkpoint._src.serialization import (
    cloud_pathways_array_handler,
    jax_array_handlers,
    pathways_handler_registry,
    type_handler_registry,
)
from orbax.checkpoint._src.serialization.pathways_types import CheckpointingImpl
from orbax.checkpoint.experimental.v1._src.layout import safetensors_layout
from orbax.checkpoint.experimental.v1._src.serialization import registration

from pathways_plugin.checkpoints.client import DEFAULT_TIMEOUT_SECONDS, WorkerStorage
from pathways_plugin.client.orbax.conversions import is_remote
from pathways_plugin.client.orbax.handler import CloudPathwaysArrayHandler, WorkerArrayHandler
from pathways_plugin.client.patches import installing, table, wrap
from pathways_plugin.common.logs import logger

# Options that only other handlers take: Google's, and the one that reads once and broadcasts.
_UNNEEDED = ("timeout", "use_ocdbt", "replica_axis_index", "primary_replica_id", "broadcast_")

_workers: WorkerStorage | None = None  # The latest registration sets it.


def register_by_default() -> None:
    """Carries out ENABLE_PATHWAYS_PERSISTENCE, unless the program chose a handler itself."""
    if _workers is None:
        register(DEFAULT_TIMEOUT_SECONDS, replace_any=False)


def register(timeout: float, replace_any: bool) -> None:
    global _workers
    _workers = WorkerStorage(timeout)
    present = type_handler_registry.get_type_handler(jax.Array)
    if replace_any or not _was_chosen_by_hand(present):
        keeps_options = _is_stock(present) or isinstance(present, WorkerArrayHandler)
        handler = WorkerArrayHandler(_workers, present if keeps_options else _stock_handler({}))
        type_handler_registry.GLOBAL_TYPE_HANDLER_REGISTRY.add(
            jax.Array, handler, override=True, ignore_warnings=True
        )
    installing.install(table.FOR_CHECKPOINTS, required=True)


def workers() -> WorkerStorage:
    return _workers or WorkerStorage(DEFAULT_TIMEOUT_SECONDS)


def install_choice_of_handler() -> None:
    """Gives our handler to Orbax v1's own registry, and to `pathways.register_type_handlers`."""

    @wrap(pathways_handler_registry, "get_pathways_array_handler")
    def choose(
        original: Any,
        use_single_replica_array_handler: bool = False,
        checkpointing_impl: Any = None,
        **options: Any,
    ) -> Any:
        assert _workers
        if checkpointing_impl is CheckpointingImpl.PERSISTENCE:
            return CloudPathwaysArrayHandler(_workers, _stock_handler(options))
        if checkpointing_impl is CheckpointingImpl.NO_DISPATCHER:  # MaxText's pre-training.
            return WorkerArrayHandler(_workers, _stock_handler(options))
        return original(use_single_replica_array_handler, checkpointing_impl, **options)

    # v1's own default is PERSISTENCE, but only programs that ask for it may get Google's name.
    @wrap(registration, "resolve_pathways_checkpointing_impl")
    def resolve(original: Any, context: Any) -> Any:
        return context.pathways_options.checkpointing_impl or CheckpointingImpl.NO_DISPATCHER


def _stock_handler(options: dict[str, Any]) -> Any:
    kept = {name: value for name, value in options.items() if not name.startswith(_UNNEEDED)}
    kept.setdefault("array_metadata_store", array_metadata_store.Store())
    return jax_array_handlers.ArrayHandler(**kept)


def _is_stock(handler: Any) -> bool:
    return type(handler) is jax_array_handlers.ArrayHandler and not handler.has_dispatcher()


def _was_chosen_by_hand(handler: Any) -> bool:
    if type(handler) is cloud_pathways_array_handler.CloudPathwaysArrayHandler:
        # `pathwaysutils.initialize()` registers this one unasked.
        return not getattr(sys.modules.get("pathwaysutils._initialize"), "_initialization_count", 0)
    return not _is_stock(handler)


def install_warnings() -> None:
    """Warns whenever Orbax still moves the workers' arrays through the client."""

    @functools.cache
    def warn(reason: str) -> None:
        logger.warning("this checkpoint's arrays pass through the client, because %s.", reason)

    by_hand = (
        "the program chose an Orbax ArrayHandler of its own. To use the workers with the options "
        "of one that is registered globally, call pathways_plugin.persistence.register() afterwards"
    )

    @wrap(jax_array_handlers, "_serialize_arrays")
    def serialize(original: Any, arrays: Any, *args: Any, **kwargs: Any) -> Any:
        if not kwargs.get("dispatcher") and any(is_remote(array.sharding) for array in arrays):
            warn(by_hand)
        return original(arrays, *args, **kwargs)

    @wrap(jax_array_handlers, "_deserialize_arrays")
    def deserialize(original: Any, infos: Any, args: Any, shardings: Any, *rest: Any) -> Any:
        if any(map(is_remote, shardings)):
            warn(by_hand)
        return original(infos, args, shardings, *rest)

    @wrap(safetensors_layout, "_plan_sharded_tensor")
    def plan(original: Any, entry: Any, wanted: Any) -> Any:
        if (sharding := getattr(wanted, "sharding", None)) is None or is_remote(sharding):
            warn(
                "Orbax reads safetensors files there. The workers read those at a pathways:// path"
            )
        return original(entry, wanted)
