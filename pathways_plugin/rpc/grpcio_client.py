"""Calls to a server through grpcio, for the `pathways` command and a worker's supervisor.

Its interface is that of client.py, which serves the processes where grpcio will not do.
"""

import contextlib
import queue
import socket
import threading
import urllib.parse
from collections.abc import Iterator, Mapping
from typing import Any

import grpc

from pathways_plugin.common import credentials
from pathways_plugin.common.address import Endpoint, TcpAddress
from pathways_plugin.common.errors import Code, StatusError
from pathways_plugin.rpc import sockets

_CONNECT_SECONDS = 10.0
_CLOSE_SECONDS = 1.0  # The time for the last messages to reach a server that is still there.
_NUMERIC = socket.NI_NUMERICHOST | socket.NI_NUMERICSERV
_OPTIONS = [("grpc.enable_http_proxy", 0), ("grpc.max_receive_message_length", -1)]


def call(server: Endpoint, method: str, request: bytes, timeout: float) -> bytes:
    with _channel(server) as channel, _as_status_errors():
        return bytes(channel.unary_unary(method)(request, timeout, _metadata(server)))


class Stream:
    """A call with messages both ways. Any thread may send, while one at a time receives."""

    def __init__(
        self, server: Endpoint, method: str, headers: Mapping[str, str] | None = None
    ) -> None:
        self._channel = _channel(server)
        self._requests = queue.SimpleQueue[bytes | None]()
        requests = iter(self._requests.get, None)
        metadata = (*_metadata(server), *(headers or {}).items())
        self._responses = self._channel.stream_stream(method)(requests, None, metadata)

    def send(self, message: bytes) -> None:
        """Does nothing once the call has ended, which `receive` reports."""
        self._requests.put(message)

    def receive(self) -> bytes:
        with _as_status_errors():
            for response in self._responses:
                return bytes(response)
        raise StatusError(Code.OK, "the server ended the call")

    def close(self) -> None:
        self._requests.put(None)
        if self._responses.add_callback((ended := threading.Event()).set):
            ended.wait(_CLOSE_SECONDS)
        self._channel.close()


def _channel(server: Endpoint) -> Any:
    """Connects once by itself first. grpcio's own resolver knows fewer names than the system's,
    and its errors bury the reason."""
    with sockets.reach(server, _CONNECT_SECONDS) as sock:
        target = str(server.address)
        if isinstance(server.address, TcpAddress):
            host, _ = socket.getnameinfo(sock.getpeername(), _NUMERIC)
            found = str(TcpAddress(host, server.address.port))
            target = f"ipv{6 if ':' in host else 4}:{urllib.parse.quote(found)}"
    return grpc.insecure_channel(target, _OPTIONS)


def _metadata(server: Endpoint) -> tuple[tuple[str, str], ...]:
    return tuple(credentials.as_headers(server.token).items())


@contextlib.contextmanager
def _as_status_errors() -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as error:
        raise StatusError(Code[error.code().name], error.details() or "no message") from None
