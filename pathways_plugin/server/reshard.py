"""Plugin programs that reshard: ours (`move`), and that of older pathwaysutils (`reshard`)."""

from pathways_plugin.common.errors import invalid
from pathways_plugin.common.specs import ArraySpec
from pathways_plugin.protocol.plugin_text import Fields
from pathways_plugin.runtime.dispatcher import Array
from pathways_plugin.server.plugins import Outcome, PluginProgram, check_arguments
from pathways_plugin.server.session import Session

_TILING = "xla_hlo_sharding"


def _move(session: Session, name: str, array: Array, old: ArraySpec, new: ArraySpec) -> Array:
    check_arguments(name, [array], [old])
    old = old.with_memory_kind(array.spec.memory_kind).with_layout(array.spec.layout)
    tiled = session.dispatcher.rearrange(old, [(array, i) for i in range(len(old.devices))])
    return session.dispatcher.reshard(tiled, new)


def move(session: Session, fields: Fields) -> PluginProgram:
    old, new = (fields.child(side).array(session.allotment.specs) for side in ("source", "target"))

    def run(handles: list[int], thread: int) -> Outcome:
        arrays = session.arrays.get(handles)
        if len(arrays) != 1 or (arrays[0].spec.dtype, old.shape) != (new.dtype, new.shape):
            raise invalid(f"{fields.path} takes one array to make {new} of.")
        session.note_waiter(thread)
        results = [_move(session, fields.path, arrays[0], old.with_dtype(new.dtype), new)]
        return results, results

    return PluginProgram(old.devices, run)


def reshard(session: Session, fields: Fields) -> PluginProgram:
    sources, targets = fields.children("inSharding"), fields.children("outSharding")
    if len(sources) != len(targets):
        raise invalid(f"{fields.path}.outSharding has {len(targets)} items, not {len(sources)}.")
    devices = [sharding.devices(session.allotment.specs) for sharding in sources + targets]
    for sharding in sources + targets:
        sharding.decoded(_TILING)  # The rest has to wait for the arrays' shapes.
    donates = fields.get("donateInput", bool, False)

    def move(array: Array, source: Fields, target: Fields) -> Array:
        old, new = (
            side.placed(session.allotment.specs, array.spec.shape, array.spec.dtype, _TILING)
            for side in (source, target)
        )
        return _move(session, source.path, array, old, new)

    def run(handles: list[int], thread: int) -> Outcome:
        if len(handles) != len(sources):
            raise invalid(f"{fields.path} takes {len(sources)} arrays, not {len(handles)}.")
        session.note_waiter(thread)
        results = list(map(move, session.arrays.get(handles), sources, targets))
        if donates:
            session.arrays.give_away(handles)
        return results, results

    donated = tuple(range(len(sources))) if donates else ()
    return PluginProgram(devices[0] if devices else (0,), run, donated=donated)
