"""One client's state. It has no transport: a request goes in, and its reply comes out now or later.

One thread at a time calls `requests.handle`, which never waits, and then `run`, which may.
"""

import concurrent.futures
import dataclasses
import itertools
import secrets
import time
import weakref
from collections.abc import Callable

from pathways_plugin.errors import Code, StatusError, as_status
from pathways_plugin.runtime.arrays import Array
from pathways_plugin.runtime.machine import Machine
from pathways_plugin.runtime.program import Program
from pathways_plugin.runtime.stream import BACKLOG_LIMIT, Stream
from pathways_plugin.server.array_table import ArrayTable
from pathways_plugin.server.callback_channel import CallbackChannel
from pathways_plugin.server.host_buffers import UPLOAD_PATIENCE_SECONDS, HostBuffers
from pathways_plugin.server.lane import Lane
from pathways_plugin.server.plugins import Plugin, Snapshot
from pathways_plugin.server.replies import Replies, Send
from pathways_plugin.wire.arrays import SpecReader

# Handles from here on are ours to give out. The first names a future that is always ready,
# which the client asks after following each delete and each compile.
READY_FUTURE, _FIRST_HANDLE = 2**48, 2**48 + 1

_COMPILING_THREADS = 8


@dataclasses.dataclass(frozen=True)
class Limits:
    backlog: int = BACKLOG_LIMIT
    upload_patience: float = UPLOAD_PATIENCE_SECONDS


class Host:
    """What all sessions share."""

    def __init__(
        self,
        machine: Machine,
        limits: Limits,
        allows_python: bool = False,
        is_private: bool = False,
    ) -> None:
        self.allows_python = allows_python
        self.is_private = is_private
        self.machine = machine
        self.limits = limits
        self.specs = SpecReader(machine.platform.all_devices)
        self.sessions: dict[int, Session] = {}
        self.session_numbers = itertools.count(1)

    def session(self, session_id: int | bytes) -> "Session":
        """The id comes as a number in a message, or as digits in a header."""
        try:
            return self.sessions[int(session_id)]
        except (KeyError, ValueError):
            raise StatusError(Code.FAILED_PRECONDITION, "There is no such session.") from None

    def memory_stats(self, device: int) -> dict[str, int]:
        """The platform's own figures, or else our accounts of the arrays that sessions hold."""
        if stats := self.machine.memory_stats(device):
            return stats
        place = device, self.machine.platform.all_devices[device].memory_kinds[0]
        in_use = sum(s.arrays.bytes_held()[place] for s in self.sessions.copy().values())
        return {"bytes_in_use": in_use, "bytes_limit": self.machine.host_memory_bytes()}


class Session:
    def __init__(self, host: Host, send: Send) -> None:
        # Host-buffer calls carry nothing but the id, so it is a secret. People see the number.
        self.id = secrets.randbits(62) + 1
        self.number = next(host.session_numbers)
        self.started = time.monotonic()
        self.host = host
        self.replies = Replies(send)
        self.stream = Stream(host.machine, host.limits.backlog)
        self.run = self.stream.jobs.run
        self.arrays = ArrayTable()
        self.programs: dict[int, Program] = {}
        self.plugins: dict[int, Plugin] = {}
        self.completions: dict[int, list[Array] | StatusError] = {}
        self.host_buffers = HostBuffers(self.stream.jobs, host.limits.upload_patience)
        self.callbacks = CallbackChannel(self.stream.jobs.make_room)
        self.snapshots: weakref.WeakValueDictionary[int, Snapshot] = weakref.WeakValueDictionary()
        self.is_tracing = False  # Through a plugin program.
        self.lanes: dict[int, Lane] = {}
        self._handles = itertools.count(_FIRST_HANDLE)
        self._helpers = concurrent.futures.ThreadPoolExecutor(_COMPILING_THREADS, "compile")
        self.closed = False
        self.on_close: set[Callable[[], None]] = set()
        host.sessions[self.id] = self

    def new_handles(self, count: int) -> list[int]:
        return list(itertools.islice(self._handles, count))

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

    def bytes_held(self) -> int:
        return self.arrays.bytes_held().total() + self.host_buffers.bytes_held()

    def close(self) -> None:
        """Frees everything. Call `run` afterwards, to fail the work that is still queued."""
        self.closed = True
        self.stream.close()
        self.callbacks.close()
        self.host_buffers.close()
        self._helpers.shutdown(wait=False, cancel_futures=True)
        self.arrays.clear()
        self.programs.clear()
        while self.plugins:
            self.plugins.popitem()[1].on_destruct()
        self.completions.clear()
        del self.host.sessions[self.id]
        for callback in self.on_close.copy():
            callback()
