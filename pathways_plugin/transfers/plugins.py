"""The programs that tie a lane's transfers to arrays. See transfers/wire_format.py."""

from collections.abc import Sequence

from pathways_plugin.common.errors import StatusError, invalid
from pathways_plugin.common.specs import ArraySpec, HostArray
from pathways_plugin.protocol import host_data
from pathways_plugin.protocol.plugin_text import Fields
from pathways_plugin.runtime.interface import Staged
from pathways_plugin.runtime.operations import Operation
from pathways_plugin.server.plugin_fields import read_array, read_devices
from pathways_plugin.server.plugins import Outcome, Plugin
from pathways_plugin.server.session import Session
from pathways_plugin.transfers.streams import Lane, Relay


def find_lane(session: Session, fields: Fields) -> Lane:
    number = fields.get("lane", int)
    if number not in session.lanes:
        raise invalid(f"{fields.path}.lane is {number}, and this session has no such lane.")
    return session.lanes[number]


def read(session: Session, fields: Fields) -> Plugin:
    lane, may_lend = find_lane(session, fields), fields.get("may_lend", bool, False)

    def on_end(error: StatusError | None) -> None:
        if error:
            lane.answer_error(error)

    def send(value: HostArray) -> None:
        lane.answer_data(host_data.to_buffer(value), may_lend)

    def run(handles: list[int], stream: int) -> Outcome:
        try:
            for array in session.arrays.get(handles):
                if not session.dispatcher.stage(array, lane.answer_staged, on_end):
                    session.dispatcher.fetch(array, send, on_end)
        except StatusError as error:
            lane.answer_error(error)
        return [], []

    return Plugin(read_devices(session, fields), run)


def upload(session: Session, fields: Fields) -> Plugin:
    lane, spec = find_lane(session, fields), read_array(session, fields)
    # For each device, which of the upload's equal parts it gets.
    places = fields.integers("parts")
    count = len(set(places))
    if len(places) != len(spec.devices) or set(places) != set(range(count)):
        raise invalid(f"{fields.path}.parts does not give each shard of {spec} a part.")
    if fields.get("relayed", bool, False):
        return _relayed_upload(session, lane, spec, places)

    def run(handles: list[int], stream: int) -> Outcome:
        data = lane.claim_upload()

        def parts() -> list[HostArray]:
            whole = host_data.from_buffer(data.data, spec.dtype, (count, *spec.shard_shape))
            distinct = [whole[index, ...] for index in range(count)]
            return [distinct[place] for place in places]

        return [session.dispatcher.put(spec, [data.operation] * count, parts)], []

    return Plugin(spec.devices, run)


def _relayed_upload(session: Session, lane: Lane, spec: ArraySpec, places: Sequence[int]) -> Plugin:
    stream, staging = session.dispatcher, session.dispatcher.staging
    if not staging or not spec.shard_bytes or spec.dtype.hasobject:
        raise invalid(f"This server cannot relay an upload of {spec}.")
    owners = [list[int]() for _ in set(places)]
    for device, place in zip(spec.devices, places, strict=True):
        owners[place].append(device)

    def run(handles: list[int], _: int) -> Outcome:
        operation, parts = Operation(), list[Staged]()
        try:
            array = stream.put(spec, [operation] * len(owners), lambda: [parts[p] for p in places])
        except StatusError as refusal:
            lane.answer_error(refusal)
            raise
        parts += [staging.make_room(tuple(devices), spec.shard_bytes) for devices in owners]
        lane.begin_relay(Relay(parts, operation, stream.queue, session.host_buffers.uploading))
        return [array], []

    return Plugin(spec.devices, run)
