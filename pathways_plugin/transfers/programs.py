"""The plugin programs that upload and download arrays on a transfer stream."""

import functools

import numpy as np

from pathways_plugin.common.errors import StatusError, invalid
from pathways_plugin.protocol.plugin_text import Fields
from pathways_plugin.runtime.dispatcher import Array
from pathways_plugin.runtime.interface import Fetched, Shard
from pathways_plugin.server.plugins import Outcome, PluginProgram
from pathways_plugin.server.session import Session
from pathways_plugin.transfers import host_buffers, wire_format
from pathways_plugin.transfers.server import LocalShard, StreamedUpload, find_stream

# The most that one read brings beyond its first array, as the server may hold a copy of it all.
_MAX_FETCH_BYTES = 2**28


def upload_program(session: Session, fields: Fields) -> PluginProgram:
    """`parts` says, for each device, which of the uploaded shards is its own."""
    stream, spec = find_stream(session, fields), fields.array(session.allotment.specs)
    parts, buffers = fields.integers("parts"), session.host_buffers
    holders = [list[int]() for _ in set(parts)]  # The devices that get each uploaded shard.
    if len(parts) != len(spec.devices) or set(parts) != set(range(len(holders))):
        raise invalid(f"{fields.path}.parts does not give each shard of {spec} a part.")
    if not (size := spec.shard_bytes) or spec.dtype.hasobject:
        raise invalid(f"A transfer stream cannot carry {spec}.")
    for device, part in zip(spec.devices, parts, strict=True):
        holders[part].append(device)
    is_large = size * len(holders) > wire_format.MAX_SMALL_BYTES
    staging = session.dispatcher.driver.staging if is_large else None

    def run(handles: list[int], thread: int) -> Outcome:
        upload = StreamedUpload(len(holders), size)

        def shards() -> list[Shard]:
            distinct: list[Shard] = [
                np.ndarray(spec.shard_shape, spec.dtype, s.data) if isinstance(s, LocalShard) else s
                for s in upload.shards
            ]
            return [distinct[part] for part in parts]

        try:
            if not session.server.allotments.is_cluster:  # The bytes take this machine's memory.
                buffers.check_room(upload.size)
            places = [
                staging.allocate(tuple(d), size) if staging else LocalShard(size) for d in holders
            ]
            array = session.dispatcher.put(spec, [upload.operation] * len(holders), shards)
            upload.shards = places
        finally:  # The bytes come even if it is refused.
            stream.expect(upload)
        return [array], []

    return PluginProgram(spec.devices, run, outputs=[spec])


def fetch_program(session: Session, fields: Fields) -> PluginProgram:
    stream, may_share = find_stream(session, fields), fields.get("may_share", bool, False)
    devices, shards = fields.devices(session.allotment.specs), fields.integers("shards")
    if not shards or shards != sorted(set(shards) & set(range(len(devices)))):
        raise invalid(f"{fields.path}.shards is {shards}, for {len(devices)} devices.")
    budget = min(_MAX_FETCH_BYTES, session.server.limits.max_transfer_size) // len(shards)

    def send(count: int, chosen: dict[int, Array], fetched: Fetched) -> None:
        comes, inline, large = bytearray(count), [], list[Shard]()
        for (place, array), parts in zip(chosen.items(), fetched, strict=True):
            if parts:
                comes[place] = 1
                if array.spec.shard_bytes <= wire_format.MAX_SMALL_BYTES:
                    inline += [p if type(p) is bytes else p.tobytes() for p in parts]  # type: ignore[union-attr]
                else:
                    large += parts
        stream.answer(b"".join([comes, *inline]))
        for shard in large:
            stream.answer_download(host_buffers.as_download(shard), may_share)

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

    return PluginProgram(devices, run, outputs=())
