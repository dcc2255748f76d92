"""pathwaysutils' older way to reshard."""

from pathways_plugin.errors import invalid
from pathways_plugin.runtime.arrays import Array
from pathways_plugin.server.plugins import Outcome, Plugin, check_arguments
from pathways_plugin.server.plugins.fields import read_devices, read_placed
from pathways_plugin.server.session import Session
from pathways_plugin.wire.plugin_text import Fields

_TILING = "xla_hlo_sharding"


def reshard(session: Session, fields: Fields) -> Plugin:
    sources, targets = fields.children("inSharding"), fields.children("outSharding")
    if len(sources) != len(targets):
        raise invalid(f"{fields.path}.outSharding has {len(targets)} items, not {len(sources)}.")
    devices = [read_devices(session, sharding) for sharding in sources + targets]
    for sharding in sources + targets:
        sharding.decoded(_TILING)  # The rest has to wait for the arrays' shapes.
    donates = fields.get("donateInput", bool, False)

    def move(array: Array, source: Fields, target: Fields) -> Array:
        old, new = (
            read_placed(session, side, array.spec.shape, array.spec.dtype, _TILING)
            for side in (source, target)
        )
        check_arguments(source.path, [array], [old])
        old = old.with_memory_kind(array.spec.memory_kind)
        tiled = session.stream.regroup(old, [(array, i) for i in range(len(old.devices))])
        return session.stream.reshard(tiled, new)

    def run(handles: list[int], stream: int) -> Outcome:
        if len(handles) != len(sources):
            raise invalid(f"{fields.path} takes {len(sources)} arrays, not {len(handles)}.")
        results = list(map(move, session.arrays.get(handles), sources, targets))
        if donates:
            session.arrays.give_away(handles)
        return results, results

    donated = tuple(range(len(sources))) if donates else ()
    return Plugin(devices[0] if devices else (0,), run, donated=donated)
