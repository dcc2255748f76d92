"""Puts a server together from its options."""

import dataclasses
import functools
import gc
import importlib
import pathlib
from collections.abc import Sequence

from absl import flags

from pathways_plugin.compat import devices
from pathways_plugin.errors import SetupError
from pathways_plugin.runtime.cache import Folder, ProgramCache
from pathways_plugin.runtime.machine import Machine
from pathways_plugin.server import service
from pathways_plugin.server.limits import Limits
from pathways_plugin.server.session import Host
from pathways_plugin.server.transport.listener import Listener
from pathways_plugin.storage import Roots

_CACHE_MEMORY_BYTES = 2**28
_CACHE_FOLDER_BYTES = 2**33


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


def start(listener: Listener, options: Options) -> Host:
    flags.FLAGS.mark_as_parsed()  # Or absl's logging warns that they are not.
    roots = Roots(options.storage_roots)
    folder = Folder(options.cache_dir, _CACHE_FOLDER_BYTES) if options.cache_dir else None
    try:
        backend = devices.open_backend(options.platform, options.cpu_devices)
    except (RuntimeError, AssertionError) as error:
        wanted = repr(options.platform) if options.platform else "default"
        reason = str(error) or "this machine has none"
        raise SetupError(f"Cannot start the {wanted} devices: {reason}") from None
    for module in options.preload:
        _preload(module)
    machine = Machine(backend, ProgramCache(_CACHE_MEMORY_BYTES, folder), roots)
    host = Host(machine, options.limits, options.allow_python, options.private, options.token)
    gc.freeze()  # Or every full collection would walk all of JAX's modules.
    gc.enable()
    listener.start(functools.partial(service.route, host))
    return host


def _preload(module: str) -> None:
    try:
        importlib.import_module(module)
    except Exception as error:
        raise SetupError(
            f"Cannot preload the module {module!r}: {type(error).__name__}: {error}. "
            "It has to be installed for the server, or on its PYTHONPATH."
        ) from None
