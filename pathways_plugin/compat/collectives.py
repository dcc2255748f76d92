"""Finds the operations of a compiled program at which a device may wait for another."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax._src.lib import _jax, xla_client

# A collective shows by its name, as in `reduce-scatter-start`, or by an attribute of its own.
_COLLECTIVE = re.compile(
    r" (?:(?:all|collective|ragged-all)-[a-z-]+|(?:reduce-scatter|send|recv)[a-z-]*)\("
    r"|, (?:replica_groups|source_target_pairs|channel_id)="
)
_CUSTOM_CALL = re.compile(r'custom_call_target="([^"]*)"')
# Any other custom call may communicate, as Mosaic's kernels and NCCL's bindings do.
_ON_ONE_DEVICE = re.compile(
    r"__(cublas|cudnn|cub|onednn)\$|(__gpu\$)?TopK$|xla\.gpu\.ext\.cub_|AllocateBuffer$"
    r"|(lapack|blas|(cu|hip)(solver|blas|sparse)?)_|xla_(ffi_)?(partitioned_)?python_\w*callback$"
)
_GROUPS = re.compile(r", replica_groups=(.*?)(?=, (?!device_ids=)\w+=|$)", re.MULTILINE)
_AMONG_ALL = "{}"


def may_be_in(hlo: str) -> bool:
    """A wrong yes costs a little time. A wrong no could deadlock."""
    targets = set(_CUSTOM_CALL.findall(hlo))
    return bool(_COLLECTIVE.search(hlo)) or not all(map(_ON_ONE_DEVICE.match, targets))


def groupings(hlo: str) -> tuple[str, ...]:
    """The ways in which its collectives group the devices, in XLA's notation."""
    found = set(_GROUPS.findall(hlo))
    if " collective-permute" in hlo:
        found.add(_AMONG_ALL)
    return tuple(sorted(found))


def connect(devices: Sequence[Any], grouping: str) -> None:
    """Has each group add up a number. Every process of these devices has to call it."""
    module = xla_client.hlo.hlo_module_from_text(f"""
        HloModule connect
        sum {{
          a = u32[] parameter(0)
          b = u32[] parameter(1)
          ROOT c = u32[] add(a, b)
        }}
        ENTRY main {{
          own = u32[] replica-id()
          ROOT total = u32[] all-reduce(own), replica_groups={grouping}, to_apply=sum
        }}""")
    computation = xla_client.XlaComputation(module.as_serialized_hlo_module_proto())
    options = _jax.CompileOptions()
    options.num_replicas = len(devices)
    options.device_assignment = _jax.DeviceAssignment.create(np.array([[d.id] for d in devices]))
    executable = devices[0].client.compile_and_load(
        _jax.mlir.xla_computation_to_mlir_module(computation),
        _jax.DeviceList(tuple(devices)),
        options,
    )
    executable.execute_sharded([], True).consume_token().block_until_ready()
