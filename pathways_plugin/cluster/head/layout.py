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
    """Device ids count through the workers in order of rank, and then through their colocated
    CPUs in the same order."""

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
        self.by_rank = functools.lru_cache(_REMEMBERED_DEVICE_LISTS)(self._by_rank)

    def ranks(self, devices: tuple[int, ...]) -> Ranks:
        return tuple(self.by_rank(devices))

    def parts(self, spec: ArraySpec) -> list[tuple[int, ArraySpec, list[int]]]:
        """Each worker's rank, its part of the array, and the indices of its shards in the whole."""
        return [
            (
                rank,
                dataclasses.replace(spec, devices=tuple([spec.devices[i] for i in indices])),
                indices,
            )
            for rank, indices in self.by_rank(spec.devices).items()
        ]

    def locate(self, spec: ArraySpec, index: int) -> tuple[int, int]:
        """The worker that has a shard, and the shard's index among that worker's."""
        rank = self.rank_of[spec.devices[index]]
        return rank, self.by_rank(spec.devices)[rank].index(index)

    def _by_rank(self, devices: tuple[int, ...]) -> dict[int, list[int]]:
        """For each worker, the indices of its own among those devices."""
        groups: dict[int, list[int]] = {}
        for index, device in enumerate(devices):
            groups.setdefault(self.rank_of[device], []).append(index)
        return dict(sorted(groups.items()))


def _renamed(device: Device, id: int, number: int, rank: int, slice_index: int) -> Device:
    """A worker's device, with the name and repr that plain JAX gives the device of that number."""
    name = re.sub(r"\d+", str(number), device.description.partition(",logical_task")[0], count=1)
    where = {"slice_index": slice_index, "virtual_task_index": rank, "colocation_id": number}
    return dataclasses.replace(
        device,
        id=id,
        text=re.sub(r"\d+", str(number), device.text, count=1),
        description=f"{name},logical_task={rank},slice_index={slice_index})",
        attributes={**device.attributes, **where},
    )
