"""Keeps a worker's place in the cluster, and has allotments' device processes started and killed.

This is the logic alone: events come in through `Supervisor`'s methods, which raise `SetupError`
when the worker has lost its place. supervisor_io.py has the call to the head and the processes.
"""

import contextlib
import dataclasses
import os
import signal
import socket
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from absl import logging

from pathways_plugin.cluster import membership_pb2 as pb
from pathways_plugin.cluster.wire_format import HEARTBEAT_SECONDS
from pathways_plugin.common import versions
from pathways_plugin.common.address import Address
from pathways_plugin.common.child_process import signal_name
from pathways_plugin.common.errors import Code, SetupError, StatusError

# A device process's exit statuses. It gives 0 once it has spilled.
HEAD_IS_GONE = 3  # Its Work call has failed.
DEVICE_IS_BROKEN = 4  # A kernel has left a GPU unusable for the rest of that process's life.


@dataclasses.dataclass(frozen=True)
class Devices:
    """What this worker has."""

    platform: str
    pickled: bytes  # For `Register.devices`.
    # The driver's number for each. XLA skips a GPU that is full or faulty.
    ordinals: Sequence[int]
    process_bytes: int  # The host memory of a process that has opened them.
    can_be_shared: bool = True  # Whether two processes can open them at once.
    # The variables that hide the GPUs of other workers on this machine.
    environment: Mapping[str, str] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class WorkerOptions:
    """A worker's flags, and later the head's too."""

    head: Address
    token: str = dataclasses.field(repr=False)
    head_host: str  # Where a job's coordinator listens.
    address: str  # Where other workers reach this one.
    rank: int | None = None
    platform: str | None = None
    cpu_devices: int | None = None
    preload: Sequence[str] = ()
    cache_dir: str | None = None
    local_workers: int = 0  # How many share this machine's GPUs.
    is_in_head: bool = False  # The supervisor is a thread of the head's own process.


@dataclasses.dataclass(frozen=True)
class Job:
    """What a device process is started with."""

    options: WorkerOptions
    devices: Devices
    allotment: int
    form: bytes  # The head's `Form`.


class DeviceProcess(Protocol):
    def is_frozen(self) -> bool: ...

    def kill(self) -> None: ...


class Io(Protocol):
    """No method waits. Those that make a file, a socket or a process may raise."""

    def connect(self) -> None:
        """Starts a new Join call."""

    def send(self, message: pb.FromSupervisor) -> None: ...

    def free_memory(self) -> int: ...

    def describe(self, options: WorkerOptions) -> None:
        """`on_described` follows."""

    def listen(self, allotment: int) -> int:
        """Gives the port on which its next device process will take connections."""

    def start_process(self, job: Job) -> DeviceProcess:
        """`on_process_exit` follows."""

    def forget(self, allotment: int) -> None:
        """Closes its spill file and its port."""

    def offer_spill_files(self) -> pb.Leaving: ...

    def fetch_spill_file(self, command: pb.Command) -> None:
        """Replaces the allotment's with a new one, and fills that. It sends the `Report` itself."""

    def stop(self) -> None:
        """Ends the events."""


@dataclasses.dataclass
class _Allotment:
    command: pb.Command  # The latest.
    process: DeviceProcess | None = None
    frozen_ticks: int = 0


