"""One request for the values of arrays. reads.py and prefetching.py decide what to ask for."""

import contextlib
import dataclasses
import math
import threading
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax._src.array import ArrayImpl

from pathways_plugin.client import progress, servers
from pathways_plugin.common.errors import StatusError
from pathways_plugin.common.specs import HostArray
from pathways_plugin.compat.plugin_executable import (
    PluginExecutable,
    cache_programs,
    client_of,
    device_ids,
    distinct_tiles,
)
from pathways_plugin.transfers.client import MemoryGone, Tiling, TransferStream

# Held to delete an array, and to hand arrays to jaxlib for a request. We ask for arrays that other
# threads may be using, and jaxlib crashes if one is deleted as it takes them.
deleting = threading.RLock()
is_deleted = ArrayImpl.is_deleted  # What jaxlib knows, without asking the server.


@dataclasses.dataclass(frozen=True, eq=False)
class Group:
    """Arrays that can come in one request: the same devices have their distinct shards."""

    client: Any
    server: servers.ConnectedServer
    devices: tuple[int, ...]
    shards: tuple[int, ...]

    @property
    def is_guarded(self) -> bool:
        """jaxlib enforces the transfer guard. Plain JAX does not apply it to reads from a CPU."""
        is_on = jax.config.jax_transfer_guard_device_to_host not in (None, "allow")
        return is_on and self.client.platform != "cpu"


_group = cache_programs(Group)


@cache_programs
def plan(aval: Any, sharding: Any) -> tuple[Group, Tiling] | tuple[None, None]:
    """Nones for arrays that jaxlib has to read."""
    server = servers.of(client := client_of(sharding))
    shape, dtype = aval.shape, aval.dtype
    if not server or dtype.hasobject or not aval.size * dtype.itemsize:
        return None, None
    try:
        tiles, holders, _ = distinct_tiles(sharding, shape)
    except NotImplementedError:  # Its shards are no tiles, but partial sums.
        return None, None
    shard_shape = sharding.shard_shape(shape)
    tiling = Tiling(dtype, shape, shard_shape, math.prod(shard_shape) * dtype.itemsize, tiles)
    return _group(client, server, device_ids(sharding), tuple(holders)), tiling


def fetch(
    group: Group,
    arrays: Sequence[Any],
    tilings: Sequence[Tiling],
    on_answer: Callable[[], object] = lambda: None,
    in_jaxlib: contextlib.AbstractContextManager[Any] = deleting,
) -> list[HostArray | None]:
    """Waits for the first array. Gives its value, and those of the others that were ready by then.

    It raises if the first has failed, or if any has been deleted. `in_jaxlib` is held while this
    thread hands jaxlib the request.
    """

    def run_program() -> None:
        with in_jaxlib, deleting:
            for array in filter(is_deleted, arrays):
                array._check_if_deleted()
            _program(group, stream).start(*arrays)

    def ask() -> list[HostArray | None]:
        if bar := progress.bar:
            with bar.reading(sum(array.nbytes for array in arrays), stream):
                return stream.fetch(tilings, run_program, on_answer)
        return stream.fetch(tilings, run_program, on_answer)

    try:
        with contextlib.suppress(MemoryGone), group.server.streams.borrow() as stream:
            return ask()
        with group.server.streams.borrow() as stream:
            return ask()
    except StatusError as error:
        raise jax.errors.JaxRuntimeError(str(error)) from None


@cache_programs
def _program(group: Group, stream: TransferStream) -> PluginExecutable:
    return PluginExecutable(group.client, stream.describe_fetch(group.devices, group.shards))
