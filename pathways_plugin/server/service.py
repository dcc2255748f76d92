"""The gRPC methods, each as a handler on the transport."""

import functools
import itertools
import json
import os
from collections.abc import Callable, Iterator
from typing import Any

from absl import logging

from pathways_plugin import config
from pathways_plugin.errors import Code, StatusError, as_status, invalid
from pathways_plugin.server import memory, read_streams, report, requests
from pathways_plugin.server.session import Host, Session
from pathways_plugin.server.transport.call import Call, Handler
from pathways_plugin.wire import extensions, framing, handshake, messages

_MAX_UNARY_BYTES = 2**16
_DOWNLOAD_CHUNK_BYTES = 2**18
_UPLOAD_WINDOW_BYTES = 2**26  # Enough for 3 GB/s over a 20 ms round trip.


def route(host: Host, call: Call) -> Handler:
    if call.method not in METHODS:
        raise StatusError(Code.UNIMPLEMENTED, f"This server has no method {call.method!r}.")
    return METHODS[call.method](host, call)


def _session(host: Host, session_id: int) -> Session:
    try:
        return host.sessions[session_id]
    except KeyError:
        raise StatusError(Code.FAILED_PRECONDITION, "There is no such session.") from None


def _named_session(host: Host, call: Call) -> Session:
    session_id = call.header(extensions.SESSION_HEADER)[:20]
    return _session(host, int(session_id) if session_id.isdigit() else 0)


class _SessionStream(Handler):
    def __init__(self, host: Host, call: Call) -> None:
        version = messages.SessionMetadata.FromString(call.header(messages.SESSION_HEADER)).version
        handshake.agree_on_version(version, version)
        self._call = call
        self._session = session = Session(host, call.send)
        handle = functools.partial(requests.handle, session)
        self._reader = framing.MessageReader(handle, framing.MAX_MESSAGE_BYTES)
        self.when_ready_for_more = session.stream.jobs.when_there_is_room  # type: ignore[method-assign]
        logging.info("Session %d began.", session.number)

    def on_data(self, data: bytes) -> None:
        self._reader.feed(data)
        self._call.connection.after_batch(self._session.run)

    def on_end(self) -> None:
        self._reader.check_complete()
        self._call.finish()

    def on_close(self) -> None:
        self._session.close()
        self._call.connection.after_batch(self._session.run)
        logging.info("Session %d ended.", self._session.number)
        memory.release_soon()


class _Store(Handler):
    def __init__(self, host: Host, call: Call) -> None:
        header = messages.StoreMetadata.FromString(call.header(messages.STORE_HEADER))
        self._call, self._handle, self._size = call, header.handle, header.buffer_size
        self._session = _session(host, header.session_id)
        if self._size < 0:
            raise invalid(f"An upload cannot have {self._size} bytes.")
        buffers = self._session.host_buffers
        self._upload = buffers.begin(self._handle, self._size)
        self._reader = framing.ChunkReader(functools.partial(buffers.write, self._upload))
        call.connection.widen(call, min(self._size, _UPLOAD_WINDOW_BYTES))

    def on_data(self, data: bytes) -> None:
        self._reader.feed(data)
        if self._upload.received > self._size:
            raise self._wrong_size()

    def on_end(self) -> None:
        self._reader.check_complete()
        if self._upload.received != self._size:
            raise self._wrong_size()
        self._end(None)
        # The client keeps only so many uploads going, so a late answer slows it down.
        self._session.stream.jobs.when_there_is_room(functools.partial(self._call.reply, b""))

    def on_close(self) -> None:
        if not self._upload.ended:
            self._end(StatusError(Code.ABORTED, f"The upload {self._handle} was cut short."))

    def _wrong_size(self) -> StatusError:
        got = self._upload.received
        error = invalid(f"The upload {self._handle} announced {self._size} bytes, but has {got}.")
        self._end(error)
        return error

    def _end(self, error: StatusError | None) -> None:
        self._session.host_buffers.end(self._handle, self._upload, error)
        self._call.connection.after_batch(self._session.run)


class _Callbacks(Handler):
    def __init__(self, host: Host, call: Call) -> None:
        self._channel = _named_session(host, call).callbacks
        self._reader = framing.MessageReader(self._channel.receive, framing.MAX_MESSAGE_BYTES)
        self._call = call
        self._channel.attach(call.send, call.finish)
        call.connection.widen(call, _UPLOAD_WINDOW_BYTES)

    def on_data(self, data: bytes) -> None:
        self._reader.feed(data)

    def on_end(self) -> None:
        self._call.finish()

    def on_close(self) -> None:
        self._channel.close()


