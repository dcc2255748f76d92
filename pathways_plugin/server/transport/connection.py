"""One socket: read a batch, let the handlers take it in, run the work that it brought, answer.

The thread that reads also runs the work, because a hop to another thread costs more than a small
program does. XLA may keep that thread for any length of time, and does not say so beforehand. So
while it works, the thread puts down a baton; if it stays away, the watchdog starts a new thread
that picks the baton up and goes on reading, and the old one ends when its work does.

libnghttp2 does the framing and header compression, and limits what a peer can make us buffer.
"""

import contextlib
import select
import socket
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import ngh2
from absl import logging

from pathways_plugin.errors import StatusError, as_status, invalid
from pathways_plugin.server.transport.call import Call, Handler, Headers
from pathways_plugin.server.transport.tls import TlsSocket
from pathways_plugin.server.transport.watchdog import Watchdog
from pathways_plugin.wire import messages

Router = Callable[[Call], Handler]
Parts = Iterator[tuple[bytes, bytes | memoryview]]

_READ_BYTES = 2**18
# How far a peer may send ahead of what a handler has accepted, for one call and for all together.
_CALL_WINDOW, _CONNECTION_WINDOW = 2**20, 2**30
_ACKNOWLEDGE_BYTES = 2**16
_MAX_CALLS = 1024  # jaxlib's client keeps at most 128 transfers going.
_MAX_UNREAD_REPLY_BYTES = 2**22
# Replies that nobody waits for go out when this many have gathered, or after a quiet moment.
_LAZY_REPLIES, _LAZY_MILLISECONDS = 256, 2

_RESPONSE_HEADERS = [(b":status", b"200"), (b"content-type", b"application/grpc")]
_SETTINGS = {
    ngh2.Setting.INITIAL_WINDOW_SIZE: _CALL_WINDOW,
    ngh2.Setting.MAX_FRAME_SIZE: _READ_BYTES,
    ngh2.Setting.MAX_CONCURRENT_STREAMS: _MAX_CALLS,
}


