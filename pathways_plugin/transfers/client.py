"""The client's end of transfer streams, which carry arrays' bytes beside the session's requests.

A transfer has two halves. A plugin program, sent through jaxlib's client, names the array and keeps
the transfer in order with other requests. The bytes travel as wire_format.py describes.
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


class MemoryGone(StatusError):
    """The process that held a shard has ended, perhaps only to be replaced. Ask again."""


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

    def carries_upload(self, size: int) -> bool:
        """If not, jaxlib sends it, which makes the program wait for no round trip."""
        if size <= wire_format.MAX_SMALL_BYTES:
            return True
        is_near = self._server.is_on_this_machine and size >= wire_format.MIN_SHARED_BYTES
        is_huge = size >= wire_format.MIN_CLUSTER_BYTES
        if not (is_near or is_huge):
            return False
        with self.borrow() as stream:
            return bool(stream.server_reads_our_memory or (is_huge and stream.server_wants_chunks))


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
        self.bytes_read = 0  # For the progress bar, which resets it.
        greeting = self.next_answer()
        fields = wire_format.GREETING.unpack_from(greeting)
        self.number, self.server_reads_our_memory, self.server_wants_chunks = fields
        challenge = greeting[wire_format.GREETING.size :].decode()
        pid = shared_memory.readable_peer(self._call.socket, challenge)
        # A server in a container knows its processes by other ids than we do.
        self._server_process = pid if challenge.startswith(f"{pid}:") else None
        self.is_reusable = True  # False while an answer is outstanding.

    def describe_fetch(self, devices: Sequence[int], shards: Sequence[int]) -> dict[str, Any]:
        fields = {"devices": {"device_ids": devices}, "may_share": bool(self._server_process)}
        return {wire_format.FETCH_REQUEST: {"stream": self.number, "shards": shards, **fields}}

    def describe_upload(self, array: dict[str, Any], parts: Sequence[int]) -> dict[str, Any]:
        """`parts` says, for each device, which of the uploaded parts is its shard."""
        return {wire_format.UPLOAD_REQUEST: {"stream": self.number, "parts": parts, **array}}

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
            if size <= wire_format.MAX_SMALL_BYTES and len(array.tiles) == 1:
                results[index] = np.ndarray(array.shape, array.dtype, inline[start : start + size])
                start += size
                continue
            results[index] = whole = np.empty(array.shape, array.dtype)
            for tile in array.tiles:
                if size <= wire_format.MAX_SMALL_BYTES:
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
        """The caller may reuse the parts once this returns."""
        self.is_reusable = False
        if len(parts) * parts[0].nbytes <= wire_format.MAX_SMALL_BYTES:
            self._call.send(b"".join([wire_format.CHUNK, *[part.tobytes() for part in parts]]))
            result = run_program()
        else:
            result = run_program()  # First, as it tells a head where to pass each chunk on to.
            self.server_reads_our_memory = self.server_reads_our_memory and self._share(parts)
            if not self.server_reads_our_memory:
                self._send_chunks(parts)
        self.is_reusable = True
        return result

    def time_round_trip(self) -> float:
        start = time.monotonic()
        self._call.send(wire_format.RELEASE)  # Outside a read, this is just a ping.
        self._read_header()
        return time.monotonic() - start

    def next_answer(self) -> bytearray:
        return self._take(self._read_header()[1])

    def _share(self, parts: Sequence[HostArray]) -> bool:
        """Says where the parts are, and gives whether they could be copied from there."""
        dense = [np.ascontiguousarray(part) for part in parts]
        addresses = [wire_format.ADDRESS.pack(part.ctypes.data) for part in dense]
        self._call.send(b"".join([wire_format.ADDRESSES, *addresses]))
        return self.next_answer() == wire_format.DONE

    def _send_chunks(self, parts: Sequence[HostArray]) -> None:
        for part in parts:
            dense = _bytes_of(np.ascontiguousarray(part))
            for start in range(0, len(dense), wire_format.CHUNK_BYTES):
                self._call.send(wire_format.CHUNK + dense[start : start + wire_format.CHUNK_BYTES])
        self.next_answer()

    def _download(self, into: HostArray) -> bool:
        """Gives whether it came through shared memory, which then has to be released."""
        dense = into if into.flags.c_contiguous else np.empty(into.shape, into.dtype)
        target, (code, size) = _bytes_of(dense), self._read_header()
        if code == wire_format.SHARED:
            process, address, size = wire_format.SPAN.unpack(self._take(size))
        if size != len(target):
            raise StatusError(Code.UNKNOWN, f"A shard has {size} bytes, not {len(target)}.")
        if code == Code.OK:
            self._fill(target)
        else:
            _copy_from(process, self._server_process, address, target)
            self.bytes_read += size
        if dense is not into:
            into[...] = dense
        return code != Code.OK

    def _read_header(self) -> tuple[int, int]:
        """The next answer's code and size. Raises if the answer is an error."""
        code, size = wire_format.HEADER.unpack(self._take(wire_format.HEADER.size))
        if code not in (Code.OK, wire_format.SHARED):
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
            self.bytes_read += size
            target, self._unread = target[size:], chunk[size:]


def _copy_from(process: int, server: int | None, address: int, target: memoryview) -> None:
    """The process is the server or a device process of its own. It cannot have us read another."""
    try:
        if not server or not (process == server or shared_memory.is_descendant(process, server)):
            raise ProcessLookupError(f"it has no process {process}")
        shared_memory.read(process, address, target)
    except OSError as error:
        code = Code.UNAVAILABLE if process == server else Code.DATA_LOSS
        raise MemoryGone(code, f"Cannot read from the server: {error}") from None


def _bytes_of(dense: HostArray) -> memoryview:
    return dense.reshape(-1).view(np.uint8).data
