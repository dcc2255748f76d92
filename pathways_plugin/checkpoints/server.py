"""Plugin programs that save and restore arrays: Google's, and those of our own Orbax handler."""

import dataclasses
import math
import weakref
from collections.abc import Callable, Sequence

from pathways_plugin.checkpoints import tasks
from pathways_plugin.checkpoints.wire_format import RAW, StoredArray
from pathways_plugin.common import permissions, storage
from pathways_plugin.common.errors import invalid
from pathways_plugin.common.specs import ArraySpec
from pathways_plugin.common.user_folders import SCHEME, UserFolder
from pathways_plugin.protocol import arrays, messages
from pathways_plugin.protocol.plugin_text import Fields
from pathways_plugin.runtime.dispatcher import Array
from pathways_plugin.runtime.tasks import Task
from pathways_plugin.server.plugins import Outcome, PluginProgram, check_arguments
from pathways_plugin.server.session import Session

_TILING = "b64_hlo_sharding_string"
_OCDBT_OPTIONS = {"config": dict, "assume_config": bool, "target_data_file_size": int}


@dataclasses.dataclass
class HeldSnapshot:
    """Arrays' values in host memory, waiting to be saved."""

    arrays: Sequence[Array]


class _Snapshots(weakref.WeakValueDictionary[int, HeldSnapshot]):
    """A session's, by the number that its client gave each."""


def _run_task(
    session: Session, task: Task, arguments: Sequence[Array] = (), outputs: Sequence[ArraySpec] = ()
) -> Outcome:
    *results, completion = session.dispatcher.run_task(task, arguments, outputs)
    return results, [completion]


def _capture(
    session: Session, name: str, handles: list[int], wanted: list[ArraySpec]
) -> HeldSnapshot:
    arguments = session.arrays.get(handles)
    check_arguments(name, arguments, wanted)
    specs = [want.with_dtype(got.spec.dtype) for want, got in zip(wanted, arguments, strict=True)]
    return HeldSnapshot(_run_task(session, tasks.Snapshot(specs), arguments, specs)[0])


def _location(fields: Fields, name: str, read: Callable[[], str]) -> str:
    """Checks a URL now. A local path is checked in the task, as the file system may be slow."""
    location = fields.check(name, read)
    if not location.startswith(("/", SCHEME)):
        fields.check(name, lambda: storage.resolve(location))
    return location


def _location_and_name(fields: Fields) -> tuple[str, str]:
    location = _location(fields, "b64_location", lambda: fields.decoded("b64_location").decode())
    return location, fields.check("b64_name", lambda: fields.decoded("b64_name").decode())


def write(session: Session, fields: Fields) -> PluginProgram:
    return _write_all(session, fields.path, [fields])


def write_bulk(session: Session, fields: Fields) -> PluginProgram:
    return _write_all(session, fields.path, fields.children("write_requests"))


def _write_all(session: Session, name: str, requests: list[Fields]) -> PluginProgram:
    specs = [r.placed(session.allotment.specs, r.shape("shape"), tiling=_TILING) for r in requests]
    stored = [
        tasks.plain_zarr(*_location_and_name(request), spec.shard_shape, spec.shape)
        for request, spec in zip(requests, specs, strict=True)
    ]
    options = _shortest_timeout(session, requests)

    def run(handles: list[int], thread: int) -> Outcome:
        taken = _capture(session, name, handles, specs).arrays
        items = [(array.spec, place) for array, place in zip(taken, stored, strict=True)]
        return _run_task(session, tasks.Write(items, options), taken)

    return PluginProgram(specs[0].devices if specs else (0,), run)


def read(session: Session, fields: Fields) -> PluginProgram:
    return _read_all(session, [fields])


def read_bulk(session: Session, fields: Fields) -> PluginProgram:
    return _read_all(session, fields.children("read_requests"))


def _read_all(session: Session, requests: list[Fields]) -> PluginProgram:
    items = []
    for request in requests:
        spec = _array_to_read(session, request)
        items.append((spec, StoredArray(*_location_and_name(request), cast=spec.dtype.name)))
    return _reader(session, items, _shortest_timeout(session, requests))


