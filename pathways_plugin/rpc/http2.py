"""HTTP/2 with no I/O, and gRPC's headers on top of it.

Only this module imports ngh2, the binding of libnghttp2. It is a young package, so `StateMachine`
and the events below are all that we take from it. docs/architecture.md says why not grpcio.
"""

import urllib.parse
from collections.abc import Mapping
from typing import Any, Protocol

import ngh2

from pathways_plugin.common.errors import Code, StatusError

Headers = list[tuple[bytes, bytes]]

Error = ngh2.NGH2Error
RequestReceived = ngh2.RequestReceived
ResponseReceived = ngh2.ResponseReceived
DataReceived = ngh2.DataReceived
TrailersReceived = ngh2.TrailersReceived
WindowUpdated = ngh2.WindowUpdated
StreamClosed = ngh2.StreamClosed
ConnectionClosed = ngh2.ConnectionClosed

RESPONSE_HEADERS: Headers = [(b":status", b"200"), (b"content-type", b"application/grpc")]

_MAX_ERROR_CHARACTERS = 2000  # Peers refuse large trailers.
_PLAIN_CHARACTERS = "".join(map(chr, range(0x20, 0x7F))).replace("%", "")


class StateMachine(Protocol):
    """One end of a connection: bytes go in and events come out. It is not thread-safe."""

    @property
    def want_write(self) -> bool: ...
    def receive_data(self, data: Any, /) -> Any: ...
    def events(self) -> list[Any]: ...
    def data_to_send(self, amount: int = ..., /) -> bytes: ...
    def send_request(self, headers: Headers, /) -> int: ...
    def send_response(self, stream_id: int, headers: Headers, /) -> None: ...
    def send_data(self, stream_id: int, data: Any, /, *, end_stream: bool = ...) -> None: ...
    def send_trailers(self, stream_id: int, headers: Headers, /) -> None: ...
    def queued_body_size(self, stream_id: int, /) -> int: ...
    def acknowledge_received_data(self, size: int, stream_id: int, /) -> None: ...
    def set_local_window_size(self, size: int, /, *, stream_id: int = ...) -> None: ...


def client(window: int, frame_bytes: int) -> StateMachine:
    """`window` is how many bytes the server may send ahead of what has been read."""
    h2 = ngh2.Connection(ngh2.Role.CLIENT)
    h2.initiate_connection(
        {ngh2.Setting.INITIAL_WINDOW_SIZE: window, ngh2.Setting.MAX_FRAME_SIZE: frame_bytes}
    )
    h2.set_local_window_size(window)
    return h2


def server(call_window: int, total_window: int, frame_bytes: int, max_calls: int) -> StateMachine:
    """The client gets more flow-control credit only through `acknowledge_received_data`."""
    h2 = ngh2.Connection(ngh2.Role.SERVER, ngh2.Configuration(auto_window_update=False))
    h2.initiate_connection(
        {
            ngh2.Setting.INITIAL_WINDOW_SIZE: call_window,
            ngh2.Setting.MAX_FRAME_SIZE: frame_bytes,
            ngh2.Setting.MAX_CONCURRENT_STREAMS: max_calls,
        }
    )
    h2.set_local_window_size(total_window)
    return h2


def request_headers(method: str, metadata: Mapping[str, str]) -> Headers:
    headers = {":method": "POST", ":scheme": "http", ":path": method, ":authority": "pathways"}
    headers |= {"content-type": "application/grpc", "te": "trailers", **metadata}
    return [(name.encode(), value.encode()) for name, value in headers.items()]


def trailers(error: StatusError | None) -> Headers:
    if not error:
        return [(b"grpc-status", b"0")]
    text = error.message[:_MAX_ERROR_CHARACTERS].strip().encode(errors="replace")
    message = urllib.parse.quote_from_bytes(text, _PLAIN_CHARACTERS)
    return [(b"grpc-status", b"%d" % error.code), (b"grpc-message", message.encode())]


def ending_in(headers: Any) -> StatusError | None:
    """How a call has ended, by a response's headers or trailers. None if it goes on."""
    named = dict(headers)
    if (status := named.get(b"grpc-status")) is not None:
        code = next((code for code in Code if b"%d" % code == status), Code.UNKNOWN)
        return StatusError(code, urllib.parse.unquote(named.get(b"grpc-message", b"no message")))
    if not named.get(b"content-type", b"").startswith(b"application/grpc"):
        return StatusError(Code.UNAVAILABLE, "it does not speak gRPC")
    return None
