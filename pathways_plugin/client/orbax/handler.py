"""Orbax's handler for `jax.Array`, with the reading and writing left to the workers."""

import asyncio
from typing import Any

from orbax.checkpoint._src.futures import future
from orbax.checkpoint._src.path import async_path
from orbax.checkpoint._src.serialization import jax_array_handlers as stock
from orbax.checkpoint._src.serialization import types

from pathways_plugin.checkpoints.client import WorkerStorage
from pathways_plugin.client.orbax import restoring, saving
from pathways_plugin.client.orbax.conversions import is_remote


class WorkerArrayHandler(stock.ArrayHandler):  # type: ignore[misc]
    """Arrays on this process's own devices are left to Orbax."""

    def __init__(self, workers: WorkerStorage, like: Any) -> None:
        """`like` is one of Orbax's handlers, whose options this one takes."""
        self.__dict__ = dict(vars(like))
        self._workers = workers

    async def serialize(self, values: Any, infos: Any, args: Any = None) -> list[Any]:
        args = args or [types.SaveArgs()] * len(values)
        types.check_input_arguments(values, infos, args)
        items = list(zip(values, infos, args, strict=True))
        local = [item for item in items if not is_remote(item[0].sharding)]
        futures = list(await super().serialize(*zip(*local, strict=True))) if local else []
        if remote := [item for item in items if is_remote(item[0].sharding)]:
            commit = saving.Save(self, self._workers, remote).commit(after=futures)
            return [future.CommitFutureAwaitingContractedSignals(commit, name="pathways_workers")]
        return futures

    async def deserialize(self, infos: Any, args: Any = None) -> list[Any]:
        if args is None:
            return list(await super().deserialize(infos, args))  # Which raises Orbax's own error.
        types.check_input_arguments(infos, args)
        await asyncio.gather(*(info.await_path_creation() for info in infos))
        has_shardings = await async_path.exists(infos[0].parent_dir / stock._SHARDING_FILE_NAME)
        targets = await stock._deserialize_shardings(infos, args, has_shardings)
        items = list(zip(infos, args, targets, strict=True))
        results: dict[int, Any] = {}
        if local := [item for item in items if not is_remote(item[2])]:
            arrays = await stock._deserialize_arrays(
                *zip(*local, strict=True), self._metadata_key, self._array_metadata_store
            )
            results.update(zip(map(id, local), arrays, strict=True))
        if remote := [item for item in items if is_remote(item[2])]:
            arrays = await restoring.restore(self, self._workers, remote)
            results.update(zip(map(id, remote), arrays, strict=True))
        return [results[id(item)] for item in items]


class CloudPathwaysArrayHandler(WorkerArrayHandler):
    """Ours under the name of Google's, for a program that asks Orbax for that one.

    MaxText's training engine checks the name. The handler in Orbax's global registry must not have
    it: there MaxText takes it to mean that OCDBT cannot be read, and reads through the client.
    """
