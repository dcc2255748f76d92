"""Answers gRPC calls of one message each on an accepted socket. See rpc.py for why not grpcio."""

import contextlib
import dataclasses
import select
import socket
import threading
import time
import urllib.parse
from collections.abc import Callable
from typing import Any

import ngh2

from pathways_plugin.common.errors import as_status, invalid
from pathways_plugin.rpc import framing

_MAX_REQUEST_BYTES = 2**16
_MAX_CALLS = 16
_READ_BYTES = 2**16
_POLL_MILLISECONDS = 100


@dataclasses.dataclass
class Call:
    headers: dict[str, str]
    body: bytes = b""
    is_cancelled: bool = False


def is_http2(sock: socket.socket) -> bool:
    """Its preface begins with PRI, and no HTTP/1 request that we serve begins with PR."""
    return sock.recv(2, socket.MSG_PEEK) == b"PR"


class Connection:
    """`answer` gets a call and its message, on a thread of the call's own, and may take long."""

    def __init__(self, sock: socket.socket, answer: Callable[[Call, bytes], bytes]) -> None:
        self._socket, self._answer = sock, answer
        self._calls: dict[int, Call] = {}
        self._lock = threading.Lock()  # Guards _h2, and keeps its output in order on the socket.
        self._h2 = ngh2.Connection(ngh2.Role.SERVER)
        self._h2.initiate_connection({ngh2.Setting.MAX_CONCURRENT_STREAMS: _MAX_CALLS})

    def serve(self, may_stay_idle: Callable[[float], bool]) -> None:
        """Until the peer leaves, or has been idle for longer than `may_stay_idle` allows."""
        readable, last_busy = select.poll(), time.monotonic()
        readable.register(self._socket, select.POLLIN)
        with contextlib.suppress(OSError, ngh2.NGH2Error):
            while self._calls or may_stay_idle(time.monotonic() - last_busy):
                if readable.poll(_POLL_MILLISECONDS) and not self._read():
                    break
                if self._calls:
                    last_busy = time.monotonic()
        for call in self._calls.values():
            call.is_cancelled = True

    def _read(self) -> bool:
        data = self._socket.recv(_READ_BYTES)
        with self._lock:
            self._h2.receive_data(data)
            events = self._h2.events()
            self._socket.sendall(self._h2.data_to_send())
        return bool(data) and all(map(self._take, events))

    def _take(self, event: Any) -> bool:
        """False ends the connection."""
        if isinstance(event, ngh2.RequestReceived):
            headers = {k.decode("latin-1"): v.decode("latin-1") for k, v in event.headers}
            self._calls[event.stream_id] = Call(headers)
        elif isinstance(event, ngh2.DataReceived):
            self._calls[event.stream_id].body += event.data
            if len(self._calls[event.stream_id].body) > _MAX_REQUEST_BYTES:
                return False
        elif isinstance(event, ngh2.StreamClosed) and event.stream_id in self._calls:
            self._calls.pop(event.stream_id).is_cancelled = True
        if getattr(event, "end_stream", False):
            arguments = event.stream_id, self._calls[event.stream_id]
            threading.Thread(
                target=self._respond, args=arguments, name="pathways-profiling", daemon=True
            ).start()
        return not isinstance(event, ngh2.ConnectionClosed)

    def _respond(self, stream: int, call: Call) -> None:
        reply, trailers = None, [(b"grpc-status", b"0")]
        try:
            reply = self._answer(call, _only_message(call.body))
        except Exception as error:
            failure = as_status(error)
            message = urllib.parse.quote(failure.message[:2000], errors="replace").encode()
            trailers = [(b"grpc-status", b"%d" % failure.code), (b"grpc-message", message)]
        with self._lock, contextlib.suppress(OSError, ngh2.NGH2Error):  # The peer has left.
            headers = [(b":status", b"200"), (b"content-type", b"application/grpc")]
            self._h2.send_response(stream, headers)
            if reply is not None:
                self._h2.send_data(stream, framing.prefix(len(reply)) + reply)
            self._h2.send_trailers(stream, trailers)
            self._socket.sendall(self._h2.data_to_send())


def _only_message(body: bytes) -> bytes:
    messages: list[bytes] = []
    framing.MessageReader(messages.append, _MAX_REQUEST_BYTES).feed(body)
    if len(messages) != 1:
        raise invalid(f"This method takes one message, not {len(messages)}.")
    return messages[0]