class Connection:
    def __init__(self, sock: socket.socket | TlsSocket, route: Router, watchdog: Watchdog) -> None:
        self._socket = sock
        self._route = route
        self._watchdog = watchdog
        self._lock = threading.Lock()  # Guards _h2, and keeps its output in order on the socket.
        self._room = threading.Condition(self._lock)  # Signalled when queued data may have left.
        self._h2 = ngh2.Connection(ngh2.Role.SERVER, ngh2.Configuration(auto_window_update=False))
        self._h2.initiate_connection(_SETTINGS)
        self._h2.set_local_window_size(_CONNECTION_WINDOW)
        self._buffer = memoryview(bytearray(_READ_BYTES))
        self._readable = select.poll()
        self._readable.register(sock, select.POLLIN)
        self._calls: dict[int, Call] = {}
        self._lazy: Call | None = None
        self._downloads: dict[Call, Parts] = {}
        self._not_reading_replies: set[Call] = set()
        self._work: set[Callable[[], None]] = set()
        self.after_batch = self._work.add  # For work that may block.
        self.baton: list[None] = []
        self.stranger_since: float | None = time.monotonic()

    def admit(self) -> None:
        """The peer has shown a credential."""
        self.stranger_since = None

    def start_reader(self) -> None:
        threading.Thread(target=self._serve, name="connection", daemon=True).start()

    def relieve(self, baton: list[None]) -> None:
        """The new thread takes the baton itself, so nothing is lost if it cannot start."""

        def take_over() -> None:
            if _take(baton):
                self._serve()

        threading.Thread(target=take_over, name="connection", daemon=True).start()

    def shut_down(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def _serve(self) -> None:
        try:
            self._write()
            while self._read():
                if self._work and not self._do_work():
                    return
        except (OSError, ngh2.NGH2Error) as error:
            logging.vlog(1, "A connection ended: %r", error)
        except Exception:
            logging.exception("Dropping a connection after an error of ours.")
        self._close()

    def _read(self) -> bool:
        while self._downloads and self._advance_downloads() and not self._readable.poll(0):
            pass
        lazy = self._lazy
        if lazy and (
            len(lazy.unsent) >= _LAZY_REPLIES or not self._readable.poll(_LAZY_MILLISECONDS)
        ):
            self.flush(lazy)
        size = self._socket.recv_into(self._buffer)
        with self._lock:
            self._h2.receive_data(self._buffer[:size])
            events = self._h2.events()
        needs_write = False
        for event in events:
            if type(event) is ngh2.DataReceived:
                self._on_data(event)
            elif type(event) is ngh2.ConnectionClosed:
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
        self.baton = baton = [None]
        self._watchdog.wake()
        for run in work:
            run()
        return _take(baton)

    def _on_event(self, event: Any) -> None:
        kind = type(event)
        if kind is ngh2.RequestReceived:
            self._calls[event.stream_id] = call = Call(self, event.stream_id, event.headers)
            try:
                call.handler = self._route(call)
                if event.end_stream:
                    call.handler.on_end()
            except Exception as error:
                self._fail(call, error)
        elif kind is ngh2.StreamClosed and event.stream_id in self._calls:
            call = self._calls.pop(event.stream_id)
            call.finished = True
            self._release(call)
            self._acknowledge(call)
        elif kind is ngh2.WindowUpdated and self._not_reading_replies:
            self._write()
            for call in self._not_reading_replies.copy():
                self._not_reading_replies.discard(call)
                self._acknowledge(call)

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
        if isinstance(error, messages.DecodeError):
            error = invalid(f"A message to {call.method} does not parse: {error}")
        elif not isinstance(error, StatusError):
            logging.exception("A call to %r failed.", call.method)
        call.finish(as_status(error))
        self._release(call)

    def _release(self, call: Call) -> None:
        self._downloads.pop(call, None)
        handler, call.handler = call.handler, None
        if handler:
            handler.on_close()

    def _acknowledge(self, call: Call) -> None:
        with self._lock, _peer_may_be_gone:
            if not call.finished and self._h2.queued_body_size(call.id) > _MAX_UNREAD_REPLY_BYTES:
                self._not_reading_replies.add(call)
                return
            amount, call.unacknowledged, call.awaits_room = call.unacknowledged, 0, False
            if amount:
                self._h2.acknowledge_received_data(amount, call.id)
                self._write_locked()

    def widen(self, call: Call, window: int) -> None:
        """Lets the peer send further ahead on this call."""
        if window > _CALL_WINDOW:
            with self._lock, _peer_may_be_gone:
                self._h2.set_local_window_size(window, stream_id=call.id)

    def flush_soon(self, call: Call) -> None:
        """Only for the reading thread."""
        if self._lazy is not call:
            if self._lazy:
                self.flush(self._lazy)
            self._lazy = call

    def flush(self, call: Call, trailers: Headers | None = None) -> None:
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
            with self._lock, _peer_may_be_gone:
                while index and not call.finished and self._h2.queued_body_size(call.id):
                    self._room.wait()
                if call.finished:
                    return
                self._queue(call, prefix)
                self._queue(call, data)
                self._write_locked()

    def stream_out(self, call: Call, parts: Parts) -> None:
        self._downloads[call] = parts

    def _advance_downloads(self) -> bool:
        """Sends one part of each download that has room. False if none had."""
        progress = False
        for call, parts in list(self._downloads.items()):
            with self._lock, _peer_may_be_gone:
                if self._h2.queued_body_size(call.id):
                    continue
                if part := next(parts, None):
                    progress = True
                    self._queue(call, part[0])
                    self._queue(call, part[1])
                    self._write_locked()
                    continue
            del self._downloads[call]
            call.finish()
        return progress

    def _queue(self, call: Call, data: bytes | memoryview) -> None:
        if not call.responded:
            call.responded = True
            self._h2.send_response(call.id, _RESPONSE_HEADERS)
        if data:
            self._h2.send_data(call.id, data)

    def _write(self) -> None:
        with self._lock:
            self._write_locked()
            self._room.notify_all()

    def _write_locked(self) -> None:
        if data := self._h2.data_to_send():
            self._socket.sendall(data)

    def _close(self) -> None:
        self._watchdog.forget(self)
        self.shut_down()
        with self._lock:
            self._socket.close()
            for call in self._calls.values():
                call.finished = True
            self._room.notify_all()
        for call in self._calls.values():
            self._release(call)
        self._calls.clear()
        self._lazy = None
        while self._work:
            self._work.pop()()


def _take(baton: list[None]) -> bool:
    """Of two threads that try at once, exactly one succeeds."""
    try:
        baton.pop()
    except IndexError:
        return False
    return True


# A writer that finds the call or the connection gone leaves the cleaning up to the reader.
_peer_may_be_gone = contextlib.suppress(OSError, ngh2.NGH2Error)
_NOBODY = Handler()
