"""Feeds a `Supervisor` its events, on one thread.

It imports no JAX and does no work, so a busy worker's heartbeat is never late.
"""

import contextlib
import functools
import os
import queue
import socket
import threading
from collections.abc import Callable

from pathways_plugin.cluster import membership_pb2 as pb
from pathways_plugin.cluster import wire_format
from pathways_plugin.cluster.worker import spill_transfer
from pathways_plugin.cluster.worker.forks import Fork, Forks
from pathways_plugin.cluster.worker.spill_file import MemoryFile
from pathways_plugin.cluster.worker.supervisor import Job, Supervisor, WorkerOptions
from pathways_plugin.common import host_memory, threads
from pathways_plugin.common.address import Endpoint
from pathways_plugin.common.errors import SetupError, StatusError
from pathways_plugin.rpc import grpcio_client, sockets


class SupervisorIo:
    def __init__(self, head: Endpoint, options: WorkerOptions, patience: float) -> None:
        self._supervisor = Supervisor(self, str(head), options, patience)
        self._head, self._address, self._is_warned = head, options.address, False
        self._is_alone = options.is_in_head
        self._events = queue.SimpleQueue[Callable[[], None] | None]()  # None means stop.
        self._forks = Forks({"no_grpc_proxy": options.head_host})
        self._lock_file = MemoryFile()  # A device process locks a byte for each of its devices.
        self._spill_files: dict[int, MemoryFile] = {}  # These two are by allotment.
        self._listeners: dict[int, socket.socket] = {}
        self._call: grpcio_client.Stream | None = None
        self.free_memory = host_memory.available
        # If it is set, it gets what each allotment's device process prints. It may wait.
        self.on_output: Callable[[int, bytes], None] | None = None

    def run(self) -> None:
        """Returns when told to stop, and raises when the worker has lost its place."""
        try:
            sockets.listen_anywhere(self._address).close()
        except OSError as error:
            raise SetupError(f"Cannot listen on --address {self._address}: {error}") from None
        reason, has_ended = "it was told to stop", threading.Event()
        threads.start("ticks", self._tick, has_ended, on_failure=threads.exit_process)
        try:
            for event in iter(self._events.get, None):
                event()
        except SetupError as error:
            reason = str(error).rstrip(".")
            raise
        finally:
            has_ended.set()
            self.send(pb.FromSupervisor(goodbye=pb.Goodbye(reason=reason)))
            self._hang_up()
            self._forks.close()

    def stop(self) -> None:
        """Any thread may call it, and so may a signal handler."""
        self._events.put(None)

    def warn(self) -> None:
        """Like `stop`, but a spare may take the arrays first. A second warning stops at once."""
        self._post(self.stop if self._is_warned else self._supervisor.on_warning)
        self._is_warned = True

    def connect(self) -> None:
        self._hang_up()
        try:
            self._call = grpcio_client.Stream(self._head, wire_format.JOIN_METHOD)
        except StatusError as error:
            raise SetupError(f"The head is gone: {error.message}") from None
        threads.start("head", self._read_head, self._call, on_failure=threads.exit_process)

    def send(self, message: pb.FromSupervisor) -> None:
        if self._call:
            self._call.send(message.SerializeToString())

    def describe(self, options: WorkerOptions) -> None:
        self._forks.start(options, [], functools.partial(self._post, self._supervisor.on_described))

    def listen(self, allotment: int) -> int:
        if allotment not in self._listeners:
            # A server of one machine has no other workers, so it opens no port for them.
            listener = socket.socket() if self._is_alone else sockets.listen_anywhere(self._address)
            self._listeners[allotment] = listener
        return int(self._listeners[allotment].getsockname()[1])

    def start_process(self, job: Job) -> Fork:
        spill_file = self._spill_files.setdefault(job.allotment, MemoryFile())
        on_exit = functools.partial(self._post, self._supervisor.on_process_exit, job.allotment)
        with self._listeners.pop(job.allotment) as listener, contextlib.ExitStack() as stack:
            files = [listener.fileno(), spill_file.descriptor, self._lock_file.descriptor]
            if self.on_output:
                reader, writer = os.pipe()
                stack.callback(os.close, writer)
                files.append(writer)
                show = functools.partial(self.on_output, job.allotment)
                threads.start("output", _pass_on, reader, show, on_failure=threads.carry_on)
            return self._forks.start(job, files, on_exit)

    def forget(self, allotment: int) -> None:
        self._spill_files.pop(allotment, None)
        if listener := self._listeners.pop(allotment, None):
            listener.close()

    def offer_spill_files(self) -> pb.Leaving:
        return spill_transfer.offer(self._address, self._spill_files.get)

    def fetch_spill_file(self, command: pb.Command) -> None:
        def fetch(file: MemoryFile) -> None:
            report = pb.Report(allotment=command.allotment, fetched="")
            try:
                spill_transfer.fetch(command.fetch, command.allotment, file.descriptor)
            except OSError as error:
                report.fetched = str(error) or repr(error)
            self._post(self.send, pb.FromSupervisor(report=report))

        self._spill_files[command.allotment] = file = MemoryFile()
        threads.start("spill-file", fetch, file, on_failure=self.stop)

    def _hang_up(self) -> None:
        if self._call:
            self._call.close()

    def _post(self, handler: Callable[..., None], *arguments: object) -> None:
        self._events.put(functools.partial(handler, *arguments))

    def _tick(self, has_ended: threading.Event) -> None:
        while not has_ended.is_set():
            self._post(self._supervisor.on_tick)
            has_ended.wait(wire_format.HEARTBEAT_SECONDS)

    def _read_head(self, call: grpcio_client.Stream) -> None:
        try:
            while True:
                message = pb.ToSupervisor.FromString(call.receive())
                self._post(self._supervisor.on_head_message, message)
        except StatusError as error:
            self._post(self._supervisor.on_head_error, error)


def _pass_on(pipe: int, show: Callable[[bytes], None]) -> None:
    with open(pipe, "rb", buffering=0) as file:
        while output := file.read(2**16):
            show(output)
