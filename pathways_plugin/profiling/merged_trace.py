"""Makes one XSpace of several processes' traces, laid out like that of plain JAX's one process."""

import itertools
import re
from collections.abc import Container, Sequence
from typing import Any

from pathways_plugin.common.logs import logger
from pathways_plugin.profiling import xprof
from pathways_plugin.profiling.traces import Trace
from pathways_plugin.rpc import framing

_DEVICE = re.compile(rb"(/device:\w+:)\d+")


def merge(traces: Sequence[Trace]) -> bytes:
    """The first trace is the client's. Chunked traces are left out."""
    whole = [trace for trace in traces if not trace.is_chunked]
    if sum(len(trace.xspace) for trace in whole) > framing.MAX_MESSAGE_BYTES:
        logger.warning(
            "this profile is too large to hold as one, so only its files show the workers."
        )
        whole = whole[:1]
    if len(whole) < 2:
        return b"".join(trace.xspace for trace in whole)
    first, *others = sorted(whole, key=lambda trace: trace.started_ns)
    space = xprof.XSpace.FromString(first.xspace)
    for trace in others:
        other = xprof.XSpace.FromString(trace.xspace)
        space.errors.extend(other.errors)
        space.warnings.extend(other.warnings)
        for plane in other.planes:
            for line in plane.lines:
                line.timestamp_ns += trace.started_ns - first.started_ns
            _add_plane(space, plane)
    return bytes(space.SerializeToString())


def _add_plane(space: Any, plane: Any) -> None:
    named = {known.name: known for known in space.planes}
    if plane.name in named and (device := _DEVICE.fullmatch(plane.name)):
        # Each worker counts its devices from 0.
        names = (b"%s%d" % (device[1], number) for number in itertools.count())
        plane.name = next(name for name in names if name not in named)
    if plane.name in named:
        _join(named[plane.name], plane)
    else:
        plane.id = _unused(plane.id, {known.id for known in space.planes})
        space.planes.append(plane)


def _join(target: Any, plane: Any) -> None:
    """Adds a plane to another of the same name. Events and stats refer to their metadata by id,
    and each plane has its own ids, so those of `plane` are renumbered."""
    numbers = {entry.name: number for number, entry in target.stat_metadata.items()}
    fresh = itertools.count(max(target.stat_metadata, default=0) + 1)
    stats = {}
    for number, entry in plane.stat_metadata.items():
        if entry.name not in numbers:
            entry.id = numbers[entry.name] = next(fresh)
            target.stat_metadata[entry.id].CopyFrom(entry)
        stats[number] = numbers[entry.name]

    def renumber(values: Any) -> None:
        for stat in values:
            stat.metadata_id = stats.get(stat.metadata_id, 0)
            if stat.HasField("ref_value"):
                stat.ref_value = stats.get(stat.ref_value, 0)

    renumber(plane.stats)
    known = {stat.metadata_id for stat in target.stats}
    target.stats.extend(stat for stat in plane.stats if stat.metadata_id not in known)
    # A plane with no lines lists programs under their ids, which events elsewhere refer to.
    shift = max(target.event_metadata, default=0) + 1 if plane.lines else 0
    for number, entry in plane.event_metadata.items():
        if (number + shift) not in target.event_metadata:
            renumber(entry.stats)
            entry.id, entry.child_id[:] = number + shift, [id + shift for id in entry.child_id]
            target.event_metadata[entry.id].CopyFrom(entry)
    taken = {line.id for line in target.lines}
    for line in plane.lines:
        if line.id in taken:
            line.id = line.display_id = _unused(line.id, taken)
        taken.add(line.id)
        for event in line.events:
            event.metadata_id += shift
            renumber(event.stats)
        target.lines.append(line)


def _unused(number: int, taken: Container[int]) -> int:
    return next(free for free in itertools.count(number) if free not in taken)
