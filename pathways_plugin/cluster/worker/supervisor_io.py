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
import tempfile
import threading
from collections.abc import Callable

import psutil

from pathways_plugin.cluster import wire_format
from pathways_plugin.cluster.membership_pb2 import FromSupervisor, ToSupervisor
from pathways_plugin.cluster.worker.supervisor import Crash, Job, Options, Supervisor
from pathways_plugin.common import threads
from pathways_plugin.common.address import Endpoint
from pathways_plugin.common.errors import SetupError, StatusError
from pathways_plugin.rpc import grpcio_client

_DEVICE_PROCESS = "pathways_plugin.cluster.worker.device_process"


class SupervisorIo:
    def __init__(
        self, head: Endpoint, options: Options, patience: float, lend: Callable[[Options], None]
    ) -> None:
        self.supervisor, self._lend = Supervisor(self, str(head), options, patience), lend
        self._head, self._headers = head, {wire_format.ALLOTMENT_HEADER: str(options.allotment)}
        self._events = queue.SimpleQueue[Callable[[], None] | None]()  # None means stop.
        self._spill_file = _memory_file()
        self._call: grpcio_client.Stream | None = None

    def run(self) -> None:
        """Returns when told to stop, and raises when the worker has lost its place."""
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
            self.supervisor.stop(reason)
            os.close(self._spill_file)
            self._hang_up()

    def stop(self) -> None:
        """Any thread may call it, and so may a signal handler."""
        self._events.put(None)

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
            process = _DeviceProcess(options, self._spill_file)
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
    def __init__(self, options: Options, spill_file: int) -> None:
        self.pipe, theirs = multiprocessing.Pipe()
        with theirs:
            descriptors = theirs.fileno(), spill_file
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", _DEVICE_PROCESS, *map(str, descriptors)],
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
        self._process.kill()
        self._process.wait()

    def _send(self, message: Options | Job) -> None:
        with contextlib.suppress(OSError):  # It has exited, which is an event of its own.
            self.pipe.send(message)


def _memory_file() -> int:
    """It has no name, so it goes with the worker however that ends."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create("pathways-spill")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())
