"""Plans how the pieces of an array get from some workers to others."""

import collections
import functools
from typing import Any

from pathways_plugin.cluster.head.layout import Layout
from pathways_plugin.cluster.messages import MovePlan
from pathways_plugin.common.specs import ArraySpec
from pathways_plugin.compat import shards

_REMEMBERED_PLANS = 1024


@functools.lru_cache(_REMEMBERED_PLANS)
def plan(
    layout: Layout, source: ArraySpec, target: ArraySpec, by_tile: bool
) -> dict[int, MovePlan]:
    """Gives each worker's plan, by rank. With `by_tile` it reshards: each new shard is cut from
    the old ones that overlap it. Without, it copies: shard i goes whole to device i."""
    moves = collections.defaultdict[int, MovePlan](MovePlan)
    wanted: Any = shards.tiles(target) if by_tile else range(len(target.devices))
    holders: dict[Any, list[int]] = {}
    for index, tile in enumerate(shards.tiles(source) if by_tile else wanted):
        holders.setdefault(tile, []).append(index)
    pieces = 0
    for rank, own, indices in layout.parts(target):
        distinct = list(dict.fromkeys(wanted[index] for index in indices))  # Replicas travel once.
        move = moves[rank]
        move.target, move.shards = own, [distinct.index(wanted[index]) for index in indices]
        for part, tile in enumerate(distinct):
            for held, cut, paste in _overlaps(tile, holders) if by_tile else [(tile, ..., ...)]:
                choices = [layout.locate(source, index) for index in holders[held]]
                # Of the replicas, take one that is here already, or else spread the load.
                nearby = [choice for choice in choices if choice[0] == rank]
                sender, shard = nearby[0] if nearby else choices[rank % len(choices)]
                moves[sender].sends.setdefault(shard, []).append((pieces, cut, rank))
                move.receives.append((pieces, sender, part, paste))
                pieces += 1
    return dict(sorted(moves.items()))


def _overlaps(tile: shards.Tile, others: Any) -> list[tuple[shards.Tile, Any, Any]]:
    """Each other tile that has a part of this one, with that part's index in it and in this one."""
    found = []
    for other in others:
        common = [(max(a, c), min(b, d)) for (a, b), (c, d) in zip(tile, other, strict=True)]
        if all(start < stop for start, stop in common):
            found.append((other, _within(other, common), _within(tile, common)))
    return found


def _within(tile: shards.Tile, part: list[tuple[int, int]]) -> Any:
    if tuple(part) == tile:
        return ...
    return tuple(slice(a - start, b - start) for (a, b), (start, _) in zip(part, tile, strict=True))
