"""Calls to a server from the user's process and from device processes, which both run users' code.

They cannot use grpcio. With a call open it prints a message at each fork, as of a data loader, and
leaves itself unusable in the child. It also puts two threads between a caller and its answer.
"""

import collections
import contextlib
import select
import socket
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any

from pathways_plugin.common import credentials, socket_folder, threads
from pathways_plugin.common.address import Endpoint, UnixAddress
from pathways_plugin.common.errors import Code, StatusError
from pathways_plugin.rpc import framing, http2, sockets

_WINDOW_BYTES = 2**26
_READ_BYTES = 2**18
_ATTACH_SECONDS = 30.0


def call(server: Endpoint, method: str, request: bytes, timeout: float) -> bytes:
    with contextlib.closing(Stream(server, method, {}, timeout)) as stream:
        stream.send(request, last=True)
        return bytes(stream.receive(timeout))


class Stream:
    """One call on a connection of its own, for one thread at a time."""

    def __init__(
        self,
        server: Endpoint,
        method: str,
        metadata: Mapping[str, str],
        timeout: float = _ATTACH_SECONDS,
        chunked: bool = False,
    ) -> None:
        """With `chunked`, `receive` gives the data of HostBufferChunks piece by piece."""
        if server.is_private and isinstance(server.address, UnixAddress):
            socket_folder.wait_for(server.address.path)
        self.socket = sockets.reach(server, timeout)
        self.socket.settimeout(None)
        self._h2 = http2.client(_WINDOW_BYTES, _READ_BYTES)
        metadata = {**metadata, **credentials.as_headers(server.token)}
        self._id = self._h2.send_request(http2.request_headers(method, metadata))
        self._messages: collections.deque[Any] = collections.deque()
        self._reader = (
            framing.ChunkReader(self._messages.append)
            if chunked
            else framing.MessageReader(self._messages.append, framing.MAX_MESSAGE_BYTES)
        )
        self._buffer = memoryview(bytearray(_READ_BYTES))
        self._ending: StatusError | None = None
        self._lock = threading.RLock()  # Guards _h2.
        self._has_output = threading.Condition(self._lock)  # For a `SharedStream`'s writer.
        self._write()

    def send(self, message: bytes, last: bool = False) -> None:
        self._queue(message, last)
        while not self._ending and self._h2.queued_body_size(self._id):
            self._read()  # Until the server lets us send the rest.
        self._raise_if_ended()

    def receive(self, timeout: float | None = None) -> Any:
        deadline = timeout and time.monotonic() + timeout
        while not self._messages:
            self._raise_if_ended()
            if deadline and not self._is_readable_by(deadline):
                raise StatusError(Code.DEADLINE_EXCEEDED, f"no answer in {timeout:g} s")
            self._read()
        return self._messages.popleft()

    def receive_all(self) -> list[Any]:
        """Every message that has come, and at least one."""
        messages = [self.receive(), *self._messages]
        self._messages.clear()
        return messages

    def close(self) -> None:
        self._end(Code.CANCELLED, "the call was closed")
        self.socket.close()

    def _raise_if_ended(self) -> None:
        if self._ending:
            raise StatusError(self._ending.code, self._ending.message)

    def _queue(self, message: bytes, last: bool) -> None:
        with self._lock, contextlib.suppress(http2.Error):  # `receive` reports it.
            self._h2.send_data(self._id, framing.prefix(len(message)) + message, end_stream=last)
            self._write()

    def _write(self) -> None:
        try:
            self.socket.sendall(self._h2.data_to_send(_WINDOW_BYTES))
        except (OSError, http2.Error) as error:
            self._fail(error)

    def _read(self) -> None:
        try:
            self._take_in(self._buffer[: self.socket.recv_into(self._buffer)])
        except (OSError, http2.Error) as error:
            self._fail(error)

    def _fail(self, error: Exception) -> None:
        self._end(Code.UNAVAILABLE, f"the connection failed ({error})")
        # The program's signal handler may raise an OSError while we wait, and that is the
        # program's to catch. The socket's own errors come from no deeper Python frame.
        if isinstance(error, OSError) and error.__traceback__ and error.__traceback__.tb_next:
            raise error

    def _is_readable_by(self, deadline: float) -> bool:
        readable, seconds = select.poll(), deadline - time.monotonic()
        readable.register(self.socket, select.POLLIN)
        return seconds > 0 and bool(readable.poll(seconds * 1000))

    def _take_in(self, data: memoryview) -> None:
        with self._lock:
            self._h2.receive_data(data)
            events = self._h2.events()
        for event in events:
            self._on_event(event)
        with self._lock:
            if self._h2.want_write:  # Such as more flow-control credit.
                self._write()
        if not data:
            self._end(Code.UNAVAILABLE, "the server closed the connection")

    def _on_event(self, event: Any) -> None:
        if isinstance(event, http2.DataReceived):
            self._reader.feed(event.data)
        elif isinstance(event, http2.ResponseReceived | http2.TrailersReceived):
            self._ending = self._ending or http2.ending_in(event.headers)
        elif isinstance(event, http2.ConnectionClosed):
            self._end(Code.UNAVAILABLE, "it does not speak HTTP/2")
        elif isinstance(event, http2.StreamClosed):
            self._end(Code.UNAVAILABLE, "it reset the call")

    def _end(self, code: Code, message: str) -> None:
        self._ending = self._ending or StatusError(code, message)


