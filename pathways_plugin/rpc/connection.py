"""The server's end of one connection: its calls, their handlers, and the thread that reads it.

That thread reads a batch of requests, lets the handlers take them in, and then runs the work that
they queued. watchdog.py replaces it if that takes long.

No thread waits for the peer while it holds the lock. A sender writes what the socket takes at once,
and leaves the rest to a writer thread, which lasts until the peer has caught up. What is sent
meanwhile stays in HTTP/2's queue. Senders bound that queue: requests stop coming while replies go
unread, and `send_framed` waits between its parts.
"""

import base64
import contextlib
import select
import socket
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any, Protocol

from google.protobuf.message import DecodeError

from pathways_plugin.common import credentials, threads
from pathways_plugin.common.errors import StatusError, as_status, invalid
from pathways_plugin.common.logs import logger
from pathways_plugin.rpc import framing, http2, poller
from pathways_plugin.rpc.tls import TlsSocket
from pathways_plugin.rpc.watchdog import Reader, Watchdog

_READ_BYTES = 2**18
# Flow control: how far a peer may send ahead of what handlers have accepted.
_CALL_WINDOW, _CONNECTION_WINDOW = 2**20, 2**30
BULK_WINDOW = 2**26  # The window of calls that carry arrays: 3 GB/s over a 20 ms round trip.
_ACKNOWLEDGE_BYTES = 2**16
_MAX_CALLS = 1024  # jaxlib's client keeps at most 128 transfers going.
_MAX_UNREAD_REPLY_BYTES = 2**22
# Replies that nobody waits for go out when this many have gathered, or after a quiet moment.
_LAZY_REPLIES, _LAZY_MILLISECONDS = 256, 2
_ABORT_SECONDS = 2.0


class Handler:
    """Its methods run on the connection's thread and must not wait. They may raise StatusError."""

    def on_data(self, data: bytes) -> None:
        raise NotImplementedError

    def on_end(self) -> None:
        """The peer has sent everything."""

    def on_close(self) -> None:
        """The call is over, however it ended. This comes exactly once."""

    def when_ready_for_more(self, callback: Callable[[], None]) -> None:
        """The peer's sending stalls until `callback` is called, from any thread."""
        callback()


class Call:
    """One gRPC call. Any thread may send, and only `send_framed` ever waits for the peer. Once the
    call is over, sending does nothing."""

    def __init__(self, connection: "Connection", stream_id: int, headers: http2.Headers) -> None:
        self.connection = connection
        self.id = stream_id
        self._headers = dict(headers)
        self.method = self._headers.get(b":path", b"").decode(errors="replace")
        self.caller = credentials.NOBODY  # The router sets it, if the call has a token.
        self.handler: Handler | None = None
        self.unsent: list[bytes] = []
        self.responded = False
        self.finished = False
        self.unacknowledged = 0
        self.awaits_room = False

    @property
    def who(self) -> str:
        """The caller and its address, for the log."""
        return f"{self.caller} from {self.connection.peer}"

    def header(self, name: str, required: bool = True) -> bytes:
        value = self._headers.get(name.encode(), None if required else b"")
        if value is None:
            raise invalid(f"{self.method} needs the header {name}.")
        try:
            return base64.b64decode(value + b"==") if name.endswith("-bin") else value
        except ValueError:
            raise invalid(f"The header {name} is not base64.") from None

    def metadata(self) -> dict[str, str]:
        """The caller's own headers, as they came."""
        standard = b":", b"grpc-", b"content-type", b"te", b"user-agent"
        return {
            k.decode(): v.decode() for k, v in self._headers.items() if not k.startswith(standard)
        }

    def send(self, message: bytes, now: bool = True) -> None:
        """Without `now`, the message may wait a moment for others to travel with."""
        self.unsent.append(framing.prefix(len(message)) + message)
        if now:
            self.connection.flush(self)
        else:
            self.connection.flush_soon(self)

    def reply(self, message: bytes) -> None:
        """Sends the only or last message."""
        self.unsent.append(framing.prefix(len(message)) + message)
        self.finish()

    def send_framed(self, parts: Iterable[tuple[bytes, bytes | memoryview]]) -> None:
        """Sends each gRPC prefix with its data. It waits between parts while the peer is behind,
        so a thread that serves others may give it only one."""
        self.connection.send_parts(self, parts)

    def finish(self, error: StatusError | None = None) -> None:
        self.connection.flush(self, http2.trailers(error))

    def abort(self, error: StatusError, delay: float = 0) -> None:
        """Finishes after `delay`, and drops the connection if the peer does not take notice."""

        def drop() -> None:
            if self.handler:
                self.connection.shut_down()

        try:
            threads.call_later(delay, lambda: self.finish(error), drop)
            threads.call_later(_ABORT_SECONDS, drop, threads.carry_on)
        except RuntimeError:  # Out of threads. The caller may be one that the server needs.
            drop()


