"""One client's state. It has no transport: a request goes in, and its reply comes out now or later.

One thread at a time calls `requests.handle`, which never waits, and then `run`, which may.
"""

import concurrent.futures
import functools
import itertools
import secrets
import threading
import time
import weakref
from collections.abc import Callable

from pathways_plugin.callbacks.server import CallbackChannel
from pathways_plugin.common.errors import Code, StatusError, as_status
from pathways_plugin.protocol import extensions
from pathways_plugin.protocol.arrays import SpecReader
from pathways_plugin.runtime.dispatcher import Array, Dispatcher
from pathways_plugin.runtime.fair_share import Share
from pathways_plugin.runtime.interface import Devices, Executable
from pathways_plugin.server.activity import Identity, Meter, Rate
from pathways_plugin.server.array_table import ArrayTable
from pathways_plugin.server.limits import HOST_MEMORY_BYTES, Limits
from pathways_plugin.server.plugins import Plugin, Snapshot
from pathways_plugin.server.replies import Replies, Send
from pathways_plugin.transfers.host_buffers import HostBuffers
from pathways_plugin.transfers.streams import Lane

# Handles from here on are ours to give out. The first names a future that is always ready,
# which the client asks after following each delete and each compile.
READY_FUTURE, _FIRST_HANDLE = 2**48, 2**48 + 1

_COMPILING_THREADS = 8


class Host:
    """What all sessions share."""

    def __init__(
        self,
        machine: Devices,
        limits: Limits,
        allows_python: bool = False,
        is_private: bool = False,
        token: str = "",
    ) -> None:
        self.token = token
        self.allows_python = allows_python
        self.is_private = is_private
        self.machine = machine
        self.limits = limits
        self.sessions: dict[int, Session] = {}
        self.session_numbers = itertools.count(1)
        self.door = threading.Lock()  # Held while a session is let in.
        self.is_draining = False
        self.on_health: set[Callable[[], None]] = set()

    @functools.cached_property
    def specs(self) -> SpecReader:
        return SpecReader(self.machine.platform.all_devices)

    @property
    def is_starting(self) -> bool:
        return not self.machine.platform.devices

    def check_room(self) -> None:
        if self.is_starting:
            workers = self.machine.workers()
            joined = sum(worker["state"] != "absent" for worker in workers)
            raise StatusError(Code.ABORTED, f"{joined} of its {len(workers)} workers have joined")
        if self.is_draining:
            raise StatusError(Code.UNAVAILABLE, "The server is shutting down.")
        if (count := len(self.sessions)) >= self.limits.max_sessions:
            advice = "Wait, end one with `pathways kill`"
            raise self.limits.refusal("max_sessions", f"{count} sessions are open", advice)

    def drain(self) -> None:
        """Lets no more sessions in."""
        self.is_draining = True
        self.report_health()

    def report_health(self) -> None:
        for callback in self.on_health.copy():  # Its peer may not be reading.
            threading.Thread(target=callback, daemon=True).start()

    def session(self, session_id: int | bytes) -> "Session":
        """The id comes as a number in a message, or as digits in a header."""
        try:
            return self.sessions[int(session_id)]
        except (KeyError, ValueError):
            raise StatusError(Code.UNAUTHENTICATED, "There is no such session.") from None

    def memory_stats(self, device: int) -> dict[str, int]:
        """The platform's own figures, or else our accounts of the arrays that sessions hold."""
        if stats := self.machine.memory_stats(device):
            return stats
        place = device, self.machine.platform.all_devices[device].memory_kinds[0]
        in_use = sum(s.arrays.bytes_held()[place] for s in self.sessions.copy().values())
        return {"bytes_in_use": in_use, "bytes_limit": HOST_MEMORY_BYTES}


