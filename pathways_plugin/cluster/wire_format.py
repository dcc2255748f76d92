"""The two calls that a worker makes to its head, and the frames that carry pickled messages.

A supervisor keeps a Join call open, with the messages of membership.proto. Each of its device
processes opens a Work call, whose data, end to end, is frames of the messages in messages.py. The
spill file is made of frames too.

A frame is a pickle with its large buffers beside it, uncopied. Unpickling can run code, so only a
peer that has shown a credential may be given a `FrameReader`.
"""

import pickle
import struct
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any

from pathways_plugin.common.specs import aligned_bytes

JOIN_METHOD = "/pathways_plugin.Membership/Join"
WORK_METHOD = "/pathways_plugin.Cluster/Work"
PROCESS_KEY_HEADER = "pathways-process-key"  # `Form.process_key`
PID_HEADER = "pathways-pid"
ALLOTMENT_HEADER = "pathways-allotment"  # `Command.allotment`

HEARTBEAT_SECONDS = 0.5

Bytes = bytes | memoryview

CHUNK_BYTES = 2**18
_NUMBER = struct.Struct("<Q")
_HEAD = struct.Struct("<QQ")  # Of a frame: its count of buffers, and the first one's size.
_IN_BAND_BYTES = 2**12


def frame(value: object) -> list[Bytes]:
    """The number of buffers, and then each after its size. The last is the pickle."""
    buffers: list[Bytes] = []

    def set_aside(buffer: pickle.PickleBuffer) -> bool:
        if len(data := buffer.raw()) > _IN_BAND_BYTES:
            buffers.extend([_NUMBER.pack(len(data)), data])
        return len(data) <= _IN_BAND_BYTES

    pickled = pickle.dumps(value, 5, buffer_callback=set_aside)
    return [_NUMBER.pack(len(buffers) // 2 + 1), *buffers, _NUMBER.pack(len(pickled)), pickled]


def chunks(parts: Iterable[Bytes]) -> Iterator[Bytes]:
    """The same bytes, with small parts joined and large ones cut."""
    small = bytearray()
    for part in parts:
        if len(small) + len(part) > CHUNK_BYTES and small:
            yield bytes(small)
            small.clear()
        if len(part) <= CHUNK_BYTES:
            small += part
        else:
            yield from (
                memoryview(part)[at : at + CHUNK_BYTES] for at in range(0, len(part), CHUNK_BYTES)
            )
    if small:
        yield bytes(small)


def _is_one_small_frame(data: memoryview) -> bool:
    return len(data) > _HEAD.size and _HEAD.unpack_from(data) == (1, len(data) - _HEAD.size)


class FrameReader:
    def __init__(self, deliver: Callable[[Any], None]) -> None:
        self._deliver, self._start = deliver, memoryview(bytearray(_NUMBER.size))
        self._spaces = self._frames()
        self._space = next(self._spaces)

    def feed(self, data: Bytes) -> None:
        rest = memoryview(data)
        if self._space is self._start and _is_one_small_frame(rest):  # The usual case.
            self._deliver(pickle.loads(rest[_HEAD.size :]))
            return
        while rest:
            size = min(len(rest), len(self._space))
            self._space[:size] = rest[:size]
            rest, self._space = rest[size:], self._space[size:]
            while not self._space:
                self._space = next(self._spaces)

    def _frames(self) -> Iterator[memoryview]:
        """A coroutine that yields each block of memory for `feed` to fill next."""
        while True:
            self._deliver((yield from self._frame()))

    def _frame(self) -> Generator[memoryview, None, Any]:
        number, buffers = self._start[:], []
        yield self._start
        for _ in range(*_NUMBER.unpack(number)):
            yield number
            (size,) = _NUMBER.unpack(number)
            buffers.append(
                aligned_bytes(size) if size > _IN_BAND_BYTES else memoryview(bytearray(size))
            )
            yield buffers[-1]
        return pickle.loads(buffers.pop(), buffers=buffers)
