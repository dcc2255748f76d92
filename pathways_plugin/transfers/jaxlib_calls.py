"""jaxlib's own calls for uploads and downloads. Their requests are in server/array_requests.py."""

import functools
import os
from typing import Any

from pathways_plugin.common import config, threads
from pathways_plugin.common.errors import Code, StatusError, as_status, invalid
from pathways_plugin.protocol import messages
from pathways_plugin.protocol.host_data import Bytes
from pathways_plugin.rpc import framing
from pathways_plugin.rpc.connection import BULK_WINDOW, Call, Handler
from pathways_plugin.server.session import Server
from pathways_plugin.transfers import host_buffers


class Store(Handler):
    """One upload."""

    def __init__(self, server: Server, call: Call) -> None:
        header = messages.StoreMetadata.FromString(
            call.header(messages.STORE_HEADER, required=False)
        )
        self._call, self._handle, self._size = call, header.handle, header.buffer_size
        self._session = server.session(header.session_id)
        call.connection.admit()
        buffers = self._session.host_buffers
        self._upload = buffers.begin(self._handle, self._size)
        self._reader = framing.ChunkReader(functools.partial(buffers.write, self._upload))
        call.connection.widen(call, min(self._size, BULK_WINDOW))

    def on_data(self, data: bytes) -> None:
        self._reader.feed(data)
        if self._upload.received > self._size:
            raise self._wrong_size()

    def on_end(self) -> None:
        self._reader.check_complete()
        if self._upload.received != self._size:
            raise self._wrong_size()
        self._end(None)
        self._session.host_buffers.reply_when_there_is_room(lambda: self._call.reply(b""))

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


def lookup(server: Server, call: Call, request: Any) -> None:
    session = server.session(request.session_id)
    call.connection.admit()
    data = session.host_buffers.downloads.get(request.handle)
    if data is None:
        raise invalid(f"This session has no download with the handle {request.handle}.")

    def send() -> None:
        host_buffers.send(call, b"", data)
        call.finish()

    if isinstance(data, Bytes) and host_buffers.is_inline(data):  # One write, with the trailers.
        call.reply(messages.HostBufferChunk(data=bytes(data)).SerializeToString())
    else:
        threads.start("download", send, on_failure=session.fail)


def delete(server: Server, call: Call, request: Any) -> None:
    server.session(request.session_id).host_buffers.discard(request.handle)
    call.reply(b"")


def read_from_disk(server: Server, call: Call, request: Any) -> None:
    """An upload that jaxlib has left in a shared folder. An error in this call's reply would end
    the client's session, so only the array fails."""
    session, handle = server.session(request.metadata.session_id), request.metadata.handle
    upload = session.host_buffers.begin(handle, request.metadata.buffer_size)

    def read() -> None:
        error = None
        try:
            _read_file(server, handle, upload.data)
        except Exception as failure:
            error = as_status(failure)
        session.host_buffers.end(handle, upload, error)
        call.reply(b"")
        session.run()

    call.connection.after_batch(read)


def _read_file(server: Server, handle: int, into: memoryview) -> None:
    folder = config.upload_folder()
    # The file's name has no session in it, so clients that share the folder overwrite each other.
    if folder is None or len(server.sessions) > 1:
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
