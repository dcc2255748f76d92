"""Keeps a worker's place in the cluster while its device processes come and go.

It imports no JAX and does no work, so a busy worker's heartbeat is never late.
"""

import contextlib
import dataclasses
import json
import os
import queue
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from typing import Any

import psutil
from absl import logging

from pathways_plugin.cluster import frames
from pathways_plugin.common import versions
from pathways_plugin.common.address import Endpoint
from pathways_plugin.common.errors import Code, SetupError, StatusError
from pathways_plugin.rpc import client as rpc

_Event = tuple[object, Any]  # Where it came from, and a message or else how that ended.


@dataclasses.dataclass(frozen=True)
class Options:
    head_host: str
    address: str
    rank: int | None
    platform: str | None
    cpu_devices: int | None
    preload: Sequence[str]
    cache_dir: str | None


class _DeviceProcess:
    def __init__(
        self, settings: dict[str, Any], parked: int, events: "queue.SimpleQueue[_Event]"
    ) -> None:
        self._control, theirs = socket.socketpair()
        with theirs:
            descriptors = theirs.fileno(), parked
            module = "pathways_plugin.cluster.worker.device_process"
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", module, *map(str, descriptors)],
                stdin=subprocess.DEVNULL,
                stdout=sys.stderr,  # Gloo prints there.
                pass_fds=descriptors,
                start_new_session=True,  # Ctrl-C is for the supervisor.
                env={**os.environ, "no_grpc_proxy": settings["head_host"]},
            )
        self.port = 0
        self.tell(settings)
        threading.Thread(target=self._listen, args=[events], daemon=True).start()

    def tell(self, message: dict[str, Any]) -> None:
        with contextlib.suppress(OSError):  # Its exit is reported.
            self._control.sendall(json.dumps(message).encode() + b"\n")

    def is_frozen(self) -> bool:
        with contextlib.suppress(psutil.NoSuchProcess):
            return bool(psutil.Process(self._process.pid).status() == psutil.STATUS_STOPPED)
        return False

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()

    def _listen(self, events: "queue.SimpleQueue[_Event]") -> None:
        with self._control, self._control.makefile() as lines, contextlib.suppress(OSError):
            for line in lines:
                events.put((self, json.loads(line)))
        events.put((self, self._process.wait()))


