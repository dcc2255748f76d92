"""Finds out what devices a worker has, before any device process opens them.

Each question is asked in a fork. A process can open its devices only once, as a member of a job,
and XLA answers a bad flag by aborting.
"""

import contextlib
import dataclasses
import faulthandler
import multiprocessing
import os
import pathlib
import pickle
import re
import tempfile
from collections.abc import Callable, Iterator
from typing import TypeVar

import psutil

from pathways_plugin.cluster.worker import gpus, tpus
from pathways_plugin.cluster.worker.supervisor import Devices, WorkerOptions
from pathways_plugin.common.cache_folder import open_folder
from pathways_plugin.common.errors import SetupError
from pathways_plugin.compat import devices
from pathways_plugin.runtime.machine import preload

T = TypeVar("T")

_LOG_PREFIX = re.compile(r"^.*?\.cc:\d+\] ")


def describe(options: WorkerOptions) -> Devices:
    tpus.check_before_opening(options.platform, os.environ)
    open_folder(pathlib.Path(options.cache_dir) if options.cache_dir else None)  # To fail early.
    os.environ.update(gpus.WITHOUT_PREALLOCATION)
    found, rank = _describe(options), options.rank or 0
    if share := gpus.share(found.platform, found.ordinals, rank, options.local_workers, os.environ):
        os.environ.update(share)
        found = _describe(options)
    can_be_shared = found.platform == "cpu" or _opens_twice(options, found)
    return dataclasses.replace(found, environment=share, can_be_shared=can_be_shared)


def _describe(options: WorkerOptions) -> Devices:
    with _in_a_fork(lambda: _open(options), lambda: "Opening the devices crashed.") as found:
        return found


def _opens_twice(options: WorkerOptions, found: Devices) -> bool:
    """A TPU takes one process, and so does a GPU in exclusive compute mode."""

    def open_quietly() -> Devices:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        return _open(options)

    if gpus.can_divide(found.platform):
        with (
            contextlib.suppress(SetupError),
            _in_a_fork(open_quietly),
            _in_a_fork(open_quietly) as again,
        ):
            return again.ordinals == found.ordinals
    return False


def _open(options: WorkerOptions) -> Devices:
    backend = devices.open_backend(options.platform, options.cpu_devices)
    if (everywhere := backend.device_count()) > backend.local_device_count():
        raise tpus.refusal(f"some of the {everywhere} devices here are another host's")
    preload(options.preload)
    platform = devices.describe(backend, devices.colocated_cpus(backend))
    ordinals = [device.local_hardware_id for device in backend.local_devices()]
    pickled = pickle.dumps((platform, devices.default_compile_options()))
    return Devices(platform.name, pickled, ordinals, psutil.Process().memory_info().rss)


def check_xla_flags() -> None:
    with tempfile.TemporaryFile("w+", errors="replace") as log:

        def parse() -> bytes:
            faulthandler.disable()
            os.dup2(log.fileno(), 2)
            return devices.default_compile_options()

        def complaint() -> str:
            log.seek(0)
            return f"Its XLA_FLAGS were refused: {_LOG_PREFIX.sub('', log.readline().strip())}"

        with _in_a_fork(parse, complaint):
            pass


@contextlib.contextmanager
def _in_a_fork(work: Callable[[], T], explain_crash: Callable[[], str] = str) -> Iterator[T]:
    """The fork lives until the block ends."""
    ours, theirs = multiprocessing.Pipe()
    if not (pid := os.fork()):
        try:
            ours.close()
            theirs.send(work())
            theirs.poll(None)
        except Exception as error:
            theirs.send(SetupError(str(error)))
        finally:
            os._exit(0)
    theirs.close()
    try:
        with ours:
            try:
                found: T | SetupError = ours.recv()
            except EOFError:
                found = SetupError(explain_crash())
            if isinstance(found, SetupError):
                raise found
            yield found
    finally:
        os.waitpid(pid, 0)
