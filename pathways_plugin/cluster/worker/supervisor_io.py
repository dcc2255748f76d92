"""Feeds a `Supervisor` its events, on one thread.

It imports no JAX and does no work, so a busy worker's heartbeat is never late.
"""

import contextlib
import functools
import multiprocessing
import os
import queue
import subprocess
import sys
import threading
from collections.abc import Callable

import psutil

from pathways_plugin.cluster import wire_format
from pathways_plugin.cluster.membership_pb2 import (
    Fetch,
    Fetched,
    FromSupervisor,
    Heartbeat,
    Leaving,
    ToSupervisor,
)
from pathways_plugin.cluster.worker import spill_file, spill_transfer
from pathways_plugin.cluster.worker.supervisor import Crash, Job, Options, Supervisor
from pathways_plugin.common import child_process, threads
from pathways_plugin.common.address import Endpoint
from pathways_plugin.common.errors import SetupError, StatusError
from pathways_plugin.rpc import grpcio_client

_DEVICE_PROCESS = "cluster.worker.device_process"


class SupervisorIo:
    def __init__(
        self,
        head: Endpoint,
        options: Options,
        patience: float,
        lend: Callable[[Options], None],
        lock_file: int,
    ) -> None:
        """`lock_file` is the host's, in which a device process locks a byte for each device."""
        self._lock_file = lock_file
        self.supervisor, self._lend = Supervisor(self, str(head), options, patience), lend
        self._head, self._headers = head, {wire_format.ALLOTMENT_HEADER: str(options.allotment)}
        self._events = queue.SimpleQueue[Callable[[], None] | None]()  # None means stop.
        self._spill_file = spill_file.new()
        self._call: grpcio_client.Stream | None = None

    def run(self) -> None:
        """Returns when told to stop, and raises when the worker has lost its place."""
        reason, comes_back, has_ended = "it was told to stop", False, threading.Event()
        threads.start("ticks", self._tick, has_ended, on_failure=threads.exit_process)
        try:
            for event in iter(self._events.get, None):
                event()
        except SetupError as error:
            reason = str(error).rstrip(".")
            comes_back = isinstance(error, Crash) and self.supervisor.has_served
            raise
        finally:
            has_ended.set()
            self.supervisor.stop(reason, comes_back)
            os.close(self._spill_file)
            self._hang_up()

    def stop(self) -> None:
        """Any thread may call it, and so may a signal handler."""
        self._events.put(None)

    def warn(self) -> None:
        """Like `stop`, but a spare may take the arrays first."""
        self._post(self.supervisor.on_warning)

    def offer_spill_file(self, address: str) -> Leaving:
        return spill_transfer.offer(address, self._spill_file)

    def fetch_spill_file(self, source: Fetch) -> None:
        def fetch(file: int) -> None:
            try:
                spill_transfer.fetch(source, file)
                fetched = Fetched()
            except OSError as error:
                fetched = Fetched(error=str(error) or repr(error))
            os.close(file)
            self._post(self.send, FromSupervisor(fetched=fetched))

        threads.start("spill-file", fetch, os.dup(self._spill_file), on_failure=self.stop)

    def lend(self, options: Options) -> None:
        self._lend(options)

    def connect(self) -> None:
        self._hang_up()
        try:
            self._call = grpcio_client.Stream(self._head, wire_format.JOIN_METHOD, self._headers)
        except StatusError as error:
            raise SetupError(f"The head is gone: {error.message}") from None
        threads.start("head", self._read_head, self._call, on_failure=threads.exit_process)

    def send(self, message: FromSupervisor) -> None:
        if self._call:
            self._call.send(message.SerializeToString())

    def start_process(self, options: Options) -> "_DeviceProcess":
        try:
            beat = functools.partial(self.send, FromSupervisor(heartbeat=Heartbeat()))
            process = _DeviceProcess(options, (self._spill_file, self._lock_file), beat)
        except OSError as error:
            raise Crash(f"Its device process could not start: {error}.") from None
        threads.start("process", self._read_process, process, on_failure=threads.exit_process)
        return process

    def clear_spill_file(self) -> None:
        os.ftruncate(self._spill_file, 0)

    def _hang_up(self) -> None:
        if self._call:
            self._call.close()

    def _post(self, handler: Callable[..., None], *arguments: object) -> None:
        self._events.put(functools.partial(handler, *arguments))

    def _tick(self, has_ended: threading.Event) -> None:
        while not has_ended.is_set():
            self._post(self.supervisor.on_tick)
            has_ended.wait(wire_format.HEARTBEAT_SECONDS)

    def _read_head(self, call: grpcio_client.Stream) -> None:
        try:
            while True:
                message = ToSupervisor.FromString(call.receive())
                self._post(self.supervisor.on_head_message, message)
        except StatusError as error:
            self._post(self.supervisor.on_head_error, error)

    def _read_process(self, process: "_DeviceProcess") -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                self._post(self.supervisor.on_process_message, process, process.pipe.recv())
        self._post(self.supervisor.on_process_exit, process, process.wait())


class _DeviceProcess:
    def __init__(
        self, options: Options, files: tuple[int, int], heartbeat: Callable[[], None]
    ) -> None:
        self._heartbeat = heartbeat
        self.pipe, theirs = multiprocessing.Pipe()
        with theirs:
            descriptors = theirs.fileno(), *files
            self._process = subprocess.Popen(
                [*child_process.python_command(_DEVICE_PROCESS), *map(str, descriptors)],
                stdin=subprocess.DEVNULL,
                stdout=sys.stderr,  # Gloo prints there.
                pass_fds=descriptors,
                start_new_session=True,  # Ctrl-C is for the supervisor.
                env={**os.environ, "no_grpc_proxy": options.head_host},
            )
        self.wait = self._process.wait
        self._send(options)

    def start_job(self, job: Job) -> None:
        self._send(job)

    def is_frozen(self) -> bool:
        with contextlib.suppress(psutil.NoSuchProcess):
            return bool(psutil.Process(self._process.pid).status() == psutil.STATUS_STOPPED)
        return False

    def kill(self) -> None:
        """A GPU's driver can hold it for long. The head keeps its devices from others meanwhile."""
        self._process.kill()
        while self._process.returncode is None:
            try:
                self._process.wait(wire_format.HEARTBEAT_SECONDS)
            except subprocess.TimeoutExpired:
                self._heartbeat()

    def _send(self, message: Options | Job) -> None:
        with contextlib.suppress(OSError):  # It has exited, which is an event of its own.
            self.pipe.send(message)
