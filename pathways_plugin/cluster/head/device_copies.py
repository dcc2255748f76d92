"""Copies an array between workers' accelerators with a collective permute, which NCCL carries.

`jax.device_put` has its own transfer between hosts, but every process of the job has to call each
one, in the same order, and its failures are only logged. A program gets the workers' vote.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence

from pathways_plugin.cluster.head.programs import LaunchWindow, RemoteProgram
from pathways_plugin.cluster.head.workers import Remote, Workers
from pathways_plugin.common.specs import ArraySpec, Device, DType, Shape
from pathways_plugin.compat import permutes
from pathways_plugin.runtime.interface import Source

Rearrange = Callable[[ArraySpec, Sequence[tuple[Remote, ArraySpec, int]]], Remote]
Pairs = tuple[tuple[int, int], ...]

# A small shard is not worth a compile. And for a moment each device needs room for one shard more.
_MIN_SHARD_BYTES, _MAX_SHARD_BYTES = 2**20, 2**30
_REMEMBERED_PROGRAMS = 256


class DeviceCopies:
    """One session's copies, and the programs that it has compiled for them."""

    def __init__(self, workers: Workers, session: int, window: LaunchWindow) -> None:
        self._workers, self._window = workers, window
        compile = functools.partial(_compile, workers, session, window)
        self._program = functools.lru_cache(_REMEMBERED_PROGRAMS)(compile)

    def copy(
        self, value: Remote, source: ArraySpec, spec: ArraySpec, rearrange: Rearrange
    ) -> Remote | None:
        """Shard i goes to device i. Gives None if it has to go through host memory instead."""
        if not (self._suits(source) and self._suits(spec)):
            return None
        with self._window.callbacks.held_off() as none_is_running:
            # A callback may be waiting for this copy, while its program holds the devices.
            return self._permute(value, source, spec, rearrange) if none_is_running else None

    def _suits(self, spec: ArraySpec) -> bool:
        device = self._workers.layout.platform.all_devices[spec.devices[0]]
        return (
            is_accelerator(device)
            and spec.memory_kind == device.memory_kinds[0]
            and _MIN_SHARD_BYTES <= spec.shard_bytes <= _MAX_SHARD_BYTES
            and not spec.layout
            and permutes.can_carry(spec.dtype)
        )

    def _permute(
        self, value: Remote, source: ArraySpec, spec: ArraySpec, rearrange: Rearrange
    ) -> Remote:
        layout, sequencer = self._workers.layout, self._workers.sequencer
        sequencer.check(value.ranks, value.epoch)
        sequencer.check(layout.ranks(spec.devices), sequencer.epoch)
        # In one order whichever way the data goes, so that NCCL connects these devices only once.
        devices = tuple(sorted({*source.devices, *spec.devices}))
        place = {device: index for index, device in enumerate(devices)}
        picks = {device: (value, source, index) for index, device in enumerate(source.devices)}
        # The program takes an argument on each device, even one that only receives.
        if receivers := tuple([device for device in devices if device not in picks]):
            (zeros,) = self._program(spec.dtype, spec.shard_shape, receivers).launch(
                [], False, False
            )
            padding = dataclasses.replace(spec, devices=receivers, tiling=None)
            picks |= {device: (zeros, padding, index) for index, device in enumerate(receivers)}
        whole = dataclasses.replace(spec, devices=devices, tiling=None)
        pairs = tuple(
            [(place[a], place[b]) for a, b in zip(source.devices, spec.devices, strict=True)]
        )
        program = self._program(spec.dtype, spec.shard_shape, devices, pairs)
        (moved,) = program.launch([rearrange(whole, [picks[d] for d in devices])], False, False)
        return rearrange(spec, [(moved, whole, place[device]) for device in spec.devices])


def is_accelerator(device: Device) -> bool:
    """A CPU's memory is host memory, so there a program would only tie the workers together."""
    return device.platform != "cpu"


def _compile(
    workers: Workers,
    session: int,
    window: LaunchWindow,
    dtype: DType,
    shape: Shape,
    devices: tuple[int, ...],
    pairs: Pairs = (),
) -> RemoteProgram:
    """With no pairs, it is the program that makes zeros."""
    module = permutes.permute(dtype, shape, pairs) if pairs else permutes.zeros(dtype, shape)
    source = Source(module, permutes.options(workers.default_options, len(devices)), devices)
    return RemoteProgram(workers, session, window, source, None)
