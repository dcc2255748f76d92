"""A session's staged bytes in a device process. transfers/staging.py is the head's side."""

import functools
from collections.abc import Callable

from pathways_plugin.cluster import messages
from pathways_plugin.common.errors import Code, StatusError
from pathways_plugin.common.specs import ArraySpec, HostArray
from pathways_plugin.protocol import host_data
from pathways_plugin.transfers import shared_memory


class StagedBlocks(dict[int, memoryview]):
    """Each block of bytes, by its id."""

    def __missing__(self, id: int) -> memoryview:
        raise StatusError(Code.DATA_LOSS, "A transfer was cut short, as its process was replaced.")

    def keep(self, id: int, shard: HostArray) -> tuple[str, int]:
        self[id] = block = memoryview(host_data.to_buffer(shard))
        return shared_memory.challenge(), shared_memory.address_of(block)

    def as_shard(self, id: int, spec: ArraySpec) -> HostArray:
        return host_data.from_buffer(self[id], spec.dtype, spec.shard_shape)

    def prepare_write(self, message: messages.WriteStaged) -> Callable[[], bool]:
        """Gives the function that does it, which may take long."""
        if not message.offset and message.staged not in self:
            self[message.staged] = host_data.new_buffer(message.size)
        return functools.partial(_write, message, self[message.staged][message.offset :])


def _write(message: messages.WriteStaged, into: memoryview) -> bool:
    if isinstance(source := message.source, messages.InMemory):
        if not shared_memory.readable(source.head):
            return False
        return shared_memory.try_to_read(source.pid, source.address, into[: source.size])
    into[: len(source)] = source
    return True
