"""Our own calls to a server from inside the user's process, beside those of jaxlib's client.

These do not use grpcio. With a call open, it prints a message at each fork of a data loader, and
leaves itself unusable in the child, where the program may want it.
"""

import collections
import contextlib
import select
import socket
import threading
import time
import urllib.parse
from collections.abc import Mapping
from typing import Any

import ngh2

from pathways_plugin.common import credentials, socket_folder
from pathways_plugin.common.address import Address, Endpoint, UnixAddress
from pathways_plugin.common.errors import Code, StatusError
from pathways_plugin.rpc import framing

_WINDOW_BYTES = 2**26
_READ_BYTES = 2**18
_ATTACH_SECONDS = 30.0


def open_socket(server: Address, timeout: float) -> socket.socket:
    if not isinstance(server, UnixAddress):
        sock = socket.create_connection((server.host, server.port), timeout)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return sock
    sock = socket.socket(socket.AF_UNIX)
    try:
        sock.settimeout(timeout)
        sock.connect(server.path)
    except OSError:
        sock.close()
        raise
    return sock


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
        try:
            if server.is_private and isinstance(server.address, UnixAddress):
                socket_folder.wait_for(server.address.path)
            self._socket = open_socket(server.address, timeout)
        except (OSError, UnicodeError) as error:
            raise StatusError(
                Code.UNAVAILABLE, f"cannot reach the server at {server}: {error}"
            ) from None
        self._socket.settimeout(None)
        self._h2 = ngh2.Connection(ngh2.Role.CLIENT)
        self._h2.initiate_connection({ngh2.Setting.INITIAL_WINDOW_SIZE: _WINDOW_BYTES})
        self._h2.set_local_window_size(_WINDOW_BYTES)
        headers = {":method": "POST", ":scheme": "http", ":path": method, ":authority": "pathways"}
        headers |= {"content-type": "application/grpc", "te": "trailers", **metadata}
        if server.token:
            headers[credentials.TOKEN_HEADER] = credentials.TOKEN_PREFIX + server.token
        self._id = self._h2.send_request([(k.encode(), v.encode()) for k, v in headers.items()])
        self._messages: collections.deque[Any] = collections.deque()
        self._reader = (
            framing.ChunkReader(self._messages.append)
            if chunked
            else framing.MessageReader(self._messages.append, framing.MAX_MESSAGE_BYTES)
        )
        self._buffer = memoryview(bytearray(_READ_BYTES))
        self._ending: StatusError | None = None
        self._lock = threading.Condition()  # Guards _h2.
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

    def close(self) -> None:
        self._end(Code.CANCELLED, "the call was closed")
        self._socket.close()

    def _raise_if_ended(self) -> None:
        if self._ending:
            raise StatusError(self._ending.code, self._ending.message)

    def _queue(self, message: bytes, last: bool) -> None:
        with self._lock, contextlib.suppress(ngh2.NGH2Error):  # Reading finds out why.
            self._h2.send_data(self._id, framing.prefix(len(message)) + message, end_stream=last)
            self._write()

    def _write(self) -> None:
        try:
            self._socket.sendall(self._h2.data_to_send(_WINDOW_BYTES))
        except (OSError, ngh2.NGH2Error) as error:
            self._fail(error)

    def _read(self) -> None:
        try:
            self._take_in(self._buffer[: self._socket.recv_into(self._buffer)])
        except (OSError, ngh2.NGH2Error) as error:
            self._fail(error)

    def _fail(self, error: Exception) -> None:
        self._end(Code.UNAVAILABLE, f"the connection failed ({error})")
        # The socket's own errors come from no deeper Python frame, and a signal handler's do.
        if isinstance(error, OSError) and error.__traceback__ and error.__traceback__.tb_next:
            raise error

    def _is_readable_by(self, deadline: float) -> bool:
        readable, seconds = select.poll(), deadline - time.monotonic()
        readable.register(self._socket, select.POLLIN)
        return seconds > 0 and bool(readable.poll(seconds * 1000))

    def _take_in(self, data: memoryview) -> None:
        with self._lock:
            self._h2.receive_data(data)
            events = self._h2.events()
        for event in events:
            self._on_event(event)
        with self._lock:
            if self._h2.want_write:
                self._write()
        if not data:
            self._end(Code.UNAVAILABLE, "the server closed the connection")

    def _on_event(self, event: Any) -> None:
        if isinstance(event, ngh2.DataReceived):
            self._reader.feed(event.data)
        elif isinstance(event, ngh2.ResponseReceived | ngh2.TrailersReceived):
            headers = dict(event.headers)
            if (status := headers.get(b"grpc-status")) is not None:
                code = next((code for code in Code if b"%d" % code == status), Code.UNKNOWN)
                self._end(code, urllib.parse.unquote(headers.get(b"grpc-message", b"no message")))
            elif not headers.get(b"content-type", b"").startswith(b"application/grpc"):
                self._end(Code.UNAVAILABLE, "it does not speak gRPC")
        elif isinstance(event, ngh2.ConnectionClosed):
            self._end(Code.UNAVAILABLE, "it does not speak HTTP/2")
        elif isinstance(event, ngh2.StreamClosed):
            self._end(Code.UNAVAILABLE, "it reset the call")

    def _end(self, code: Code, message: str) -> None:
        self._ending = self._ending or StatusError(code, message)


class SharedStream(Stream):
    """Any thread may send, while one at a time receives."""

    def __init__(
        self, server: Endpoint, method: str, metadata: Mapping[str, str], chunked: bool = False
    ) -> None:
        super().__init__(server, method, metadata, chunked=chunked)
        # A thread of its own, because a reader that blocked in writing would stall both ends.
        self._writer = threading.Thread(target=self._keep_writing, name="pathways-rpc", daemon=True)
        self._writer.start()

    def send(self, message: bytes, last: bool = False) -> None:
        """Does nothing once the call has ended, which `receive` reports."""
        self._queue(message, last)

    def close(self) -> None:
        self._end(Code.CANCELLED, "the call was closed")
        self._write()
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._writer.join()
        self._socket.close()

    def _write(self) -> None:
        with self._lock:
            self._lock.notify()

    def _keep_writing(self) -> None:
        with contextlib.suppress(OSError, ngh2.NGH2Error):
            while not self._ending:
                with self._lock:
                    data = self._h2.data_to_send(_WINDOW_BYTES)
                    if not data and not self._ending:
                        self._lock.wait()
                if data:
                    self._socket.sendall(data)