class _Reads(Handler):
    def __init__(self, host: Host, call: Call) -> None:
        self._call, self._session = call, _named_session(host, call)
        (self._number,) = self._session.new_handles(1)
        self._session.read_streams[self._number] = self._send
        self._session.on_close.add(self._hang_up)
        read_streams.greet(self._send, self._number)

    def _send(self, header: bytes, data: bytes | memoryview = b"") -> None:
        if len(data) <= _DOWNLOAD_CHUNK_BYTES:
            whole = b"".join([framing.chunk_prefix(len(header) + len(data)), header, data])
            self._call.send_framed([(whole, b"")])
        else:
            self._call.send_framed(itertools.chain(_chunks(header), _chunks(data)))

    def _hang_up(self) -> None:
        self._call.finish(StatusError(Code.UNAVAILABLE, "The session has ended."))

    def on_data(self, data: bytes) -> None:
        raise invalid("This method takes no messages.")

    def on_close(self) -> None:
        del self._session.read_streams[self._number]
        self._session.on_close.discard(self._hang_up)


def _chunks(data: bytes | memoryview) -> Iterator[tuple[bytes, memoryview]]:
    for start in range(0, len(data), _DOWNLOAD_CHUNK_BYTES):
        chunk = memoryview(data)[start : start + _DOWNLOAD_CHUNK_BYTES]
        yield framing.chunk_prefix(len(chunk)), chunk


class _Unary(Handler):
    def __init__(
        self, kind: Any, answer: Callable[[Host, Call, Any], None], host: Host, call: Call
    ) -> None:
        self._answer = lambda data: answer(host, call, kind.FromString(data))
        self._request: bytes | None = None
        self._reader = framing.MessageReader(self._take, _MAX_UNARY_BYTES)

    def _take(self, message: bytes) -> None:
        if self._request is not None:
            raise invalid("This method takes a single message.")
        self._request = message

    def on_data(self, data: bytes) -> None:
        self._reader.feed(data)

    def on_end(self) -> None:
        self._reader.check_complete()
        if self._request is None:
            raise invalid("This method takes a message, and none came.")
        self._answer(self._request)


def _get_version(host: Host, call: Call, request: Any) -> None:
    version = handshake.agree_on_version(request.min_version, request.max_version)
    call.reply(messages.GetVersionResponse(version=version).SerializeToString())


def _lookup(host: Host, call: Call, request: Any) -> None:
    data = _session(host, request.session_id).host_buffers.downloads.get(request.handle)
    if data is None:
        raise invalid(f"This session has no download with the handle {request.handle}.")

    if len(data) > _DOWNLOAD_CHUNK_BYTES:
        call.reply_in_parts(_chunks(data))
    else:
        call.reply(messages.HostBufferChunk(data=bytes(data)).SerializeToString())


def _delete(host: Host, call: Call, request: Any) -> None:
    if session := host.sessions.get(request.session_id):  # It may have just ended.
        session.host_buffers.discard(request.handle)
    call.reply(b"")


def _read_from_disk(host: Host, call: Call, request: Any) -> None:
    """An error in the reply would end the client's session, so only the array fails."""
    session, handle = _session(host, request.metadata.session_id), request.metadata.handle
    upload = session.host_buffers.begin(handle, request.metadata.buffer_size)

    def read() -> None:
        error = None
        try:
            _read_file(host, handle, upload.data)
        except Exception as failure:
            error = as_status(failure)
        session.host_buffers.end(handle, upload, error)
        call.reply(b"")
        session.run()

    call.connection.after_batch(read)


def _read_file(host: Host, handle: int, into: memoryview) -> None:
    folder = config.upload_folder()
    # The file's name has no session in it, so clients that share the folder overwrite each other.
    if folder is None or len(host.sessions) > 1:
        raise StatusError(
            Code.FAILED_PRECONDITION,
            f"An upload through a folder needs {config.UPLOAD_FOLDER} set on the server too, and "
            "no other client. Unset the IFRT_PROXY_GRPC_LARGE_TRANSFER_OPTIMIZATION variables.",
        )
    path = os.path.join(folder, f"lt_{handle}")
    with open(path, "rb") as file:
        os.unlink(path)
        if file.readinto(into) != len(into) or file.read(1):
            raise invalid(f"The file {path!r} does not have the {len(into)} bytes announced.")


def _status(host: Host, call: Call, request: Any) -> None:
    call.reply(messages.StatusReport(json=json.dumps(report.status(host))).SerializeToString())


METHODS: dict[str, Callable[[Host, Call], Handler]] = {
    messages.SESSION: _SessionStream,
    messages.STORE: _Store,
    extensions.CALLBACKS_METHOD: _Callbacks,
    extensions.READS_METHOD: _Reads,
    messages.GET_VERSION: functools.partial(_Unary, messages.GetVersionRequest, _get_version),
    messages.LOOKUP: functools.partial(_Unary, messages.HostBufferName, _lookup),
    messages.DELETE: functools.partial(_Unary, messages.HostBufferName, _delete),
    messages.READ_FROM_DISK: functools.partial(
        _Unary, messages.ReadFromDiskRequest, _read_from_disk
    ),
    extensions.STATUS_METHOD: functools.partial(_Unary, messages.Empty, _status),
}
