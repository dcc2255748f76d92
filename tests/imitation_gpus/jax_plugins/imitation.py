"""A JAX plugin whose CPU devices pass for NVIDIA GPUs, in every process that has it on its path.

It changes only JAX and jaxlib, so a server treats these devices as it would real ones. The file
that IMITATION_GPUS names has a word for each GPU: its kind, or "full" for one that XLA would skip.
With the word "fail" the plugin raises, and with "none" the driver has made no device file.
One of the kind "exclusive" is in that compute mode, and takes one process at a time.
"""

import fcntl
import os
import pathlib
import types

from jax._src import hardware_utils, lib, xla_bridge
from jax._src.interpreters import mlir
from jax._src.lib import _jax, xla_client

BYTES_LIMIT = 2**30
_gpus = {}  # Each device's ordinal and kind.


def _open():
    kinds = pathlib.Path(os.environ["IMITATION_GPUS"]).read_text().split()
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        kinds = [kinds[int(index)] for index in visible.split(",") if index]
    usable = [(ordinal, kind) for ordinal, kind in enumerate(kinds) if kind != "full"]
    if "exclusive" in kinds:
        fcntl.flock(
            os.open(os.environ["IMITATION_GPUS"], os.O_RDONLY), fcntl.LOCK_EX | fcntl.LOCK_NB
        )
    if not usable:
        raise RuntimeError("no supported devices found for platform CUDA")
    client = xla_client.make_cpu_client(num_devices=len(usable))
    _gpus.update(zip(client.devices(), usable, strict=True))
    return client


def _replace(owner, name, value_for):
    original = getattr(owner, name)

    def get(self):
        device = self if owner is _jax.Device else self.local_devices()[0]
        return value_for(device) if device in _gpus else original.__get__(self)

    setattr(owner, name, property(get))


def _for_cpu(module):
    """Host callbacks are the only custom calls that the tests use."""

    def rename(op):
        if op.name == "stablehlo.custom_call":
            target = op.attributes["call_target_name"].value.replace("gpu", "cpu")
            op.attributes["call_target_name"] = mlir.ir.StringAttr.get(target)
        return mlir.ir.WalkResult.ADVANCE

    if not isinstance(module, str | bytes):
        with module.context:
            module.operation.walk(rename)
    return module


def initialize():
    words = pathlib.Path(os.environ["IMITATION_GPUS"]).read_text().split()
    if "fail" in words:
        raise RuntimeError("cuInit(0) failed: CUDA_ERROR_SYSTEM_NOT_READY")
    hardware_utils.has_visible_nvidia_gpu = lambda: "none" not in words
    xla_bridge.register_backend_factory("cuda", _open, priority=200, fail_quietly=True)
    lib.cuda_versions = types.SimpleNamespace(cusolver_get_version=lambda: 11701)
    for owner in (_jax.Client, _jax.Device):
        _replace(owner, "platform", lambda device: "gpu")
    _replace(_jax.Client, "_raw_platform", lambda device: "cuda")
    _replace(_jax.Device, "local_hardware_id", lambda device: _gpus[device][0])
    _replace(_jax.Device, "device_kind", lambda device: _gpus[device][1])
    stats = {"bytes_in_use": 0, "bytes_limit": BYTES_LIMIT, "pool_bytes": BYTES_LIMIT}
    _replace(_jax.Device, "memory_stats", lambda device: stats.copy)
    compile_and_load = _jax.Client.compile_and_load
    _jax.Client.compile_and_load = lambda self, module, *rest, **named: compile_and_load(
        self, _for_cpu(module), *rest, **named
    )
