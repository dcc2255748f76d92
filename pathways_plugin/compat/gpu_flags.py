"""The XLA settings that a server needs on GPUs. None is part of a cached program's key."""

import contextlib
import functools
import importlib.metadata
import mmap
import os
import pathlib
from collections.abc import Iterator
from typing import Any

import jaxlib
from jax._src.lib import _jax

from pathways_plugin.common import config

# XLA aborts the process when one GPU is 30 or 40 s late to a rendezvous of its threads, as it is
# when a callback pauses. That would take the program's arrays. `pathways kill` ends a real hang.
_START_TIMER = "xla_gpu_executable_terminate_timeout"
_FIRST_COLLECTIVE_TIMER = "xla_gpu_first_collective_call_terminate_timeout_seconds"
_NEVER_SECONDS = 10**8
_SHARD_AUTOTUNING = "xla_gpu_shard_autotuning"


@contextlib.contextmanager
def while_opening(platforms: str | None) -> Iterator[None]:
    """Adds to XLA_FLAGS for a GPU plugin, which reads them once, as it opens its devices."""
    wanted = not platforms or any(name in platforms for name in ("cuda", "rocm", "gpu"))
    if not (wanted and _has_gpu_plugin()):
        yield
        return
    _jax.CompileOptions()  # Has jaxlib's own XLA read them first, for the keys of cached programs.
    timers = filter(_is_known, (_START_TIMER, _FIRST_COLLECTIVE_TIMER))
    ours = " ".join(f"--{name}={_NEVER_SECONDS}" for name in timers)
    before = os.environ.get("XLA_FLAGS")
    os.environ["XLA_FLAGS"] = f"{ours} {config.xla_flags_text()}".strip()  # The last one counts.
    try:
        yield
    finally:
        del os.environ["XLA_FLAGS"]
        os.environ.update({} if before is None else {"XLA_FLAGS": before})


def add_to(options: Any) -> None:
    """Adds our settings for a program on several GPUs. Compile options override XLA_FLAGS."""
    overrides = dict(options.env_option_overrides)
    if _is_known(_SHARD_AUTOTUNING):
        # Sharing the autotuning has each process wait for the others to compile the same program.
        # Here one may have it in its cache, or compile it only when it is first run.
        overrides[_SHARD_AUTOTUNING] = False
    if _is_known(_START_TIMER) and _START_TIMER not in config.xla_flags_text():
        overrides.setdefault(f"{_START_TIMER}_seconds", _NEVER_SECONDS)
    options.env_option_overrides = list(overrides.items())


def _has_gpu_plugin() -> bool:
    plugins = importlib.metadata.entry_points(group="jax_plugins")
    return any("cuda" in plugin.name or "rocm" in plugin.name for plugin in plugins)


@functools.cache
def _is_known(flag: str) -> bool:
    """XLA aborts on a flag that it has dropped, and has no way to list those that it has."""
    for library in pathlib.Path(jaxlib.__file__).parent.glob("*jax_common*"):
        with library.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
            return data.find(f"{flag}\0".encode()) >= 0
    return False