def _array_to_read(session: Session, fields: Fields) -> ArraySpec:
    if (old := "b64_shape_proto_string") in fields:  # As older pathwaysutils spells it.
        proto = fields.check(old, lambda: messages.XlaShape.FromString(fields.decoded(old)))
        dtype = fields.check(old, lambda: arrays.dtype_of_primitive(proto.element_type))
        shape = fields.check(old, lambda: arrays.checked_shape(proto.dimensions))
    else:
        described, kind = fields.child("shape"), "xla_primitive_type_str"
        dtype = described.check(kind, lambda: arrays.dtype_with_xla_name(described.get(kind, str)))
        shape = described.shape("dimensions") if "dimensions" in described else ()
    return fields.placed(session.allotment.specs, shape, dtype, _TILING)


def _shortest_timeout(session: Session, requests: list[Fields]) -> tasks.StorageOptions:
    return tasks.StorageOptions(
        UserFolder.of(session.caller), min(map(Fields.timeout, requests), default=1)
    )


def _reader(
    session: Session, items: list[tuple[ArraySpec, StoredArray]], options: tasks.StorageOptions
) -> PluginProgram:
    task, specs = tasks.Read(items, options), [spec for spec, _ in items]
    return PluginProgram(run=lambda handles, thread: _run_task(session, task, outputs=specs))


def check_folder(session: Session, fields: Fields) -> PluginProgram:
    witness = fields.child("witness", optional=True)
    task = tasks.CheckFolder(
        UserFolder.of(session.caller),
        _location(fields, "location", lambda: fields.get("location", str)),
        witness.get("path", str, ""),
        witness.get("sha256", str, ""),
        fields.timeout(),
        _access(fields),
    )
    return PluginProgram(run=lambda handles, thread: _run_task(session, task))


def _access(fields: Fields) -> int:
    if (access := fields.get("access", int, 0)) not in (0, permissions.READ, permissions.WRITE):
        raise invalid(f"{fields.path}.access must be 5 to read or 7 to write, not {access}.")
    return access


def snapshot(session: Session, fields: Fields) -> PluginProgram:
    """Copies its arguments to host memory, and keeps them until the client drops this program."""
    specs = [array.array(session.allotment.specs) for array in fields.children("arrays")]
    held = session.state(_Snapshots)[fields.get("number", int)] = HeldSnapshot(())

    def run(handles: list[int], thread: int) -> Outcome:
        held.arrays = _capture(session, fields.path, handles, specs).arrays
        return [], []

    return PluginProgram(specs[0].devices if specs else (0,), run)


def save(session: Session, fields: Fields) -> PluginProgram:
    requests, options = fields.children("arrays"), _options(session, fields)
    taken = [_from_snapshot(session, request) for request in requests]
    items = [(a.spec, _stored(r)) for a, r in zip(taken, requests, strict=True)]
    task = tasks.Write(items, options)
    return PluginProgram(run=lambda handles, thread: _run_task(session, task, taken))


def _from_snapshot(session: Session, fields: Fields) -> Array:
    held, index = (
        session.state(_Snapshots).get(fields.get("snapshot", int)),
        fields.get("index", int),
    )
    if held is None or not 0 <= index < len(held.arrays):
        raise invalid(f"{fields.path}.snapshot and index name no array that this session took.")
    return held.arrays[index]


def restore(session: Session, fields: Fields) -> PluginProgram:
    items = [(r.array(session.allotment.specs), _stored(r)) for r in fields.children("arrays")]
    return _reader(session, items, _options(session, fields))


def _options(session: Session, fields: Fields) -> tasks.StorageOptions:
    if (max_bytes := fields.get("max_bytes", float, math.inf)) <= 0:
        raise invalid(f"{fields.path}.max_bytes must be positive, not {max_bytes:g}.")
    original_errors = fields.get("original_errors", bool, False)
    return tasks.StorageOptions(
        UserFolder.of(session.caller), fields.timeout(), max_bytes, original_errors
    )


def _stored(fields: Fields) -> StoredArray:
    if (driver := fields.get("driver", str)) not in ("zarr", "zarr3", RAW):
        raise invalid(f"{fields.path}.driver must be zarr, zarr3 or raw, not {driver[:40]!r}.")
    options = fields.child("ocdbt_options", optional=True)
    return StoredArray(
        location=_location(fields, "location", lambda: fields.get("location", str)),
        name=fields.get("name", str),
        driver=driver,
        ocdbt=fields.get("ocdbt", bool, False),
        metadata_key=fields.get("metadata_key", str, ""),
        cast=fields.get("cast", str, ""),
        metadata=fields.get("metadata", dict, {}),
        ocdbt_options={k: options.get(k, t) for k, t in _OCDBT_OPTIONS.items() if k in options},
        strict=fields.get("strict", bool, True),
        may_lack_chunks=fields.get("may_lack_chunks", bool, False),
    )
