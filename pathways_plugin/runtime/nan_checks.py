"""The search for NaNs and infinities that jax_debug_nans and jax_debug_infs ask for."""

import dataclasses
from typing import Any

import numpy as np

from pathways_plugin.common.specs import ArraySpec, HostArray
from pathways_plugin.compat.shards import Shards
from pathways_plugin.runtime.tasks import TaskContext


@dataclasses.dataclass(frozen=True)
class Search:
    """A task whose output is as NAN_CHECK_REQUEST describes.

    Like plain JAX it tests each shard with numpy. So it compiles nothing, takes every dtype and
    kind of memory, and is not misled by XLA's fast math, which assumes that there are no NaNs.
    """

    nans: bool
    infs: bool
    output: ArraySpec

    def __call__(self, context: TaskContext, values: list[Any]) -> list[Any]:
        shards = context.shards
        by_device = zip(*map(shards.split, values), strict=True)
        findings = [self._first_finding(shards, own) for own in by_device]
        return [shards.put(shards.own_part(self.output), findings)]

    def _first_finding(self, shards: Shards, own: tuple[Any, ...]) -> HostArray:
        for index, data in enumerate(map(shards.fetch, own)):
            has_nan = self.nans and np.isnan(data).any()
            if has_nan or (self.infs and np.isinf(data).any()):
                return np.array([[index, has_nan]], self.output.dtype)
        return np.array([[len(own), False]], self.output.dtype)
