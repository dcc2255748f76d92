"""The process that has a worker's devices for as long as one job lasts.

Its arguments are three descriptors: a pipe to its supervisor, the spill file, and the host's lock
file. On the pipe it gets `Options`, sends `Devices` if they are not known and then `Ready`, gets
its `Job`, and says that it is `Serving`.
"""

import contextlib
import faulthandler
import fcntl
import os
import pathlib
import sys
import traceback
from multiprocessing.connection import Connection
from typing import Any, NoReturn

from absl import flags

from pathways_plugin.cluster import wire_format
from pathways_plugin.cluster.membership_pb2 import Form
from pathways_plugin.cluster.worker import describing, gpus, serving, tpus
from pathways_plugin.cluster.worker.supervisor import (
    Job,
    Options,
    Ready,
    Serving,
)
from pathways_plugin.common import config, parent_watch, threads
from pathways_plugin.common.address import Endpoint, TcpAddress
from pathways_plugin.common.errors import SetupError, StatusError
from pathways_plugin.common.storage import Roots
from pathways_plugin.compat import devices, distributed
from pathways_plugin.rpc import sockets
from pathways_plugin.runtime.cache import new_cache
from pathways_plugin.runtime.machine import Machine, preload


def main(supervisor: Connection, spill_file: int, lock_file: int) -> NoReturn:
    try:
        options: Options = _receive_or_exit(supervisor)
        if options.loan:
            _add_xla_flags(options.loan.xla_flags)
        if not options.devices:
            supervisor.send(describing.describe(options))
        try:
            listener = sockets.listen_anywhere(options.address)
        except OSError as error:
            raise SetupError(f"Cannot listen on --address {options.address}: {error}") from None
        supervisor.send(Ready(listener.getsockname()[1]))
        job: Job = _receive_or_exit(supervisor)
        # Nothing more comes, so this ends the process if the supervisor goes.
        threads.start("supervisor", _receive_or_exit, supervisor, on_failure=threads.exit_process)
        form = Form.FromString(job.form)
        # Waits for the end of the devices' last process, which the head may have given up on.
        for index in form.local_devices or range(job.devices.count):
            fcntl.lockf(lock_file, fcntl.LOCK_EX, 1, index)
        machine, rank_of = _open_machine(options, job, form)
        supervisor.send(Serving())
        headers = {
            wire_format.TICKET_HEADER: form.ticket,
            wire_format.ALLOTMENT_HEADER: str(options.allotment),
        }
        head = Endpoint(options.head, options.token)
        serving.serve(head, headers, job.rank, form, machine, rank_of, listener, spill_file)
    except SetupError as error:
        supervisor.send(error)
    os._exit(1)


def _receive_or_exit(supervisor: Connection) -> Any:
    with contextlib.suppress(EOFError, OSError):
        return supervisor.recv()
    os._exit(1)


def _add_xla_flags(more: str) -> None:
    if more:
        os.environ["XLA_FLAGS"] = f"{config.xla_flags_text()} {more}".strip()


def _open_machine(options: Options, job: Job, form: Form) -> tuple[Machine, list[int]]:
    """Also gives the rank of each device's worker."""
    ranks, counts, name = [p.rank for p in form.peers], form.device_counts, job.devices.platform
    private = [*form.private_paths, options.cache_dir]
    roots = Roots(form.storage_roots, private, are_checked=True)
    try:  # The head has checked them too, but not against this machine's files.
        roots.admit_xla_flags(options.loan.xla_flags if options.loan else "")
    except StatusError as error:
        raise SetupError(error.message) from None
    os.environ.update(job.devices.environment)
    ordinals = [job.devices.ordinals[i] for i in form.local_devices or range(job.devices.count)]
    if visible := gpus.only(name, ordinals, os.environ):
        os.environ.update(visible)
        devices.show_all()
    os.environ.update(gpus.network(options.address, os.environ))
    if len(counts) > 1:
        if name == "tpu":
            raise tpus.refusal(f"this cluster has {len(counts)} workers")
        coordinator = TcpAddress(options.head_host, form.coordinator_port)
        distributed.join(str(coordinator), ranks.index(job.rank), len(ranks), options.address)
        if gpus.is_shared(job.devices.environment):
            distributed.count_as_a_host()
    platforms = [name] if name == "cpu" else [name, "cpu"]
    backend = devices.open_backend(",".join(platforms), job.devices.count)
    if (count := backend.local_device_count()) != job.devices.count:
        chosen = "".join(f" ({variable}={text})" for variable, text in visible.items())
        raise SetupError(
            f"Only {count} of its {job.devices.count} {name} devices opened{chosen}. One is full, "
            "faulty, or in another process's exclusive use. Free it, or restart the server."
        )
    preload(options.preload)
    # By the ids that clients know them by. A worker that is down has None for each of its own.
    everything: list[Any] = []
    for platform in platforms:
        up = dict(zip(ranks, distributed.devices_by_process(platform, len(ranks)), strict=True))
        everything += [d for rank, n in enumerate(counts) for d in up.get(rank, [None] * n)]
    cache = new_cache(pathlib.Path(options.cache_dir) if options.cache_dir else None)
    machine = Machine(backend, cache, roots, job.rank, everything)
    return machine, [rank for rank, n in enumerate(counts) for _ in range(n)] * len(platforms)


if __name__ == "__main__":
    parent_watch.end_with_parent()
    faulthandler.enable()
    with contextlib.suppress(OSError):  # Linux's OOM killer should pick this, and not the server.
        pathlib.Path("/proc/self/oom_score_adj").write_text("500")
    flags.FLAGS.mark_as_parsed()
    try:
        main(Connection(int(sys.argv[1])), *map(int, sys.argv[2:]))
    except BaseException:  # A normal exit would wait for XLA's threads.
        traceback.print_exc()
        os._exit(1)
