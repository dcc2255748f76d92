"""Keeps a worker's place in the cluster while its device processes come and go.

This is the logic alone: events come in through `Supervisor`'s methods, which raise `SetupError`
when the worker has lost its place. supervisor_io.py has the call to the head and the processes.
"""

import dataclasses
import os
import signal
import socket
from collections.abc import Mapping, Sequence
from typing import Protocol

from absl import logging

from pathways_plugin.cluster import membership_pb2 as pb
from pathways_plugin.cluster.wire_format import HEARTBEAT_SECONDS
from pathways_plugin.common import versions
from pathways_plugin.common.address import Address
from pathways_plugin.common.errors import Code, SetupError, StatusError

# A device process's exit status when its Work call fails. Status 0 means that it has spilled.
HEAD_IS_GONE = 3


# The same, when a kernel has left a GPU unusable for the rest of that process's life.
DEVICE_IS_BROKEN = 4


class Crash(SetupError):
    """The device process has died. Its host may be sound, and can start another."""


@dataclasses.dataclass(frozen=True)
class Devices:
    """From the first device process: what this worker has."""

    platform: str
    count: int
    pickled: bytes  # For `Register.devices`.
    environment: Mapping[str, str]  # Leaves the worker its share of the machine's GPUs.
    # The driver's number for each of the host's. XLA skips a GPU that is full or faulty.
    ordinals: Sequence[int] = ()


@dataclasses.dataclass(frozen=True)
class Loan:
    """Makes a worker part of one session's own allotment, on some of its host's devices."""

    allotment: int
    local_devices: Sequence[int]
    xla_flags: str
    host: Devices


@dataclasses.dataclass(frozen=True)
class Options:
    """A worker's flags, and later the head's too. It is a device process's first message."""

    head: Address
    token: str = dataclasses.field(repr=False)
    head_host: str  # Where the job's coordinator listens.
    address: str  # Where other workers reach this one.
    rank: int | None = None
    platform: str | None = None
    cpu_devices: int | None = None
    preload: Sequence[str] = ()
    cache_dir: str | None = None
    local_workers: int = 0  # How many share this machine's GPUs.
    devices: Devices | None = None  # Until they are known, a device process has to describe them.
    loan: Loan | None = None
    is_quiet: bool = False  # It is not a worker that anyone has started by hand.

    @property
    def allotment(self) -> int:
        return self.loan.allotment if self.loan else 0


@dataclasses.dataclass(frozen=True)
class Ready:
    """From a device process: it waits for a job, and for other workers on this port."""

    port: int


@dataclasses.dataclass(frozen=True)
class Serving:
    """From a device process: it has opened its devices."""


@dataclasses.dataclass(frozen=True)
class Job:
    """To a device process that is ready."""

    rank: int
    devices: Devices
    form: bytes  # The head's `Form`.


class DeviceProcess(Protocol):
    def start_job(self, job: Job) -> None: ...

    def is_frozen(self) -> bool: ...

    def kill(self) -> None: ...


class Io(Protocol):
    def connect(self) -> None:
        """Starts a new Join call."""

    def send(self, message: pb.FromSupervisor) -> None: ...

    def start_process(self, options: Options) -> DeviceProcess: ...

    def clear_spill_file(self) -> None: ...

    def offer_spill_file(self, address: str) -> pb.Leaving: ...

    def fetch_spill_file(self, source: pb.Fetch) -> None:
        """Does not wait. It sends the head `Fetched`."""

    def lend(self, options: Options) -> None:
        """Starts another supervisor, which outlives this one."""

    def stop(self) -> None:
        """Ends the events."""


