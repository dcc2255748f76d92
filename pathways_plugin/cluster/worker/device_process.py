"""The process that has a worker's devices for as long as one job lasts.

Its arguments are two descriptors: a pipe to its supervisor, and the spill file. On the pipe it gets
`Options`, sends `Devices` if asked and then `Ready`, and gets its `Job`.
"""

import contextlib
import dataclasses
import faulthandler
import gc
import multiprocessing
import os
import pathlib
import pickle
import socket
import sys
import threading
import traceback
from multiprocessing.connection import Connection
from typing import Any, NoReturn

from absl import flags

from pathways_plugin.cluster import messages, wire_format
from pathways_plugin.cluster.membership_pb2 import Form
from pathways_plugin.cluster.worker import gpus, peers, spilling
from pathways_plugin.cluster.worker.executor import Executor
from pathways_plugin.cluster.worker.supervisor import HEAD_IS_GONE, Devices, Job, Options, Ready
from pathways_plugin.common import parent_watch, threads
from pathways_plugin.common.address import Endpoint, TcpAddress
from pathways_plugin.common.errors import SetupError, StatusError
from pathways_plugin.common.storage import Roots
from pathways_plugin.compat import devices, distributed
from pathways_plugin.rpc import framing
from pathways_plugin.rpc.client import SharedStream
from pathways_plugin.runtime.cache import new_cache
from pathways_plugin.runtime.machine import Machine, preload


def main(supervisor: Connection, spill_file: int) -> NoReturn:
    try:
        options: Options = _receive_or_exit(supervisor)
        if options.must_describe:
            supervisor.send(_describe_own_share(options))
        try:
            listener = peers.listen(options.address)
        except OSError as error:
            raise SetupError(f"Cannot listen on --address {options.address}: {error}") from None
        supervisor.send(Ready(listener.getsockname()[1]))
        job: Job = _receive_or_exit(supervisor)
        # Nothing more comes, so this ends the process if the supervisor goes.
        threads.start("supervisor", _receive_or_exit, supervisor, on_failure=threads.exit_process)
        _serve(options, job, listener, spill_file)
    except SetupError as error:
        supervisor.send(error)
    os._exit(1)


def _receive_or_exit(supervisor: Connection) -> Any:
    with contextlib.suppress(EOFError, OSError):
        return supervisor.recv()
    os._exit(1)


def _describe_own_share(options: Options) -> Devices:
    found, rank = _describe(options), options.rank or 0
    if share := gpus.share(found.platform, found.count, rank, options.local_workers, os.environ):
        os.environ.update(share)
        found = _describe(options)
    return dataclasses.replace(found, environment=share)


def _describe(options: Options) -> Devices:
    """Opens the devices in a fork, as this process can do so only once, as a member of a job."""
    reader, writer = multiprocessing.Pipe(duplex=False)
    if not (pid := os.fork()):
        try:
            os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
            backend = devices.open_backend(options.platform, options.cpu_devices)
            preload(options.preload)
            platform = devices.describe(backend, devices.colocated_cpus(backend))
            pickled = pickle.dumps((platform, devices.default_compile_options()))
            writer.send(Devices(platform.name, len(platform.devices), pickled, {}))
        except Exception as error:
            writer.send(SetupError(str(error)))
        os._exit(0)
    writer.close()
    found: Devices | SetupError = SetupError("Opening the devices crashed.")
    with reader, contextlib.suppress(EOFError):
        found = reader.recv()
    os.waitpid(pid, 0)
    if isinstance(found, SetupError):
        raise found
    return found


def _open_machine(options: Options, job: Job, form: Form) -> tuple[Machine, list[int]]:
    """Also gives the rank of each device's worker."""
    ranks, count, name = [peer.rank for peer in form.peers], job.devices.count, job.devices.platform
    os.environ.update(job.devices.environment)
    if name != "cpu":
        # Or a compile on some of the workers would wait for the others to share its autotuning.
        os.environ["XLA_FLAGS"] = os.getenv("XLA_FLAGS", "") + " --xla_gpu_shard_autotuning=false"
    coordinator = TcpAddress(options.head_host, form.coordinator_port)
    distributed.join(str(coordinator), ranks.index(job.rank), len(ranks), options.address)
    platforms = [name] if name == "cpu" else [name, "cpu"]
    backend = devices.open_backend(",".join(platforms), count)
    preload(options.preload)
    # By the ids that clients know them by. A worker that is down has None for each of its own.
    everything: list[Any] = []
    for platform in platforms:
        up = dict(zip(ranks, distributed.devices_by_process(platform, len(ranks)), strict=True))
        everything += [d for rank in range(form.workers) for d in up.get(rank, [None] * count)]
    cache = new_cache(pathlib.Path(options.cache_dir) if options.cache_dir else None)
    roots = Roots(form.storage_roots, are_checked=True)
    machine = Machine(backend, cache, roots, job.rank, everything)
    return machine, [index // count % form.workers for index in range(len(everything))]


def _serve(options: Options, job: Job, listener: socket.socket, spill_file: int) -> NoReturn:
    form = Form.FromString(job.form)
    machine, rank_of = _open_machine(options, job, form)
    sending, has_spilled = threading.Lock(), threading.Event()

    def tell_head(message: messages.ToHead) -> None:
        frame = wire_format.frame(message)
        with sending:
            for chunk in wire_format.chunks(frame):
                head.send(framing.as_chunk(chunk))

    def on_unreachable(rank: int, error: StatusError) -> None:
        tell_head(messages.NeedsNewJob(messages.Lost((job.rank, rank), error)))

    def finish(spill: spilling.SpillWriter) -> None:
        spill.write(spill_file)
        network.close()
        has_spilled.set()
        head.send(b"", last=True)  # The head ends the call once it has read everything.

    def on_spill() -> None:
        threads.start(
            "spill", finish, spilling.SpillWriter(executor), on_failure=threads.exit_process
        )

    addresses = {peer.rank: (peer.address, peer.port) for peer in form.peers}
    network = peers.TcpNetwork(job.rank, listener, addresses, form.secret.encode(), on_unreachable)
    executor: Executor = Executor(
        machine, network, rank_of, tell_head, on_spill, lambda: os.ftruncate(spill_file, 0)
    )
    spilling.restore(executor, spill_file)
    gc.freeze()  # Or every full collection would walk all of JAX's modules.
    gc.enable()
    endpoint = Endpoint(options.head, options.token)
    frames = wire_format.FrameReader(executor.handle)
    try:
        ticket = {wire_format.TICKET_HEADER: form.ticket}
        head = SharedStream(endpoint, wire_format.WORK_METHOD, ticket, chunked=True)
        while True:
            frames.feed(head.receive())
    except StatusError:
        os._exit(0 if has_spilled.is_set() else HEAD_IS_GONE)


if __name__ == "__main__":
    parent_watch.end_with_parent()
    faulthandler.enable()
    flags.FLAGS.mark_as_parsed()
    try:
        main(Connection(int(sys.argv[1])), int(sys.argv[2]))
    except BaseException:  # A normal exit would wait for XLA's threads.
        traceback.print_exc()
        os._exit(1)
