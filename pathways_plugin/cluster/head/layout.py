"""Which worker has which devices."""

import dataclasses
import functools
import itertools
import re
from collections.abc import Sequence

from pathways_plugin.common.specs import ArraySpec, Device, Platform

Ranks = tuple[int, ...]

_REMEMBERED_DEVICE_LISTS = 4096


class Layout:
    """Ids run through the workers in order of rank, and then through their colocated CPUs."""

    def __init__(self, platforms: Sequence[Platform], slices: Sequence[int]) -> None:
        ids, self.rank_of = itertools.count(), list[int]()
        groups: list[list[Device]] = [[], []]
        for group, field in zip(groups, ("devices", "colocated"), strict=True):
            for rank, platform in enumerate(platforms):
                for device in getattr(platform, field):
                    group.append(_renamed(device, next(ids), len(group), rank, slices[rank]))
                    self.rank_of.append(rank)
        self.platform = dataclasses.replace(
            platforms[0], devices=tuple(groups[0]), colocated=tuple(groups[1])
        )
        self.shares = functools.lru_cache(_REMEMBERED_DEVICE_LISTS)(self._shares)

    def ranks(self, devices: tuple[int, ...]) -> Ranks:
        return tuple(self.shares(devices))

    def parts(self, spec: ArraySpec) -> list[tuple[int, ArraySpec, list[int]]]:
        """Each worker's rank, its part of the array, and the places of its shards in the whole."""
        return [
            (
                rank,
                dataclasses.replace(spec, devices=tuple([spec.devices[i] for i in places])),
                places,
            )
            for rank, places in self.shares(spec.devices).items()
        ]

    def locate(self, spec: ArraySpec, place: int) -> tuple[int, int]:
        """The worker that has a shard, and the shard's place among that worker's."""
        rank = self.rank_of[spec.devices[place]]
        return rank, self.shares(spec.devices)[rank].index(place)

    def _shares(self, devices: tuple[int, ...]) -> dict[int, list[int]]:
        shares: dict[int, list[int]] = {}
        for place, device in enumerate(devices):
            shares.setdefault(self.rank_of[device], []).append(place)
        return dict(sorted(shares.items()))


def _renamed(device: Device, id: int, number: int, rank: int, slice_index: int) -> Device:
    """With the strings that plain JAX would give the device of that number."""
    name = re.sub(r"\d+", str(number), device.description.partition(",logical_task")[0], count=1)
    place = {"slice_index": slice_index, "virtual_task_index": rank, "colocation_id": number}
    return dataclasses.replace(
        device,
        id=id,
        text=re.sub(r"\d+", str(number), device.text, count=1),
        description=f"{name},logical_task={rank},slice_index={slice_index})",
        attributes={**device.attributes, **place},
    )
