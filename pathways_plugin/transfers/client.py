"""The client's end of transfer streams, which carry arrays' bytes beside the session's requests.

A transfer has two halves. A plugin program, sent through jaxlib's client, names the array and keeps
the transfer in order with other requests. The bytes go inline, streamed or through shared memory,
as transfers/wire_format.py describes.
"""

import contextlib
import os
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from pathways_plugin.common.address import Endpoint
from pathways_plugin.common.errors import Code, StatusError
from pathways_plugin.common.specs import HostArray
from pathways_plugin.protocol import extensions
from pathways_plugin.rpc import client as rpc
from pathways_plugin.transfers import shared_memory, wire_format

T = TypeVar("T")


class TransferStreams:
    """A session's pool of streams. It grows to one for each thread that transfers at once."""

    def __init__(self, server: Endpoint, session_id: int, takes_streamed: bool) -> None:
        self._server, self._takes_streamed = server, takes_streamed
        self._session_id = session_id
        self._process = os.getpid()
        self._idle: list[TransferStream] = []

    @contextlib.contextmanager
    def borrow(self) -> Iterator["TransferStream"]:
        if os.getpid() != self._process:
            raise RuntimeError(
                "A forked process cannot read arrays from its parent's Pathways session, or make "
                "any. Convert them with np.asarray before forking, or start workers with 'spawn'."
            )
        try:
            stream = self._idle.pop()
        except IndexError:
            stream = TransferStream(self._server, self._session_id)
        try:
            yield stream
        finally:
            if stream.is_reusable:
                self._idle.append(stream)
            else:  # Interrupted, as by Ctrl-C: the next transfer would read this one's answer.
                stream.close()

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()

    def streams_upload(self, size: int) -> bool:
        return self._takes_streamed and size >= wire_format.MIN_STREAMED_BYTES

    def carries_upload(self, size: int) -> bool:
        """Whether one of our three ways suits that many bytes. If not, jaxlib sends them."""
        if size <= wire_format.MAX_INLINE_BYTES or self.streams_upload(size):
            return True
        if size < wire_format.MIN_SHARED_BYTES or not self._server.is_on_this_machine:
            return False
        with self.borrow() as stream:
            return bool(stream.server_reads_our_memory)


class TransferStream:
    """One stream, for one thread at a time."""

    def __init__(self, server: Endpoint, session_id: int) -> None:
        metadata = {
            extensions.SESSION_HEADER: str(session_id),
            wire_format.CHALLENGE_HEADER: shared_memory.challenge()
            if server.is_on_this_machine
            else "",
        }
        self._call = rpc.Stream(server, wire_format.METHOD, metadata, chunked=True)
        self.close = self._call.close
        self._unread = memoryview(b"")
        greeting = self.next_answer()
        self.number, self.server_reads_our_memory = wire_format.GREETING.unpack_from(greeting)
        self._server_process = shared_memory.readable_peer(
            self._call.socket, greeting[wire_format.GREETING.size :].decode()
        )
        self.is_reusable = True  # False while an answer is outstanding.

    def read_program(self, devices: Sequence[int]) -> dict[str, Any]:
        fields = {"devices": {"device_ids": devices}, "may_lend": bool(self._server_process)}
        return {wire_format.READ_REQUEST: {"lane": self.number, **fields}}

    def upload_program(
        self, array: dict[str, Any], parts: Sequence[int], streamed: bool
    ) -> dict[str, Any]:
        """`parts` says, for each device, which of the uploaded parts is its shard."""
        fields = {"lane": self.number, "parts": parts, "relayed": streamed}
        return {wire_format.UPLOAD_REQUEST: {**fields, **array}}

    def read(self, into: HostArray, run_program: Callable[[], object]) -> None:
        self.is_reusable = False
        run_program()
        target, (code, size) = _bytes_of(into), self._read_header()
        if code == wire_format.SHARED_DOWNLOAD:
            address, size = wire_format.SPAN.unpack(self._take(size))
        if size != len(target):
            raise StatusError(Code.UNKNOWN, f"The array has {size} bytes, not {len(target)}.")
        if code == wire_format.SHARED_DOWNLOAD and self._server_process:
            self._copy_from_server(self._server_process, address, target)
        else:
            self._fill(target)
        self.is_reusable = True

    def upload(self, parts: Sequence[HostArray], run_program: Callable[[], T]) -> T:
        """Inline or through shared memory. The caller may reuse the parts once this returns."""
        self.is_reusable = False
        if len(parts) * parts[0].nbytes <= wire_format.MAX_INLINE_BYTES:
            self._call.send(b"".join([wire_format.INLINE, *[part.tobytes() for part in parts]]))
        else:
            dense = [_bytes_of(np.ascontiguousarray(part)) for part in parts]
            spans = [
                wire_format.SPAN.pack(shared_memory.address_of(part), len(part)) for part in dense
            ]
            self._call.send(b"".join([wire_format.SHARED_UPLOAD, *spans]))
            self._read_header()
        result = run_program()
        self.is_reusable = True
        return result

    def upload_streamed(self, parts: Sequence[HostArray], run_program: Callable[[], T]) -> T:
        """In chunks, with a sliding window. The program goes first, so that a head knows which
        workers to forward each chunk to."""
        self.is_reusable = False
        result = run_program()
        try:
            self._read_header()
        except StatusError:
            if self.is_reusable:  # The server refused it. Reading the array raises the reason.
                return result
            raise
        unanswered = 0
        for part in parts:
            dense = _bytes_of(np.ascontiguousarray(part))
            for start in range(0, len(dense), wire_format.CHUNK_BYTES):
                if unanswered == wire_format.MAX_UNANSWERED_CHUNKS:
                    self._read_header()
                else:
                    unanswered += 1
                self._call.send(wire_format.CHUNK + dense[start : start + wire_format.CHUNK_BYTES])
        for _ in range(unanswered):
            self._read_header()
        self.is_reusable = True
        return result

    def time_round_trip(self) -> float:
        start = time.monotonic()
        self._call.send(wire_format.RELEASE)  # Outside a read, this is just a ping.
        self._read_header()
        return time.monotonic() - start

    def next_answer(self) -> bytearray:
        return self._take(self._read_header()[1])

    def _copy_from_server(self, process: int, address: int, target: memoryview) -> None:
        try:
            shared_memory.read(process, address, target)
        except OSError as error:
            raise StatusError(Code.UNAVAILABLE, f"Cannot read from the server: {error}") from None
        self._call.send(wire_format.RELEASE)
        self._read_header()

    def _read_header(self) -> tuple[int, int]:
        """The next answer's code and size. Raises if the answer is an error."""
        code, size = wire_format.HEADER.unpack(self._take(wire_format.HEADER.size))
        if code not in (Code.OK, wire_format.SHARED_DOWNLOAD):
            error = StatusError(Code(code), self._take(size).decode())
            self.is_reusable = True
            raise error
        return code, size

    def _take(self, size: int) -> bytearray:
        self._fill(memoryview(data := bytearray(size)))
        return data

    def _fill(self, target: memoryview) -> None:
        while target:
            chunk = self._unread or memoryview(self._call.receive())
            size = min(len(chunk), len(target))
            target[:size] = chunk[:size]
            target, self._unread = target[size:], chunk[size:]


def _bytes_of(dense: HostArray) -> memoryview:
    return dense.reshape(-1).view(np.uint8).data