class Supervisor:
    def __init__(self, io: Io, head: str, options: WorkerOptions, patience: float) -> None:
        """`head` names it in errors. `patience` is how long to wait for a rank to be free."""
        self._io, self._head, self._options, self._patience = io, head, options, patience
        self._devices: Devices | None = None
        self._allotments: dict[int, _Allotment] = {}
        self._rank: int | None = None
        self._ticks = self._silent_ticks = 0
        self._timeout = patience
        self._is_connected, self._refusal = False, ""

    def on_tick(self) -> None:
        """At the start, and then every HEARTBEAT_SECONDS. Time is counted in ticks, so that a pause
        of this process is not held against the head."""
        self._ticks += 1
        self._silent_ticks += not self._options.is_in_head
        if self._silent_ticks * HEARTBEAT_SECONDS > 2 * self._timeout:
            raise SetupError(
                f"The head at {self._head} has been silent for {2 * self._timeout:g} s."
            )
        if self._is_connected:
            heartbeat = pb.Heartbeat()
            with contextlib.suppress(OSError):  # Out of descriptors, and so of room for a program.
                heartbeat.free_bytes = self._io.free_memory()
            self._io.send(pb.FromSupervisor(heartbeat=heartbeat))
        else:
            self._io.connect()
            self._is_connected = True
            self._io.send(pb.FromSupervisor(hello=pb.Hello(versions=versions.with_python())))
        for allotment in self._allotments.values():
            if (process := allotment.process) and not self._was_frozen(allotment):
                allotment.frozen_ticks = allotment.frozen_ticks + 1 if process.is_frozen() else 0
                if self._was_frozen(allotment):
                    process.kill()

    def on_head_message(self, message: pb.ToSupervisor) -> None:
        self._silent_ticks = 0
        match message.WhichOneof("kind"):
            case "settings":
                self._take_settings(message.settings)
            case "welcome":
                self._rank = message.welcome.rank
                if not self._options.is_in_head:
                    logging.info("Joined the head at %s as worker %d.", self._head, self._rank)
            case "spare":
                logging.info("The head at %s has all its workers. Waiting as a spare.", self._head)
            case "command":
                self._take_command(message.command)
            case "stop":
                self._io.stop()

    def on_warning(self) -> None:
        """This machine is about to go. `Stop` comes once any spare has taken over."""
        if self._rank is None:
            self._io.stop()
        else:
            self._io.send(pb.FromSupervisor(leaving=self._io.offer_spill_files()))

    def on_head_error(self, error: StatusError) -> None:
        """The Join call has ended."""
        if error.code == Code.ABORTED and self._ticks * HEARTBEAT_SECONDS <= self._patience:
            if self._refusal != error.message:
                logging.warning("Waiting, as %s.", error.message)
            self._is_connected, self._refusal = False, error.message
            return
        what = (
            "refused this worker" if self._rank is None else "is gone, or has dropped this worker"
        )
        raise SetupError(f"The head at {self._head} {what}: {error.message}")

    def on_described(self, status: int, found: Devices | str) -> None:
        """Without devices, `found` may say what went wrong."""
        if isinstance(found, str):
            raise SetupError(found or f"{_how_it_ended(status)}.")
        self._devices = found
        self._register(found)

    def on_process_exit(self, number: int, status: int, complaint: str) -> None:
        allotment = self._allotments[number]
        if self._was_frozen(allotment):
            complaint = f"Its device process was frozen for {self._timeout:g} s"
        allotment.process, allotment.frozen_ticks = None, 0
        if status and allotment.command.HasField("form"):
            self._report(allotment, crashed=complaint.rstrip(".") or _how_it_ended(status))
        else:
            self._carry_out(allotment, has_spilled=allotment.command.HasField("form"))

    def _take_settings(self, head: pb.Settings) -> None:
        self._timeout, own = head.timeout_seconds, self._options
        if self._devices:  # This is another try, after a refusal.
            self._register(self._devices)
            return
        self._options = dataclasses.replace(
            own,
            token=head.token,
            platform=own.platform or head.platform or None,
            cpu_devices=own.cpu_devices or head.cpu_devices or None,
            preload=[*head.preload, *own.preload],
            local_workers=head.local_workers,
        )
        self._io.describe(self._options)

    def _register(self, devices: Devices) -> None:
        register = pb.Register(
            rank=self._options.rank,
            host=socket.gethostname(),
            pid=os.getpid(),
            address=self._options.address,
            devices=devices.pickled,
            can_be_shared=devices.can_be_shared,
            ordinals=devices.ordinals,
            process_bytes=devices.process_bytes,
            free_bytes=self._io.free_memory(),
        )
        self._io.send(pb.FromSupervisor(register=register))

    def _take_command(self, command: pb.Command) -> None:
        allotment = self._allotments.setdefault(command.allotment, _Allotment(command))
        allotment.command = command
        if command.HasField("reset") and not command.reset.keeps_arrays:
            self._io.forget(command.allotment)
        if allotment.process:  # The command waits for its exit, which a GPU's driver can delay.
            allotment.process.kill()
        else:
            self._carry_out(allotment)

    def _carry_out(self, allotment: _Allotment, has_spilled: bool = False) -> None:
        """Of an allotment that has no device process here."""
        command, number = allotment.command, allotment.command.allotment
        try:
            if command.reset.is_last:
                del self._allotments[number]
            elif command.HasField("reset") or has_spilled:
                self._report(allotment, standby=self._io.listen(number))
            elif command.HasField("fetch"):
                self._io.fetch_spill_file(command)
            else:
                assert self._devices  # We have registered them.
                job = Job(self._options, self._devices, number, command.form.SerializeToString())
                allotment.process = self._io.start_process(job)
        except (OSError, RuntimeError) as error:  # The second means that it is out of threads.
            kind = "fetched" if command.HasField("fetch") else "crashed"
            self._report(allotment, **{kind: f"Its device process could not start: {error}"})

    def _report(self, allotment: _Allotment, **kind: Any) -> None:
        command = allotment.command
        report = pb.Report(allotment=command.allotment, number=command.number, **kind)
        self._io.send(pb.FromSupervisor(report=report))

    def _was_frozen(self, allotment: _Allotment) -> bool:
        return allotment.frozen_ticks * HEARTBEAT_SECONDS >= self._timeout


def _how_it_ended(status: int) -> str:
    how = f"ended with {signal_name(-status) if status < 0 else f'exit status {status}'}"
    if status == -signal.SIGKILL:
        how += ", as when the machine runs out of memory"
    elif status == DEVICE_IS_BROKEN:
        how = "had a GPU error that only a restart clears, such as an illegal memory access"
    elif status == HEAD_IS_GONE:
        how = "lost its connection to the head"
    return f"Its device process {how}"
