"""Which input shard becomes which output shard in a remap plan."""

from collections.abc import Iterator, Sequence
from typing import Any

from pathways_plugin.common.errors import invalid
from pathways_plugin.common.specs import ArraySpec

Pick = tuple[int, int]  # An input, and the position of one of its shards.


def read_picks(
    plan: Any, inputs: Sequence[ArraySpec], outputs: Sequence[ArraySpec]
) -> list[list[Pick]]:
    """For each output, the source of each of its shards."""
    moves = _by_range(plan) if plan.mappings else _by_device(plan, inputs, outputs)
    picks: list[dict[int, Pick]] = [{} for _ in outputs]
    try:
        for source, shard, target, position in moves:
            if min(source, shard, target, position) < 0 or position in picks[target]:
                raise IndexError
            if inputs[source].devices[shard] != outputs[target].devices[position]:
                raise IndexError
            picks[target][position] = source, shard
        return [
            [chosen[position] for position in range(len(spec.devices))]
            for chosen, spec in zip(picks, outputs, strict=True)
        ]
    except (LookupError, ValueError):
        raise invalid(
            "A remap plan must fill each output shard once, from a shard on the same device."
        ) from None


def _by_range(plan: Any) -> Iterator[tuple[int, int, int, int]]:
    for mapping in plan.mappings:
        sources = zip(mapping.from_start, mapping.from_end, mapping.from_step, strict=True)
        targets = zip(mapping.to_start, mapping.to_end, mapping.to_step, strict=True)
        for source, target in zip(sources, targets, strict=True):
            for shard, position in zip(range(*source), range(*target), strict=True):
                yield mapping.in_array, shard, mapping.out_array, position


def _by_device(
    plan: Any, inputs: Sequence[ArraySpec], outputs: Sequence[ArraySpec]
) -> Iterator[tuple[int, int, int, int]]:
    for output in plan.input_devices_for_output:
        for part in output.input_devices:
            for device in part.device_list.device_ids:
                shard = inputs[part.in_array].devices.index(device)
                position = outputs[output.out_array].devices.index(device)
                yield part.in_array, shard, output.out_array, position
