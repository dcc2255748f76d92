"""gRPC's framing of messages within a stream's bytes: a flag byte, a length, the message."""

import struct
from collections.abc import Callable

from pathways_plugin.common.errors import Code, StatusError, invalid

MAX_MESSAGE_BYTES = 2**31 - 1  # Protobuf's own limit.
HEAD_BYTES = 256  # How much of a large message is seen before it is admitted.

_PREFIX = struct.Struct(">BI")
_PREFIX_BYTES = _PREFIX.size
_MAX_PREFIXED_BYTES = 2**32
_DATA_TAG = 0x0A  # HostBufferChunk.data
_MAX_VARINT_BYTES = 5


def prefix(size: int) -> bytes:
    return _PREFIX.pack(0, size)


def chunk_prefix(size: int) -> bytes:
    """What precedes `size` bytes of data to make them a framed HostBufferChunk."""
    header = bytearray([_DATA_TAG])
    rest = size
    while rest > 0x7F:
        header.append(rest & 0x7F | 0x80)
        rest >>= 7
    header.append(rest)
    return prefix(len(header) + size) + header


def _read_prefix(data: bytes | bytearray, offset: int, limit: int) -> int:
    compressed, size = _PREFIX.unpack_from(data, offset)
    if compressed:
        raise StatusError(Code.UNIMPLEMENTED, "Compressed messages are not supported.")
    if size > limit:
        raise StatusError(Code.RESOURCE_EXHAUSTED, f"A message of {size} bytes exceeds {limit}.")
    return int(size)


class MessageReader:
    """Hands whole messages to `deliver`. One over `limit` is refused before it is buffered.

    With `admit_large`, such a message does not end the stream. That function gets its first bytes
    and its size, and says whether to take it after all. If not, it is skipped.
    """

    def __init__(
        self,
        deliver: Callable[[bytes], None],
        limit: int,
        admit_large: Callable[[bytes, int], bool] | None = None,
    ) -> None:
        self._deliver = deliver
        self._limit = limit
        self._hard_limit = _MAX_PREFIXED_BYTES if admit_large else limit
        self._admit_large = admit_large
        self._held: list[bytes] = []
        self._lacking = 0
        self._to_skip = 0

    def feed(self, data: bytes) -> None:
        if self._held:
            self._held.append(data)
            self._lacking -= len(data)
            if self._lacking > 0:
                return
            data = b"".join(self._held)
            self._held.clear()
        start, size = self._to_skip, len(data)
        while start < size:
            end = body = start + _PREFIX_BYTES
            if body <= size:
                end += _read_prefix(data, start, self._hard_limit)
            if end - body > self._limit and self._admit_large:
                if (head := min(end, body + HEAD_BYTES)) > size:
                    end = head
                elif not self._admit_large(data[body:head], end - body):
                    start = end
                    continue
            if end > size:
                self._held.append(data[start:])
                self._lacking, self._to_skip = end - size, 0
                return
            self._deliver(data[body:end])
            start = end
        self._to_skip = start - size

    def check_complete(self) -> None:
        if self._held or self._to_skip:
            raise invalid("The stream ended in the middle of a message.")


class ChunkReader:
    """Hands the data of HostBufferChunk messages to `deliver` as it comes, without copying it."""

    def __init__(self, deliver: Callable[[memoryview], None]) -> None:
        self._deliver = deliver
        self._header = bytearray()
        self._data_left = 0

    def feed(self, data: bytes) -> None:
        view = memoryview(data)
        while view:
            if self._data_left:
                part, view = view[: self._data_left], view[self._data_left :]
                self._data_left -= len(part)
                self._deliver(part)
            else:
                wanted = max(_PREFIX_BYTES - len(self._header), 1)
                self._header += view[:wanted]
                view = view[wanted:]
                self._read_header()

    def _read_header(self) -> None:
        header = self._header
        if len(header) < _PREFIX_BYTES:
            return
        size, field = _read_prefix(header, 0, MAX_MESSAGE_BYTES), header[_PREFIX_BYTES:]
        if size and (len(field) < 2 or (field[-1] & 0x80 and len(field) <= _MAX_VARINT_BYTES)):
            return
        length = sum((byte & 0x7F) << 7 * i for i, byte in enumerate(field[1:]))
        if size and (field[0] != _DATA_TAG or len(field) + length != size):
            raise invalid("A part of an upload must hold its data and nothing else.")
        self._data_left = length
        header.clear()

    def check_complete(self) -> None:
        if self._header or self._data_left:
            raise invalid("The upload ended in the middle of a message.")