class Supervisor:
    def __init__(self, head: Endpoint, options: Options, patience: float) -> None:
        """`patience` is how long to wait for a rank to be free."""
        self._head, self._options, self._deadline = head, options, time.monotonic() + patience
        self._events: queue.SimpleQueue[_Event] = queue.SimpleQueue()
        self._parked = _shared_memory()
        self._settings: dict[str, Any] = {}
        self._devices: dict[str, Any] = {}
        self._current: _DeviceProcess | None = None
        self._next: _DeviceProcess | None = None
        self._rank: int | None = None
        self._commands, self._announced = 0, -1
        self._silent_beats, self._timeout = 0, patience
        self._refusal = ""

    def run(self) -> None:
        """Returns when told to stop, and raises when it has lost its place."""
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: self._events.put((signal, None)))
        threading.Thread(target=self._tick, daemon=True).start()
        self._connect()
        why = "it was told to stop"
        try:
            while (event := self._events.get())[0] is not signal:
                self._handle(*event)
                self._announce()
        except SetupError as error:
            why = str(error).rstrip(".")
            raise
        finally:
            self._say(say="bye", why=why)
            for process in filter(None, (self._current, self._next)):
                process.kill()
            self._stream.close()

    def _connect(self) -> None:
        try:
            self._stream = stream = rpc.SharedStream(self._head, frames.JOIN_METHOD, {})
        except StatusError as error:
            raise SetupError(f"The head is gone: {error.message}") from None

        def listen() -> None:
            try:
                while True:
                    self._events.put((stream, json.loads(stream.receive())))
            except StatusError as error:
                self._events.put((stream, error))

        threading.Thread(target=listen, daemon=True).start()
        self._say(say="hello", versions=versions.with_python())

    def _tick(self) -> None:
        while True:
            time.sleep(frames.BEAT_SECONDS)
            self._events.put((time, None))

    def _handle(self, source: object, message: Any) -> None:
        if source is time:
            self._beat()
        elif source is self._stream and isinstance(message, StatusError):
            self._on_refusal(message)
        elif source is self._stream:
            self._silent_beats = 0
            self._obey(message)
        elif source in (self._current, self._next):
            self._on_device_process(source, message)

    def _beat(self) -> None:
        self._silent_beats += 1
        if self._silent_beats * frames.BEAT_SECONDS > 2 * self._timeout:
            raise SetupError(
                f"The head at {self._head} has been silent for {2 * self._timeout:g} s."
            )
        if not any(process and process.is_frozen() for process in (self._current, self._next)):
            self._say(say="beat")

    def _on_refusal(self, error: StatusError) -> None:
        if error.code != Code.ABORTED or time.monotonic() > self._deadline:
            what = (
                "refused this worker"
                if self._rank is None
                else "is gone, or has dropped this worker"
            )
            raise SetupError(f"The head at {self._head} {what}: {error.message}")
        if self._refusal != error.message:
            logging.warning("Waiting, as %s.", error.message)
        self._refusal = error.message
        self._stream.close()
        time.sleep(frames.BEAT_SECONDS)
        self._connect()

    def _obey(self, message: dict[str, Any]) -> None:
        self._commands += message["do"] in ("park", "reset", "form")
        match message["do"]:
            case "settings" if self._devices:
                self._describe()
            case "settings":
                own = dataclasses.asdict(self._options)
                self._settings = own | {
                    k: own[k] or message[k] for k in ("platform", "cpu_devices")
                }
                self._settings["preload"] = [*message["preload"], *own["preload"]]
                self._settings |= {"head": str(self._head.address), "token": self._head.token}
                self._settings["local_workers"] = message["local_workers"]
                self._timeout = message["timeout"]
                self._start_next()
            case "welcome":
                self._rank = message["rank"]
                logging.info("Joined the head at %s as worker %d.", self._head, self._rank)
            case "park":
                self._start_next()
            case "reset":
                if self._current:
                    self._current.kill()
                self._current = None
                if not message["keeps_arrays"]:
                    os.ftruncate(self._parked, 0)
                self._start_next()
            case "form" if self._next:
                self._current, self._next = self._next, None
                kind = {key: self._devices[key] for key in ("platform", "count", "environment")}
                self._current.tell({**message, **kind, "rank": self._rank})

    def _on_device_process(self, process: Any, message: Any) -> None:
        match message:
            case {"say": "describe"}:
                self._devices = message
                self._describe()
            case {"say": "standby", "port": port}:
                process.port = port
            case {"say": "failed", "why": why}:
                raise SetupError(why)
            case 0 if process is self._current:
                self._current = None
            case frames.HEAD_IS_GONE:
                raise SetupError(f"The head at {self._head} is gone, or has dropped this worker.")
            case int(code):
                how = signal.Signals(-code).name if code < 0 else f"exit status {code}"
                raise SetupError(f"Its device process ended with {how}.")

    def _start_next(self) -> None:
        settings = {**self._settings, "describe": not self._devices}
        self._next = self._next or _DeviceProcess(settings, self._parked, self._events)

    def _describe(self) -> None:
        who = {"host": socket.gethostname(), "pid": os.getpid(), "address": self._options.address}
        self._say(say="describe", devices=self._devices["devices"], rank=self._options.rank, **who)

    def _announce(self) -> None:
        is_news = self._rank is not None and self._announced != self._commands
        if is_news and not self._current and self._next and self._next.port:
            self._announced = self._commands
            self._say(say="standby", commands=self._commands, port=self._next.port)

    def _say(self, **message: Any) -> None:
        self._stream.send(json.dumps(message).encode())


def _shared_memory() -> int:
    """It has no name, so it goes with the worker however that ends."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create("pathways-parked")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())