class Link(Protocol):
    """What a connection that is a channel of a link (link/far_end.py) knows of that link."""

    peer: str

    @property
    def detached_seconds(self) -> float | None: ...
    def session_began(self, number: int) -> None: ...
    def session_ended(self, reason: str) -> None: ...
    def show(self, output: bytes) -> None: ...


Router = Callable[[Call], Handler]
# Gets a new connection and its first bytes. If it gives True, it has taken the socket for itself.
Diverter = Callable[["Connection", bytes], bool]


def _new_state_machine() -> http2.StateMachine:
    return http2.server(_CALL_WINDOW, _CONNECTION_WINDOW, _READ_BYTES, _MAX_CALLS)


def preface() -> bytes:
    """What every connection starts by sending."""
    return _new_state_machine().data_to_send()


class Connection:
    def __init__(
        self, sock: socket.socket | TlsSocket, route: Router, watchdog: Watchdog | None = None
    ) -> None:
        """It needs a watchdog only if a handler uses `after_batch`."""
        self.socket = sock
        self.link: Link | None = None
        self.peer = ""  # Where it comes from, for the log. The listener sets it.
        self._route = route
        self._watchdog = watchdog
        self._lock = threading.Lock()  # Guards _h2, and keeps its output in order on the socket.
        self._room = threading.Condition(self._lock)  # Signalled when queued data may have left.
        self._h2 = _new_state_machine()
        self._send = (sock.socket if isinstance(sock, TlsSocket) else sock).send
        self._encrypt = sock.encrypt if isinstance(sock, TlsSocket) else None
        self._has_writer = False  # While a thread is in `_keep_writing`, no other writes.
        self._buffer = memoryview(bytearray(_READ_BYTES))
        self._readable = select.poll()
        self._readable.register(sock, select.POLLIN)
        self._calls: dict[int, Call] = {}
        self._lazy: Call | None = None  # The call that has replies waiting to be batched.
        self._not_reading_replies: set[Call] = set()
        self._work: set[Callable[[], None]] = set()
        self.after_batch = self._work.add  # Takes a handler's work that may block.
        self._reader = Reader(watchdog, self.serve, self._close)
        self.on_close: Callable[[], object] = lambda: None  # Also if a diverter takes the socket.
        if watchdog:
            watchdog.readers.add(self._reader)
        self._shares_reader = False
        self.unauthenticated_since: float | None = time.monotonic()

    @property
    def has_calls(self) -> bool:
        return bool(self._calls)

    def admit(self) -> None:
        """The peer has shown a credential."""
        self.unauthenticated_since = None

    def start_reader(self, divert: Diverter | None = None) -> threads.Thread:
        return threads.start("connection", self.serve, divert, on_failure=self._close)

    def shut_down(self) -> None:
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def serve(self, divert: Diverter | None = None) -> None:
        """Reads until the connection ends, or another thread takes over."""
        with _peer_may_be_gone:
            size = self.socket.recv_into(self._buffer) if divert else 0
            if divert and size and divert(self, bytes(self._buffer[:size])):
                self._leave_watchdog()
                return
            self._write()
            while self._take_in(size or self._read()):
                size = 0
                if self._work and not self._do_work():
                    return
                if self._shares_reader:
                    poller.shared().when_readable(self.socket, self._serve_once)
                    return
        self._close()

    def share_reader(self) -> None:
        """Gives up its own thread. TLS cannot, as it may hold bytes that no poll would show."""
        self._shares_reader = isinstance(self.socket, socket.socket)

    def _serve_once(self) -> None:
        is_open = False
        with _peer_may_be_gone:
            is_open = self._take_in(self._read())
        if not is_open:
            self._close()
            return
        work = list(self._work)
        self._work.clear()
        poller.shared().when_readable(self.socket, self._serve_once)  # First, as work may block.
        for run in work:
            run()

    def _read(self) -> int:
        lazy = self._lazy
        if lazy and (
            len(lazy.unsent) >= _LAZY_REPLIES or not self._readable.poll(_LAZY_MILLISECONDS)
        ):
            self.flush(lazy)
        return self.socket.recv_into(self._buffer)

    def _take_in(self, size: int) -> bool:
        with self._lock:
            self._h2.receive_data(self._buffer[:size])
            events = self._h2.events()
        needs_write = False
        for event in events:
            if type(event) is http2.DataReceived:
                self._on_data(event)
            elif type(event) is http2.ConnectionClosed:
                size = 0
            else:
                self._on_event(event)
                needs_write = True
        if needs_write or not events:  # HTTP/2's own answers: to pings, settings and violations.
            self._write()
        return size > 0

    def _do_work(self) -> bool:
        """False if another thread has taken over the reading."""
        work = list(self._work)
        self._work.clear()
        return self._reader.do(work)

    def _on_event(self, event: Any) -> None:
        kind = type(event)
        if kind is http2.RequestReceived:
            self._calls[event.stream_id] = call = Call(self, event.stream_id, event.headers)
            try:
                call.handler = self._route(call)
                if event.end_stream:
                    call.handler.on_end()
            except Exception as error:
                self._fail(call, error)
        elif kind is http2.StreamClosed and event.stream_id in self._calls:
            call = self._calls.pop(event.stream_id)
            call.finished = True
            self._release(call)
            self._acknowledge(call)
        elif kind is http2.WindowUpdated and self._not_reading_replies:
            self._write()
            self._acknowledge_again()

    def _on_data(self, event: Any) -> None:
        call, data = self._calls[event.stream_id], event.data
        with self._lock:
            call.unacknowledged += len(data)
        if handler := call.handler:
            try:
                handler.on_data(data)
                if event.end_stream:
                    handler.on_end()
            except Exception as error:
                self._fail(call, error)
        if call.unacknowledged >= _ACKNOWLEDGE_BYTES and not call.awaits_room:
            call.awaits_room = True
            (call.handler or _NOBODY).when_ready_for_more(lambda: self._acknowledge(call))

    def _fail(self, call: Call, error: Exception) -> None:
        if isinstance(error, DecodeError):
            error = invalid(f"A message to {call.method} does not parse: {error}")
        elif not isinstance(error, StatusError):
            logger.exception("a call to %r failed.", call.method)
        call.finish(as_status(error))
        self._release(call)

    def _release(self, call: Call) -> None:
        handler, call.handler = call.handler, None
        if handler:
            handler.on_close()

    def _acknowledge(self, call: Call) -> None:
        """Gives the peer credit to send more, unless it has stopped reading our replies."""
        with self._lock, _peer_may_be_gone:
            if not call.finished and self._h2.queued_body_size(call.id) > _MAX_UNREAD_REPLY_BYTES:
                self._not_reading_replies.add(call)
                return
            amount, call.unacknowledged, call.awaits_room = call.unacknowledged, 0, False
            if amount:
                self._h2.acknowledge_received_data(amount, call.id)
                self._write_locked()

    def _acknowledge_again(self) -> None:
        for call in self._not_reading_replies.copy():
            self._not_reading_replies.discard(call)
            self._acknowledge(call)

    def widen(self, call: Call, window: int) -> None:
        """Lets the peer send further ahead on this call."""
        if window > _CALL_WINDOW:
            with self._lock, _peer_may_be_gone:
                self._h2.set_local_window_size(window, stream_id=call.id)

    def flush_soon(self, call: Call) -> None:
        """Sends the call's messages with the next batch. Only the reading thread may call it."""
        if self._lazy is not call:
            if self._lazy:
                self.flush(self._lazy)
            self._lazy = call

    def flush(self, call: Call, trailers: http2.Headers | None = None) -> None:
        with self._lock, _peer_may_be_gone:
            if self._lazy is call:
                self._lazy = None
            unsent = call.unsent[:]
            del call.unsent[: len(unsent)]
            if call.finished:
                return
            self._queue(call, b"".join(unsent))
            if trailers:
                call.finished = True
                self._h2.send_trailers(call.id, trailers)
            self._write_locked()

    def send_parts(self, call: Call, parts: Iterable[tuple[bytes, bytes | memoryview]]) -> None:
        for index, (prefix, data) in enumerate(parts):
            rest = None
            with self._lock, _peer_may_be_gone:
                while index and not call.finished and self._is_behind(call):
                    self._room.wait()
                if call.finished:
                    return
                self._queue(call, prefix)
                self._queue(call, data)
                if index:
                    rest = self._write_what_fits()
                else:
                    self._write_locked()
            if rest:  # This thread may wait, so it saves starting a writer.
                self._keep_writing(rest)

    def _is_behind(self, call: Call) -> bool:
        return self._has_writer or self._h2.queued_body_size(call.id) > 0

    def _queue(self, call: Call, data: bytes | memoryview) -> None:
        if not call.responded:
            call.responded = True
            self._h2.send_response(call.id, http2.RESPONSE_HEADERS)
        if data:
            self._h2.send_data(call.id, data)

    def _write(self) -> None:
        with self._lock:
            self._write_locked()
            self._room.notify_all()

    def _write_locked(self) -> None:
        if rest := self._write_what_fits():
            try:
                threads.start("writer", self._keep_writing, rest, on_failure=self._stop_writing)
            except RuntimeError:  # Out of threads.
                self._has_writer = False
                self.shut_down()

    def _write_what_fits(self) -> memoryview | None:
        """Gives the rest, if there is any. The caller has to pass that to `_keep_writing`."""
        if self._has_writer or not (data := self._next_bytes()):
            return None
        try:
            size = self._send(data, socket.MSG_DONTWAIT)
        except BlockingIOError:
            size = 0
        self._has_writer = size < len(data)
        return memoryview(data)[size:] if self._has_writer else None

    def _next_bytes(self) -> bytes:
        data = self._h2.data_to_send()
        return self._encrypt(data) if data and self._encrypt else data

    def _keep_writing(self, rest: memoryview) -> None:
        """The one place that waits for the socket, and it does so without the lock."""
        try:
            while rest:
                while rest:
                    rest = rest[self._send(rest) :]
                with self._lock:
                    rest = memoryview(self._next_bytes())
                    self._has_writer = bool(rest)
                    self._room.notify_all()
                self._acknowledge_again()
        except (OSError, http2.Error):
            self._stop_writing()

    def _stop_writing(self) -> None:
        self.shut_down()
        with self._lock:
            self._has_writer = False
            self._room.notify_all()

    def _leave_watchdog(self) -> None:
        if self._watchdog:
            self._watchdog.readers.discard(self._reader)
        self.on_close()

    def _close(self) -> None:
        self._leave_watchdog()
        self.shut_down()
        with self._lock:
            # The writer has to end first, or it might write to the descriptor's next owner.
            self._room.wait_for(lambda: not self._has_writer)
            self.socket.close()
            for call in self._calls.values():
                call.finished = True
            self._room.notify_all()
        for call in self._calls.values():
            self._release(call)
        self._calls.clear()
        self._lazy = None
        self._buffer = memoryview(b"")  # It is large, and a closed call may be kept for long.
        while self._work:
            self._work.pop()()


# A writer that finds the call or the connection gone leaves the cleaning up to the reader.
_peer_may_be_gone = contextlib.suppress(OSError, http2.Error)
_NOBODY = Handler()
