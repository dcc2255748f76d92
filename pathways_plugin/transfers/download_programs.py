"""The plugin program that sends arrays to the client, on a transfer stream."""

import functools

from pathways_plugin.common.errors import StatusError, invalid
from pathways_plugin.protocol.host_data import Bytes
from pathways_plugin.protocol.plugin_text import Fields
from pathways_plugin.runtime.dispatcher import Array
from pathways_plugin.runtime.interface import Fetched, Shard
from pathways_plugin.server.plugins import Outcome, PluginProgram
from pathways_plugin.server.session import Session
from pathways_plugin.transfers import host_buffers, wire_format
from pathways_plugin.transfers.server import find_stream

# Of the arrays that come with the first. The server may hold a copy of them all at once.
_MAX_FETCH_BYTES = 2**28


def fetch_program(session: Session, fields: Fields) -> PluginProgram:
    stream, may_share = find_stream(session, fields), fields.get("reads_server", bool)
    devices, shards = fields.devices(session.allotment.specs), fields.integers("shards")
    if not shards or shards != sorted(set(shards) & set(range(len(devices)))):
        raise invalid(f"{fields.path}.shards is {shards}, for {len(devices)} devices.")
    may_share_workers = fields.get("reads_workers", bool)
    budget = min(_MAX_FETCH_BYTES, session.server.limits.max_transfer_size) // len(shards)

    def send(count: int, chosen: dict[int, Array], fetched: Fetched) -> None:
        comes, inline, large = bytearray(count), [], list[Shard]()
        for (place, array), parts in zip(chosen.items(), fetched, strict=True):
            if parts:
                comes[place] = 1
                if array.spec.shard_bytes <= wire_format.MAX_INLINE_BYTES:
                    inline += [part.tobytes() for part in parts]  # type: ignore[union-attr]
                else:
                    large += parts
        stream.answer(b"".join([comes, *inline]))
        for shard in large:
            data = host_buffers.as_download(shard)
            stream.answer_download(
                data, may_share if isinstance(data, Bytes) else may_share_workers
            )

    def run(handles: list[int], thread: int) -> Outcome:
        try:
            firsts = session.arrays.get(handles[:1])
            if not firsts or len(firsts[0].spec.devices) != len(devices):
                raise invalid(f"{fields.path} takes arrays with {len(devices)} shards.")
        except StatusError as error:
            stream.answer_error(error)
            return [], []
        chosen, room = {0: firsts[0]}, budget - firsts[0].spec.shard_bytes
        for place, array in enumerate(session.arrays.find(handles[1:]), 1):
            if array and (size := array.spec.shard_bytes) <= room:
                chosen[place], room = array, room - size
        receive = functools.partial(send, len(handles), chosen)
        session.dispatcher.fetch_ready([*chosen.values()], shards, receive, stream.answer_error)
        return [], []

    return PluginProgram(devices, run)
