"""One client's state. It has no transport: a request goes in, and its reply comes out now or later.

One thread at a time calls `requests.handle`, which never waits, and then `run`, which may.
"""

import collections
import itertools
import pathlib
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from pathways_plugin.callbacks.server import CallbackChannel
from pathways_plugin.common import threads
from pathways_plugin.common.credentials import ADMIN, Caller
from pathways_plugin.common.errors import Code, StatusError, as_status
from pathways_plugin.common.users import Users, revoked
from pathways_plugin.protocol import extensions
from pathways_plugin.rpc.connection import Link
from pathways_plugin.runs.server import Runs
from pathways_plugin.runtime.dispatcher import Array, Dispatcher
from pathways_plugin.runtime.fair_share import Share
from pathways_plugin.runtime.interface import Executable
from pathways_plugin.server.activity import Identity, Meter, Rate
from pathways_plugin.server.allotment import Allotments, Tenant
from pathways_plugin.server.array_table import ArrayTable
from pathways_plugin.server.early_replies import EarlyReplies, RecentPrograms
from pathways_plugin.server.limits import Limits
from pathways_plugin.server.plugins import PluginProgram
from pathways_plugin.server.replies import Replies, Send
from pathways_plugin.transfers.host_buffers import HostBuffers
from pathways_plugin.transfers.upload_cache import UploadCaches

T = TypeVar("T")

# The client numbers its handles from 1, and we number ours from here. The first is a future that
# is always ready: the client wants one to wait for after each delete and each compile.
READY_FUTURE, _FIRST_HANDLE = 2**48, 2**48 + 1

_COMPILING_THREADS = 8


class Server:
    """What all sessions share."""

    def __init__(
        self,
        allotments: Allotments,
        limits: Limits,
        allows_python: bool = False,
        is_private: bool = False,
        users: Users | None = None,
        recent_programs: RecentPrograms | None = None,
        upload_caches: UploadCaches | None = None,
    ) -> None:
        self.upload_caches = upload_caches or UploadCaches(None, 0, is_users_own=False)
        self.recent_programs = recent_programs or RecentPrograms()
        self.users = users or Users()
        self.allows_python = allows_python
        self.is_private = is_private
        self.allotments = allotments
        self.limits = limits
        self.sessions: dict[int, Session] = {}
        self.session_numbers: Iterator[int] = itertools.count(1)
        self.own_socket: pathlib.Path | None = None  # Set if it is a user's own, on an ssh:// host.
        self.runs: Runs | None = None  # An embedded server has none.
        self.admission_lock = threading.Lock()  # Held from `check_room` until the session exists.
        self.is_draining = False
        self.on_health: set[Callable[[], None]] = set()
        self.on_session: set[Callable[[Session], None]] = set()  # Before it has run anything.

    @property
    def is_starting(self) -> bool:
        return not self.allotments.platform.devices

    def check_room(self) -> None:
        """Raises if a new session would be refused."""
        if self.is_starting:
            workers = self.allotments.workers()
            joined = sum(worker["state"] != "absent" for worker in workers)
            raise StatusError(Code.ABORTED, f"{joined} of its {len(workers)} workers have joined")
        if self.is_draining:
            raise StatusError(Code.UNAVAILABLE, extensions.DRAINING)
        if (count := len(self.sessions)) >= self.limits.max_sessions:
            advice = "Wait, end one with `pathways kill`"
            raise self.limits.refusal("max_sessions", f"{count} sessions are open", advice)

    def drain(self) -> None:
        """Lets no more sessions in."""
        self.is_draining = True
        if self.runs:  # So that they save while their sessions last.
            self.runs.stop_all()
        self.report_health()

    def report_health(self) -> None:
        for callback in self.on_health.copy():
            callback()

    def session(self, session_id: int | bytes) -> "Session":
        """The id comes as a number in a message, or as digits in a header."""
        try:
            session = self.sessions[int(session_id)]
        except (KeyError, ValueError):
            raise StatusError(Code.UNAUTHENTICATED, "There is no such session.") from None
        if self.users.is_revoked(session.caller):  # It is still ending.
            raise StatusError(Code.UNAVAILABLE, revoked(session.caller))
        return session