class Supervisor:
    def __init__(self, io: Io, head: str, options: Options, patience: float) -> None:
        """`head` names it in errors. `patience` is how long to wait for a rank to be free."""
        self._io, self._head, self._options, self._patience = io, head, options, patience
        self._own_options = options  # Without the head's.
        self._devices = options.devices
        self.has_served = self.was_replaced = False
        self._current: DeviceProcess | None = None  # The one that is in a job.
        self._next: DeviceProcess | None = None
        self._next_port = 0  # Known once it is ready.
        self._rank: int | None = None
        self._commands, self._standby_sent_at = 0, -1  # Both count the head's commands.
        self._ticks = self._silent_ticks = 0
        self._timeout = patience
        self._is_connected, self._refusal = False, ""

    def options_to_rejoin(self) -> Options:
        """For the next supervisor. It must not open the devices to describe them, as another
        allotment may have them by then."""
        rank = self._own_options.rank if self._rank is None else self._rank
        return dataclasses.replace(self._own_options, rank=rank, devices=self._devices)

    def on_tick(self) -> None:
        """At the start, and then every HEARTBEAT_SECONDS. Time is counted in ticks, so that a pause
        of this process is not held against the head."""
        self._ticks, self._silent_ticks = self._ticks + 1, self._silent_ticks + 1
        if self._silent_ticks * HEARTBEAT_SECONDS > 2 * self._timeout:
            raise SetupError(
                f"The head at {self._head} has been silent for {2 * self._timeout:g} s."
            )
        if not self._is_connected:
            self._io.connect()
            self._is_connected = True
            self._io.send(pb.FromSupervisor(hello=pb.Hello(versions=versions.with_python())))
        elif not any(process and process.is_frozen() for process in (self._current, self._next)):
            self._io.send(pb.FromSupervisor(heartbeat=pb.Heartbeat()))

    def on_head_message(self, message: pb.ToSupervisor) -> None:
        self._silent_ticks, kind = 0, message.WhichOneof("kind")
        self._commands += kind in ("prepare_next", "reset", "form")
        match kind:
            case "settings":
                self._take_settings(message.settings)
            case "welcome":
                self._rank = message.welcome.rank
                if not (self._options.loan or self._options.is_quiet):
                    logging.info("Joined the head at %s as worker %d.", self._head, self._rank)
            case "lend":
                self._lend(message.lend)
            case "spare" if not self._options.loan:
                logging.info("The head at %s has all its workers. Waiting as a spare.", self._head)
            case "fetch":
                self._io.fetch_spill_file(message.fetch)
            case "stop":
                self.was_replaced = message.stop.was_replaced
                self._io.stop()
            case "prepare_next":
                self._start_next()
            case "reset":
                self._reset(message.reset.keeps_arrays)
            case "form":
                self._form(message.form)
        self._stand_by_if_ready()

    def on_warning(self) -> None:
        """This machine is about to go. `Stop` comes once any spare has taken over."""
        if self._rank is None:
            self._io.stop()
        else:
            leaving = self._io.offer_spill_file(self._options.address)
            self._io.send(pb.FromSupervisor(leaving=leaving))

    def on_head_error(self, error: StatusError) -> None:
        """The Join call has ended."""
        if error.code == Code.ABORTED and self._ticks * HEARTBEAT_SECONDS <= self._patience:
            if self._refusal != error.message:
                logging.warning("Waiting, as %s.", error.message)
            self._is_connected, self._refusal = False, error.message
            return
        reason = error.message
        if error.code == Code.UNIMPLEMENTED:
            reason = "It has an older pathways-plugin than this worker. Install the same."
        what = (
            "refused this worker" if self._rank is None else "is gone, or has dropped this worker"
        )
        raise SetupError(f"The head at {self._head} {what}: {reason}")

    def on_process_message(
        self, process: DeviceProcess, message: Devices | Ready | Serving | SetupError
    ) -> None:
        if process not in (self._current, self._next):  # We have killed it since.
            return
        match message:
            case Devices():
                self._devices = message
                self._register(message)
            case Ready(port):
                self._next_port = port
                self._stand_by_if_ready()
            case Serving():
                self.has_served = True
            case SetupError():
                raise message

    def on_process_exit(self, process: DeviceProcess, status: int) -> None:
        if process not in (self._current, self._next):
            return
        if status == HEAD_IS_GONE:
            raise SetupError(f"The head at {self._head} is gone, or has dropped this worker.")
        if status or process is not self._current:
            raise Crash(f"Its device process {_how_it_ended(status)}.")
        self._vacate()
        self._stand_by_if_ready()

    def stop(self, reason: str, comes_back: bool = False) -> None:
        for process in filter(None, (self._current, self._next)):
            process.kill()
        if self._is_connected:
            self._io.send(
                pb.FromSupervisor(goodbye=pb.Goodbye(reason=reason, comes_back=comes_back))
            )

    def _take_settings(self, head: pb.Settings) -> None:
        self._own_options = own = dataclasses.replace(self._own_options, token=head.token)
        self._timeout = head.timeout_seconds
        self._options = dataclasses.replace(
            own,
            platform=own.platform or head.platform or None,
            cpu_devices=own.cpu_devices or head.cpu_devices or None,
            preload=[*head.preload, *own.preload],
            local_workers=head.local_workers,
        )
        self._start_next()
        if self._devices:  # This is another try, after a refusal or a crash.
            self._register(self._devices)

    def _lend(self, lend: pb.Lend) -> None:
        assert self._devices  # We have registered them.
        loan = Loan(lend.allotment, lend.local_devices[:], lend.xla_flags, self._devices)
        self._io.lend(
            dataclasses.replace(self._own_options, rank=lend.rank, devices=None, loan=loan)
        )

    def _register(self, devices: Devices) -> None:
        register = pb.Register(
            rank=self._options.rank,
            host=socket.gethostname(),
            pid=os.getpid(),
            address=self._options.address,
            devices=devices.pickled,
        )
        self._io.send(pb.FromSupervisor(register=register))

    def _start_next(self) -> None:
        if not self._next:
            options = dataclasses.replace(self._options, devices=self._devices)
            self._next, self._next_port = self._io.start_process(options), 0

    def _reset(self, keeps_arrays: bool) -> None:
        if self._current:
            self._current.kill()
            self._vacate()
        if not keeps_arrays:
            self._io.clear_spill_file()
        self._start_next()

    def _vacate(self) -> None:
        self._current = None
        self._io.send(pb.FromSupervisor(vacated=pb.Vacated()))

    def _form(self, form: pb.Form) -> None:
        assert self._next and self._devices and self._rank is not None  # We were on standby.
        self._current, self._next = self._next, None
        self._current.start_job(Job(self._rank, self._devices, form.SerializeToString()))

    def _stand_by_if_ready(self) -> None:
        is_ready = self._rank is not None and not self._current and self._next and self._next_port
        if is_ready and self._standby_sent_at != self._commands:
            self._standby_sent_at = self._commands
            standby = pb.Standby(commands=self._commands, port=self._next_port)
            self._io.send(pb.FromSupervisor(standby=standby))


def _how_it_ended(status: int) -> str:
    if status == DEVICE_IS_BROKEN:
        return "had a GPU error that only a restart clears, such as an illegal memory access"
    if status == -signal.SIGKILL:
        return "ended with SIGKILL, as when the machine runs out of memory"
    return f"ended with {signal.Signals(-status).name if status < 0 else f'exit status {status}'}"
