"""A device process's main loop: its Work call to the head, and its connections to other workers."""

import gc
import os
import re
import signal
import socket
import sys
import threading
from collections.abc import Mapping
from typing import NoReturn

from pathways_plugin.cluster import messages, wire_format
from pathways_plugin.cluster.membership_pb2 import Form
from pathways_plugin.cluster.worker import peers, spilling
from pathways_plugin.cluster.worker.executor import Executor
from pathways_plugin.cluster.worker.supervisor import (
    DEVICE_IS_BROKEN,
    HEAD_IS_GONE,
)
from pathways_plugin.common import threads
from pathways_plugin.common.address import Endpoint
from pathways_plugin.common.errors import StatusError
from pathways_plugin.compat import devices
from pathways_plugin.rpc.client import SharedStream
from pathways_plugin.rpc.watchdog import Reader, Watchdog
from pathways_plugin.runtime.machine import Machine

_DRIVER_ERROR = re.compile("CUDA_ERROR|cudaError|HIP_ERROR|hipError")


def _exit_if_broken(error: StatusError) -> None:
    """After some errors, every later CUDA or ROCm call of the process fails."""
    if _DRIVER_ERROR.search(error.message) and not devices.still_work():
        print(f"The GPU cannot be used again after: {error.message}", file=sys.stderr, flush=True)
        os._exit(DEVICE_IS_BROKEN)


def serve(
    endpoint: Endpoint,
    headers: Mapping[str, str],
    form: Form,
    machine: Machine,
    rank_of: list[int],
    listener: socket.socket,
    spill_file: int,
) -> NoReturn:
    """`headers` name this process to the head. Other workers connect to `listener`."""
    rank, sending, has_spilled = form.rank, threading.Lock(), threading.Event()

    def tell_head(message: messages.ToHead) -> None:
        if isinstance(message, messages.Answer) and message.error:
            _exit_if_broken(message.error)
        if isinstance(message, messages.Query) and (baton := reader.baton):
            reader.replace(baton)  # The reading thread may be the one that waits for the reply.
        frame = wire_format.frame(message)
        with sending:
            for chunk in wire_format.chunks(frame):
                head.send(chunk)

    def on_unreachable(other: int, error: StatusError) -> None:
        cause = f"worker {rank} could not reach worker {other}"
        tell_head(messages.NeedsNewJob(cause, messages.Lost((rank, other), error)))

    def finish(spill: spilling.SpillWriter) -> None:
        spill.write(spill_file, network.close)
        has_spilled.set()
        head.send(b"", last=True)  # The head ends the call once it has read everything.

    def on_spill() -> None:
        threads.start(
            "spill", finish, spilling.SpillWriter(executor), on_failure=threads.exit_process
        )

    addresses = {peer.rank: (peer.address, peer.port) for peer in form.peers}
    network = peers.TcpNetwork(rank, listener, addresses, form.secret.encode(), on_unreachable)
    executor: Executor = Executor(
        machine,
        network,
        rank_of,
        tell_head,
        on_spill,
        lambda: spilling.restore(executor, spill_file),
    )
    gc.freeze()  # Or every full collection would walk all of JAX's modules.
    gc.enable()
    frames = wire_format.FrameReader(executor.handle)

    def read_head() -> None:
        volunteer = threads.Volunteer()
        try:
            while True:
                with volunteer:
                    for data in head.receive_all():
                        frames.feed(data)
                if volunteer.taken and not reader.do([volunteer.run]):
                    return
        except StatusError:
            os._exit(0 if has_spilled.is_set() else HEAD_IS_GONE)

    reader = Reader(watchdog := Watchdog(), read_head, threads.exit_process)
    watchdog.readers.add(reader)
    try:
        head = SharedStream(endpoint, wire_format.WORK_METHOD, headers)
    except StatusError:
        os._exit(HEAD_IS_GONE)
    read_head()
    while True:  # Another thread has taken over the reading.
        signal.pause()
