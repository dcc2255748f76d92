"""Puts a server together from its options."""

import dataclasses
import functools
import gc
import pathlib
from collections.abc import Sequence

from absl import flags

from pathways_plugin.common.storage import Roots
from pathways_plugin.compat import devices
from pathways_plugin.front import service
from pathways_plugin.rpc.listener import Listener
from pathways_plugin.runtime import opening
from pathways_plugin.runtime.interface import Devices
from pathways_plugin.runtime.machine import Machine
from pathways_plugin.server.limits import Limits
from pathways_plugin.server.session import Host


@dataclasses.dataclass(frozen=True)
class Options:
    platform: str | None = None
    cpu_devices: int | None = None
    preload: Sequence[str] = ()
    cache_dir: pathlib.Path | None = None
    storage_roots: Sequence[str] = ()
    allow_python: bool = False
    private: bool = False  # Embedded in one program.
    token: str = dataclasses.field(default="", repr=False)
    limits: Limits = dataclasses.field(default_factory=Limits)


def open_machine(options: Options) -> Machine:
    """This process's devices."""
    flags.FLAGS.mark_as_parsed()  # Or absl's logging warns that they are not.
    roots, cache = Roots(options.storage_roots), opening.new_cache(options.cache_dir)
    backend = devices.open_backend(options.platform, options.cpu_devices)
    opening.preload(options.preload)
    return Machine(backend, cache, roots)


def new_host(machine: Devices, options: Options) -> Host:
    host = Host(machine, options.limits, options.allow_python, options.private, options.token)
    gc.freeze()  # Or every full collection would walk all of JAX's modules.
    gc.enable()
    return host


def serve(
    listener: Listener, machine: Devices, options: Options, takes_workers: bool = False
) -> Host:
    host = new_host(machine, options)
    listener.start(functools.partial(service.route, host, takes_workers=takes_workers))
    return host