class SharedStream(Stream):
    """Any thread may send, while one at a time receives."""

    def __init__(self, server: Endpoint, method: str, metadata: Mapping[str, str]) -> None:
        super().__init__(server, method, metadata)
        self._waiting_for_sent: list[Callable[[], None]] = []
        self._is_writing = True  # Whether the writer's thread is awake.
        # A thread of its own, because a reader that blocked in writing would stall both ends.
        self._writer = threads.start("pathways-rpc", self._keep_writing, on_failure=self.cancel)

    def send(self, message: bytes | memoryview, last: bool = False) -> None:
        """Does nothing once the call has ended, which `receive` reports."""
        with self._lock, contextlib.suppress(OSError, http2.Error):
            is_small = len(message) <= sockets.SMALL_WRITE_BYTES and not self._h2.want_write
            is_quick = is_small and not self._is_writing and not self._h2.queued_body_size(self._id)
            self._h2.send_data(self._id, framing.prefix(len(message)) + message, end_stream=last)
            if is_quick and sockets.has_room(self.socket):  # Waking the writer would take longer.
                self.socket.sendall(self._h2.data_to_send(_WINDOW_BYTES))
            else:
                self._write()

    def finish_sending(self) -> None:
        with self._lock, contextlib.suppress(http2.Error):
            self._h2.send_data(self._id, b"", end_stream=True)
            self._write()

    def when_all_is_sent(self, callback: Callable[[], None]) -> None:
        with self._lock:
            self._waiting_for_sent.append(callback)
            self._write()

    def close(self) -> None:
        self._end(Code.CANCELLED, "the call was closed")
        self._write()
        self.cancel()
        self._writer.join()
        self.socket.close()

    def cancel(self) -> None:
        """Makes `receive` raise, on whichever thread is in it."""
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def _write(self) -> None:
        with self._lock:
            self._has_output.notify()

    def _keep_writing(self) -> None:
        with contextlib.suppress(OSError, http2.Error):
            while not self._ending:
                with self._lock:
                    data = self._h2.data_to_send(_WINDOW_BYTES)
                    callbacks: list[Callable[[], None]] = []
                    if self._waiting_for_sent and not self._h2.queued_body_size(self._id):
                        callbacks, self._waiting_for_sent = self._waiting_for_sent, []
                    if not (data or callbacks or self._ending):
                        self._is_writing = False
                        self._has_output.wait()
                        self._is_writing = True
                if data:
                    self.socket.sendall(data)
                for callback in callbacks:
                    callback()
