"""The process that has one allotment's devices on a worker, for as long as one job lasts."""

import contextlib
import faulthandler
import fcntl
import json
import os
import pathlib
import socket
import sys
import traceback
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from absl import flags

from pathways_plugin.cluster import wire_format
from pathways_plugin.cluster.membership_pb2 import Form
from pathways_plugin.cluster.worker import describing, gpus, serving, tpus
from pathways_plugin.cluster.worker.supervisor import Job, WorkerOptions
from pathways_plugin.common import config
from pathways_plugin.common.address import Endpoint, TcpAddress
from pathways_plugin.common.errors import SetupError, StatusError
from pathways_plugin.common.storage import Roots
from pathways_plugin.compat import devices, distributed, settings
from pathways_plugin.runtime.cache import new_cache
from pathways_plugin.runtime.machine import Machine, preload


def main(
    task: Job | WorkerOptions, descriptors: Sequence[int], say: Callable[[object], None]
) -> NoReturn:
    """With no job, it only describes the worker's devices. `say` sends the supervisor that
    description, or the reason why this process cannot go on."""
    faulthandler.enable()
    with contextlib.suppress(OSError):  # Linux's OOM killer should pick this, and not the server.
        pathlib.Path("/proc/self/oom_score_adj").write_text("500")
    flags.FLAGS.mark_as_parsed()
    try:
        if isinstance(task, Job):
            _run(task, *descriptors)
        say(describing.describe(task))
    except SetupError as error:
        say(str(error))
    except BaseException:
        traceback.print_exc()
    os._exit(1)  # A normal exit would wait for XLA's threads.


def _run(job: Job, listener: int, spill_file: int, lock_file: int, output: int = 0) -> NoReturn:
    if output:
        os.dup2(output, 1)
        os.dup2(output, 2)
        sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    form, options = Form.FromString(job.form), job.options
    os.environ.update(form.variables)
    settings.apply(json.loads(form.jax_settings or "{}"))
    roots = Roots(form.storage_roots, [*form.private_paths, options.cache_dir], are_checked=True)
    if form.xla_flags:
        _add_xla_flags(form.xla_flags, roots)
    # Waits for the end of the devices' last process, which the head may have given up on.
    for index in form.local_devices:
        fcntl.lockf(lock_file, fcntl.LOCK_SH if form.is_shared else fcntl.LOCK_EX, 1, index)
    machine, rank_of = _open_machine(job, form, roots)
    headers = {
        wire_format.PROCESS_KEY_HEADER: form.process_key,
        wire_format.ALLOTMENT_HEADER: str(job.allotment),
        wire_format.PID_HEADER: str(os.getpid()),
    }
    head, peers = Endpoint(options.head, options.token), socket.socket(fileno=listener)
    serving.serve(head, headers, form, machine, rank_of, peers, spill_file)


def _add_xla_flags(more: str, roots: Roots) -> None:
    try:  # The head has checked them too, but not against this machine's files.
        roots.admit_xla_flags(more)
    except StatusError as error:
        raise SetupError(error.message) from None
    os.environ["XLA_FLAGS"] = f"{config.xla_flags_text()} {more}".strip()
    describing.check_xla_flags()


def _open_machine(job: Job, form: Form, roots: Roots) -> tuple[Machine, list[int]]:
    """Also gives the rank of each device's worker."""
    ranks, counts, name = [p.rank for p in form.peers], form.device_counts, job.devices.platform
    options, wanted = job.options, len(form.local_devices)
    os.environ.update(job.devices.environment)
    if form.is_shared:
        os.environ.update(gpus.WITHOUT_PREALLOCATION)
    ordinals = [job.devices.ordinals[index] for index in form.local_devices if name != "cpu"]
    if visible := gpus.only(name, ordinals, os.environ):
        os.environ.update(visible)
        devices.show_all()
    os.environ.update(gpus.network(options.address, os.environ))
    if len(counts) > 1:
        if name == "tpu":
            raise tpus.refusal(f"this cluster has {len(counts)} workers")
        coordinator = TcpAddress(options.head_host, form.coordinator_port)
        distributed.join(str(coordinator), ranks.index(form.rank), len(ranks), options.address)
        if gpus.is_shared(job.devices.environment):
            distributed.count_as_a_host()
    platforms = [name] if name == "cpu" else [name, "cpu"]
    backend = devices.open_backend(",".join(platforms), wanted)
    if (count := backend.local_device_count()) != wanted:
        chosen = "".join(f" ({variable}={text})" for variable, text in visible.items())
        raise SetupError(
            f"Only {count} of its {wanted} {name} devices opened{chosen}. One is full, "
            "faulty, or in another process's exclusive use. Free it, or restart the server."
        )
    preload(options.preload)
    # By the ids that clients know them by. A worker that is down has None for each of its own.
    everything: list[Any] = []
    for platform in platforms:
        up = dict(zip(ranks, distributed.devices_by_process(platform, len(ranks)), strict=True))
        everything += [d for rank, n in enumerate(counts) for d in up.get(rank, [None] * n)]
    cache = new_cache(pathlib.Path(options.cache_dir) if options.cache_dir else None)
    machine = Machine(backend, cache, roots, form.rank, everything)
    return machine, [rank for rank, n in enumerate(counts) for _ in range(n)] * len(platforms)
