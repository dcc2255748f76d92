"""The client's end of transfer streams, which carry arrays' bytes beside the session's requests.

A transfer has two halves. A plugin program, sent through jaxlib's client, names the array and keeps
the transfer in order with other requests. The bytes go inline, streamed or through shared memory,
as transfers/wire_format.py describes.
"""

import contextlib
import dataclasses
import os
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from pathways_plugin.common.address import Endpoint
from pathways_plugin.common.errors import Code, StatusError
from pathways_plugin.common.specs import DType, HostArray, Shape
from pathways_plugin.compat import proxy
from pathways_plugin.protocol import extensions
from pathways_plugin.rpc import client as rpc
from pathways_plugin.transfers import shared_memory, wire_format

T = TypeVar("T")


@dataclasses.dataclass(frozen=True, slots=True)
class Tiling:
    """How to put an array together from its distinct shards."""

    dtype: DType
    shape: Shape
    shard_shape: Shape
    shard_bytes: int
    tiles: Sequence[tuple[slice, ...]]  # The index of each shard in the array.


class TransferStreams:
    """A session's pool of streams. It grows to one for each thread that transfers at once."""

    def __init__(self, server: Endpoint, session_id: int) -> None:
        self._server, self._session_id = server, session_id
        self._process = os.getpid()
        self._idle: list[TransferStream] = []

    @contextlib.contextmanager
    def borrow(self) -> Iterator["TransferStream"]:
        if os.getpid() != self._process:
            raise RuntimeError(proxy.IN_A_FORK)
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
        if size < wire_format.MIN_STREAMED_BYTES:
            return False
        with self.borrow() as stream:
            return bool(stream.server_wants_streamed)

    def carries_upload(self, size: int) -> bool:
        """Whether one of our three ways suits that many bytes. If not, jaxlib sends them."""
        if size <= wire_format.MAX_INLINE_BYTES or self.streams_upload(size):
            return True
        return size >= wire_format.MIN_SHARED_BYTES and self._is_read_by_server()

    def _is_read_by_server(self) -> bool:
        if not self._server.is_on_this_machine:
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
        fields = wire_format.GREETING.unpack_from(greeting)
        self.number, self.server_reads_our_memory, self.server_wants_streamed = fields
        challenge = greeting[wire_format.GREETING.size :].decode()
        self._server_process = shared_memory.readable_peer(self._call.socket, challenge)
        # A server in a container may know its workers by other ids than we do.
        self._has_our_process_ids = challenge.startswith(f"{self._server_process}:")
        self._workers_read_our_memory = self.server_reads_our_memory
        self.is_reusable = True  # False while an answer is outstanding.

    def fetch_program(self, devices: Sequence[int], shards: Sequence[int]) -> dict[str, Any]:
        fields = {"devices": {"device_ids": devices}, "reads_server": bool(self._server_process)}
        fields["reads_workers"] = self._has_our_process_ids
        return {wire_format.FETCH_REQUEST: {"stream": self.number, "shards": shards, **fields}}

    def upload_program(
        self, array: dict[str, Any], parts: Sequence[int], streamed: bool
    ) -> dict[str, Any]:
        """`parts` says, for each device, which of the uploaded parts is its shard."""
        fields = {"stream": self.number, "parts": parts, "streamed": streamed}
        return {wire_format.UPLOAD_REQUEST: {**fields, **array}}

    def fetch(
        self,
        arrays: Sequence[Tiling],
        run_program: Callable[[], object],
        on_answer: Callable[[], object],
    ) -> list[HostArray | None]:
        """The first array, and each other that was ready by then. All are read-only."""
        self.is_reusable = False
        run_program()
        inline, start = bytes(self.next_answer()), len(arrays)
        on_answer()
        results: list[HostArray | None] = [None] * len(arrays)
        was_shared = False
        for index, array in enumerate(arrays):
            if not inline[index]:
                continue
            size = array.shard_bytes
            if size <= wire_format.MAX_INLINE_BYTES and len(array.tiles) == 1:
                results[index] = np.ndarray(array.shape, array.dtype, inline[start : start + size])
                start += size
                continue
            results[index] = whole = np.empty(array.shape, array.dtype)
            for tile in array.tiles:
                if size <= wire_format.MAX_INLINE_BYTES:
                    whole[tile] = np.ndarray(array.shard_shape, array.dtype, inline, start)
                    start += size
                else:
                    was_shared |= self._download(whole[tile])
            whole.flags.writeable = False
        if start != len(inline):
            raise StatusError(Code.UNKNOWN, f"An answer has {len(inline)} bytes, not {start}.")
        if was_shared:
            self._call.send(wire_format.RELEASE)
            self._read_header()
        self.is_reusable = True
        return results

    def upload(self, parts: Sequence[HostArray], run_program: Callable[[], T]) -> T:
        """Inline or through shared memory. The caller may reuse the parts once this returns."""
        self.is_reusable = False
        if len(parts) * parts[0].nbytes <= wire_format.MAX_INLINE_BYTES:
            self._call.send(b"".join([wire_format.INLINE, *[part.tobytes() for part in parts]]))
        else:
            self._share(wire_format.SHARED_UPLOAD, parts)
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
        if self._workers_read_our_memory:
            self._workers_read_our_memory = any(self._share(wire_format.SHARED_SHARDS, parts))
        unanswered = 0
        for part in () if self._workers_read_our_memory else parts:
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

    def _share(self, kind: bytes, parts: Sequence[HostArray]) -> bytearray:
        """Says where the parts are, and gives the answer that comes once they are copied."""
        dense = [_bytes_of(np.ascontiguousarray(part)) for part in parts]
        spans = [wire_format.SPAN.pack(shared_memory.address_of(part), len(part)) for part in dense]
        self._call.send(b"".join([kind, *spans]))
        return self.next_answer()

    def _download(self, into: HostArray) -> bool:
        """Gives whether it came through shared memory, which then has to be released."""
        dense = into if into.flags.c_contiguous else np.empty(into.shape, into.dtype)
        target, (code, size) = _bytes_of(dense), self._read_header()
        process = server = self._server_process or 0
        if code == wire_format.SHARED_DOWNLOAD:
            address, size = wire_format.SPAN.unpack(self._take(size))
        elif code == wire_format.WORKER_DOWNLOAD:
            process, address, size = wire_format.WORKER_SPAN.unpack(self._take(size))
        if size != len(target):
            raise StatusError(Code.UNKNOWN, f"A shard has {size} bytes, not {len(target)}.")
        if code == Code.OK:
            self._fill(target)
        else:
            _copy_from(process, server, address, target)
        if dense is not into:
            into[...] = dense
        return code != Code.OK

    def _read_header(self) -> tuple[int, int]:
        """The next answer's code and size. Raises if the answer is an error."""
        code, size = wire_format.HEADER.unpack(self._take(wire_format.HEADER.size))
        if code not in (Code.OK, wire_format.SHARED_DOWNLOAD, wire_format.WORKER_DOWNLOAD):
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


def _copy_from(process: int, server: int, address: int, target: memoryview) -> None:
    """The process is the server or one of its workers. A server cannot have us read any other."""
    try:
        if not server or not (process == server or shared_memory.is_descendant(process, server)):
            raise ProcessLookupError(f"it has no process {process}")
        shared_memory.read(process, address, target)
    except OSError as error:
        code = Code.UNAVAILABLE if process == server else Code.DATA_LOSS
        raise StatusError(code, f"Cannot read from the server: {error}") from None


def _bytes_of(dense: HostArray) -> memoryview:
    return dense.reshape(-1).view(np.uint8).data