class Session:
    def __init__(
        self,
        server: Server,
        send: Send,
        identity: Identity,
        link: Link | None = None,
        caller: Caller = ADMIN,
        ticket: str = "",
        hang_up: Callable[[str], None] | None = None,
    ) -> None:
        # The id is a secret, as it is the only credential in jaxlib's transfer calls. Logs and
        # `pathways status` show the number instead.
        self.id = secrets.randbits(62) + 1
        self.number = next(server.session_numbers)
        self.started = time.monotonic()
        self.server = server
        self.replies = Replies(send)
        self.early_replies: EarlyReplies | None = None
        self.upload_cache_limit, self.has_block_stream = 0, False
        self.requests_ahead = collections.deque[bytes]()  # Large ones, from the block stream.
        self.identity, self.caller, self._link = identity, caller, link
        limits = server.limits
        self.arrays = ArrayTable(limits)
        self._tenant = Tenant(self.number, identity, caller, self.arrays, self.end)
        self.ending = extensions.ENDED_BY_CLIENT  # Why it has ended, for its client.
        self.on_close: set[Callable[[], None]] = set()
        self._hang_up = hang_up or (lambda reason: self.close())
        self.allotment = server.allotments.admit(self._tenant, ticket)
        admit = self.arrays.admit if limits.session_memory else None
        self.dispatcher = Dispatcher(
            self.allotment.runtime.new_driver(self.fail),
            limits.max_queued_steps,
            Share(
                self.allotment.runtime.scheduler, identity.share or 1.0, self.allotment.server_id
            ),
            admit,
        )
        self.run = self.dispatcher.queue.run
        self.programs: dict[int, Executable] = {}
        self.plugin_programs: dict[int, PluginProgram] = {}
        # By status handle, until the client asks whether that execution has ended.
        self.completions: dict[int, list[Array] | StatusError] = {}
        # For each unfinished program that may call back, by its status handle: the client's thread,
        # and the number of the program's devices.
        self.calling_back: dict[int, tuple[int, int]] = {}
        # The handles in `calling_back` that another client thread's program waits behind.
        self.holding_up: set[int] = set()
        # By the client's thread: the completion of its last program that skipped the order.
        self.overtaking: dict[int, Array] = {}
        self.host_buffers = HostBuffers(
            self.dispatcher.queue, limits, self.fail, lambda: self.detached_seconds is not None
        )
        self.compiling, self._rate = Meter(), Rate()
        self.callbacks = CallbackChannel(
            self.dispatcher.queue.make_room,
            limits.max_transfer_size,
            self._callback_limit,
            lambda: not self.holding_up.isdisjoint(self.calling_back.copy()),
        )
        self._features: dict[type, Any] = {}
        self._handles = itertools.count(_FIRST_HANDLE)
        self._compilers = threads.Pool("compile", _COMPILING_THREADS, self.fail)
        self.closed = False
        server.sessions[self.id] = self
        for callback in server.on_session.copy():
            callback(self)
        if link:
            link.session_began(self.number)

    @property
    def detached_seconds(self) -> float | None:
        """For how long its link has been down. None if it is up, or there is none."""
        return self._link.detached_seconds if self._link else None

    def new_handles(self, count: int) -> list[int]:
        return list(itertools.islice(self._handles, count))

    def state(self, kind: type[T]) -> T:
        """The session's one instance of a feature's own class, which is made on first use."""
        if kind not in self._features:
            self._features.setdefault(kind, kind())  # Another thread may have come first.
        return self._features[kind]  # type: ignore[no-any-return]

    def reply_later(self, op_id: int, make_reply: Callable[[], bytes]) -> None:
        """Makes the reply on another thread, for slow work such as compiling."""

        def work() -> None:
            try:
                self.replies.succeed(op_id, make_reply())
            except Exception as error:
                self.replies.fail(op_id, as_status(error))
            if self.closed:  # It closed meanwhile, so drop what was just compiled.
                self.programs.clear()
                self.plugin_programs.clear()

        if not self.closed:
            self._compilers.submit(work)

    def steps_per_second(self) -> float:
        return self._rate.sample(self.dispatcher.steps)

    def progress(self) -> dict[str, float]:
        uploading = self.host_buffers.uploading
        return {
            extensions.COMPILING_KEY: self.compiling.seconds(),
            extensions.UPLOADING_KEY: uploading.seconds(),
            extensions.UPLOADED_KEY: uploading.done,
        }

    def note_waiter(self, thread: int) -> None:
        """That thread of the client's has sent work which waits for the programs before it."""
        callers = self.calling_back.copy()
        self.holding_up = {
            handle
            for handle, (caller, _) in callers.items()
            if caller != thread or handle in self.holding_up
        }

    def _callback_limit(self) -> tuple[str, float] | None:
        """The flag that limits how long a callback may hold the devices now, and its value."""
        if self.dispatcher.keeps_others_waiting():
            return "--callback-timeout", self.server.limits.callback_timeout
        if self.allotment.is_wanted:
            return "--idle-timeout", self.server.limits.idle_timeout
        return None

    def fail(self) -> None:
        """For when a thread that works for this session has died."""
        self.end("The server ended this session after an error of its own. See its log.")

    def end(self, reason: str) -> None:
        """Ends the session from the server's side. Any thread may call it."""
        if self.ending != extensions.ENDED_BY_CLIENT:
            return
        self.ending = reason
        if self._link:
            self._link.session_ended(reason)
        for callback in self.on_close.copy():  # First, so that the Watch call shows the reason.
            callback()
        self._hang_up(reason)

    def bytes_held(self) -> int:
        return self.arrays.bytes_held().total() + self.host_buffers.bytes_held()

    def close(self) -> None:
        """Frees everything. Call `run` afterwards, to fail the work that is still queued."""
        self.closed = True
        self.dispatcher.close()
        self.callbacks.close()
        self.host_buffers.close()
        self._compilers.close(drop_queued=True)
        self.arrays.clear()
        self.programs.clear()
        while self.plugin_programs:
            self.plugin_programs.popitem()[1].on_destruct()
        self.completions.clear()
        self.overtaking.clear()
        self.server.allotments.release(self.allotment, self._tenant)
        del self.server.sessions[self.id]
        if self._link:
            self._link.session_ended(self.ending)
        for callback in self.on_close.copy():
            callback()