class Session:
    def __init__(self, host: Host, send: Send, identity: Identity) -> None:
        # Host-buffer calls carry nothing but the id, so it is a secret. People see the number.
        self.id = secrets.randbits(62) + 1
        self.number = next(host.session_numbers)
        self.started = time.monotonic()
        self.host = host
        self.replies = Replies(send)
        self.identity = identity
        limits = host.limits
        self.arrays = ArrayTable(limits)
        admit = self.arrays.admit if limits.session_memory else None
        self.dispatcher = Dispatcher(
            host.machine.new_driver(),
            limits.max_queued_steps,
            Share(host.machine.scheduler, identity.share),
            admit,
        )
        self.run = self.dispatcher.queue.run
        self.programs: dict[int, Executable] = {}
        self.plugins: dict[int, Plugin] = {}
        self.completions: dict[int, list[Array] | StatusError] = {}
        # For each unfinished program that may call back, by its status handle: the client's thread,
        # and the number of its devices.
        self.calling_back: dict[int, tuple[int, int]] = {}
        self.overtaking: dict[
            int, Array
        ] = {}  # The end of each thread's last program out of order.
        self.host_buffers = HostBuffers(self.dispatcher.queue, limits)
        self.compiling, self.downloading, self._rate = Meter(), Meter(), Rate()
        self.callbacks = CallbackChannel(self.dispatcher.queue.make_room)
        self.snapshots: weakref.WeakValueDictionary[int, Snapshot] = weakref.WeakValueDictionary()
        self.is_tracing = False  # Through a plugin program.
        self.lanes: dict[int, Lane] = {}
        self._handles = itertools.count(_FIRST_HANDLE)
        self._helpers = concurrent.futures.ThreadPoolExecutor(_COMPILING_THREADS, "compile")
        self.closed = False
        self.ending = extensions.ENDED_BY_CLIENT
        self.hang_up: Callable[[], None] = self.close  # Its transport's way, for any thread.
        self.on_close: set[Callable[[], None]] = set()
        host.sessions[self.id] = self

    def new_handles(self, count: int) -> list[int]:
        return list(itertools.islice(self._handles, count))

    def may_overtake(self, thread: int, devices: int = 1) -> bool:
        """Whether a callback may be waiting for a program from that thread of the client's, which
        then must not queue behind the callback's own. Plain JAX on CPU orders no thread behind
        another, so a callback can hand work to a pool."""
        if thread == extensions.CALLBACK_STREAM_ID:
            return True
        if not self.calling_back or self.host.machine.platform.name != "cpu":
            return False
        callers = self.calling_back.copy().values()
        # An unrelated thread's program must not fail for devices or workers that are held.
        is_safe = devices == 1 or not (self.dispatcher.staging or any(n > 1 for _, n in callers))
        return is_safe and all(thread != caller for caller, _ in callers)

    def reply_later(self, op_id: int, make_reply: Callable[[], bytes]) -> None:
        """For slow work, such as compiling."""

        def work() -> None:
            try:
                self.replies.succeed(op_id, make_reply())
            except Exception as error:
                self.replies.fail(op_id, as_status(error))
            if self.closed:
                self.programs.clear()
                self.plugins.clear()

        self._helpers.submit(work)

    def steps_per_second(self) -> float:
        return self._rate.sample(self.dispatcher.steps)

    def progress(self) -> dict[str, tuple[float, int, int]]:
        uploading = self.host_buffers.uploading
        meters = {"compile": self.compiling, "upload": uploading, "download": self.downloading}
        return {kind: reading for kind, meter in meters.items() if (reading := meter.reading())}

    def end(self, reason: str) -> None:
        self.ending = reason
        for callback in self.on_close.copy():  # First, as the watching call shows the reason.
            callback()
        self.hang_up()

    def bytes_held(self) -> int:
        return self.arrays.bytes_held().total() + self.host_buffers.bytes_held()

    def close(self) -> None:
        """Frees everything. Call `run` afterwards, to fail the work that is still queued."""
        self.closed = True
        self.dispatcher.close()
        self.callbacks.close()
        self.host_buffers.close()
        self._helpers.shutdown(wait=False, cancel_futures=True)
        self.arrays.clear()
        self.programs.clear()
        while self.plugins:
            self.plugins.popitem()[1].on_destruct()
        self.completions.clear()
        self.overtaking.clear()
        del self.host.sessions[self.id]
        for callback in self.on_close.copy():
            callback()
