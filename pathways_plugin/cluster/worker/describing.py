"""Finds out what devices a worker has, before its device process may open them.

Each question is asked in a fork. A process can open its devices only once, as a member of a job,
and XLA answers a bad flag by aborting.
"""

import contextlib
import dataclasses
import faulthandler
import multiprocessing
import os
import pickle
import re
import tempfile
from collections.abc import Callable
from typing import TypeVar

from pathways_plugin.cluster.worker import gpus, tpus
from pathways_plugin.cluster.worker.supervisor import Devices, Loan, Options
from pathways_plugin.common.errors import SetupError
from pathways_plugin.compat import devices
from pathways_plugin.runtime.machine import preload

T = TypeVar("T")

_LOG_PREFIX = re.compile(r"^.*?\.cc:\d+\] ")


def describe(options: Options) -> Devices:
    if options.loan:
        return _describe_loan(options.loan)
    tpus.check_before_opening(options.platform, os.environ)
    found, rank = _describe_all(options), options.rank or 0
    if share := gpus.share(found.platform, found.ordinals, rank, options.local_workers, os.environ):
        os.environ.update(share)
        found = _describe_all(options)
    return dataclasses.replace(found, environment=share)


def _describe_all(options: Options) -> Devices:
    def open_devices() -> Devices:
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
        backend = devices.open_backend(options.platform, options.cpu_devices)
        if (everywhere := backend.device_count()) > backend.local_device_count():
            raise tpus.refusal(f"some of the {everywhere} devices here are another host's")
        preload(options.preload)
        platform = devices.describe(backend, devices.colocated_cpus(backend))
        ordinals = [device.local_hardware_id for device in backend.local_devices()]
        pickled = pickle.dumps((platform, devices.default_compile_options()))
        return Devices(platform.name, len(platform.devices), pickled, {}, ordinals)

    return _in_a_fork(open_devices, lambda: "Opening the devices crashed.")


def _describe_loan(loan: Loan) -> Devices:
    """It opens no device, as others may be using them."""
    platform, options = pickle.loads(loan.host.pickled)
    own, beside = (
        tuple(device for index, device in enumerate(group) if index in loan.local_devices)
        for group in (platform.devices, platform.colocated)
    )
    platform = dataclasses.replace(platform, devices=own, colocated=beside)
    if loan.xla_flags:
        options = _compile_options_with_new_flags()
    return dataclasses.replace(loan.host, count=len(own), pickled=pickle.dumps((platform, options)))


def _compile_options_with_new_flags() -> bytes:
    with tempfile.TemporaryFile("w+", errors="replace") as log:

        def parse() -> bytes:
            faulthandler.disable()
            os.dup2(log.fileno(), 2)
            return devices.default_compile_options()

        def complaint() -> str:
            log.seek(0)
            return f"Its XLA_FLAGS were refused: {_LOG_PREFIX.sub('', log.readline().strip())}"

        return _in_a_fork(parse, complaint)


def _in_a_fork(work: Callable[[], T], explain_crash: Callable[[], str]) -> T:
    reader, writer = multiprocessing.Pipe(duplex=False)
    if not (pid := os.fork()):
        try:
            writer.send(work())
        except Exception as error:
            writer.send(SetupError(str(error)))
        os._exit(0)
    writer.close()
    found: T | SetupError | None = None
    with reader, contextlib.suppress(EOFError):
        found = reader.recv()
    os.waitpid(pid, 0)
    if found is None:
        raise SetupError(explain_crash())
    if isinstance(found, SetupError):
        raise found
    return found
