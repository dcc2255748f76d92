"""What the two ends of a link send. There is no I/O here.

A connection starts with a `LinkRequest` from the near end and a `LinkReply`, each as MAGIC, a
length and JSON. The server's port also serves HTTP/2, and tells the two apart by the first byte.

Frames follow, both ways. They form one stream of bytes that outlasts the connection: on resuming,
each end says how many it has received, and the other goes on from there, even within a frame.
"""

import dataclasses
import enum
import json
import struct
from collections.abc import Iterator
from typing import Self

# A whole line, so that a web server which logs it as a bad request does not log the token too.
MAGIC = b"LINK pathways/1\r\n"
MAX_GREETING_BYTES = 2**12
_LENGTH = struct.Struct("<H")
_HEADER = struct.Struct("<BIQ")  # The kind, the channel and a number.

# How far one channel's sender may get ahead of the socket that the bytes are for. With a window of
# its own, a channel that is not being read holds up no other.
WINDOW_BYTES = 2**24
MAX_CHANNELS = 1024
OUTPUT_CHANNEL = 0  # It needs no OPEN, and carries what the program's device processes print.


class ProtocolError(Exception):
    """The other end sent something that no end of a link would."""


class Intent(enum.StrEnum):
    ASK = "ask"  # Whether this server takes links. It needs no token.
    OPEN = "open"
    RESUME = "resume"
    END = "end"


class _Greeting:
    def encode(self) -> bytes:
        body = json.dumps(vars(self)).encode()
        return MAGIC + _LENGTH.pack(len(body)) + body

    @classmethod
    def decode(cls, data: bytes) -> tuple[Self, bytes] | None:
        """The greeting and the bytes after it, or None if more have to come first."""
        start = len(MAGIC) + _LENGTH.size
        if not MAGIC.startswith(data[: len(MAGIC)]):
            raise ProtocolError(f"it answered with {data[:20]!r}")
        if len(data) < start:
            return None
        (size,) = _LENGTH.unpack_from(data, len(MAGIC))
        if size > MAX_GREETING_BYTES:
            raise ProtocolError(f"its greeting has {size} bytes")
        if len(data) < start + size:
            return None
        try:
            given = json.loads(data[start : start + size])
        except (ValueError, RecursionError):
            given = None
        if not isinstance(given, dict):
            raise ProtocolError("its greeting is no JSON object")
        # Unknown fields are ignored, so that a peer of any release gets as far as `Hello`.
        fields = {name: given.get(name, default) for name, default in vars(cls()).items()}
        if list(map(type, fields.values())) != list(map(type, vars(cls()).values())):
            raise ProtocolError("its greeting has a field of the wrong type")
        return cls(**fields), data[start + size :]


@dataclasses.dataclass(frozen=True)
class LinkRequest(_Greeting):
    intent: str = Intent.ASK.value
    token: str = dataclasses.field(default="", repr=False)
    secret: str = dataclasses.field(default="", repr=False)  # The near end picks it, as its name.
    timeout: float = 0.0  # How long the near end would wait to resume.
    instance: str = ""  # The server's, from its first reply.
    attempt: int = 0  # It counts up, so that a request which was held up displaces no later one.
    received: int = 0


@dataclasses.dataclass(frozen=True)
class LinkReply(_Greeting):
    refusal: str = ""  # A sentence for the user. The connection then closes.
    peer: str = ""  # For ASK: the address that the request came from.
    timeout: float = 0.0  # The shorter of the two ends'.
    instance: str = ""  # New each time that the server starts.
    preface: str = ""  # In hex, the bytes with which the server starts every channel.
    received: int = 0


class Kind(enum.IntEnum):
    OPEN = 1  # A new channel, which carries one connection. Only the near end opens them.
    DATA = 2  # That number of bytes follow.
    CREDIT = 3  # That many more have left the channel's window.
    CLOSE = 4
    ACKNOWLEDGE = 5  # That many bytes of the stream have arrived. It is also the heartbeat.
    END = 6  # The program has ended. The far end answers in kind.


_KINDS = {kind.value: kind for kind in Kind}
_NO_DATA = memoryview(b"")
frame = _HEADER.pack


class LinkFrameReader:
    def __init__(self) -> None:
        self._header = b""
        self._channel = self._data_left = 0

    def feed(self, data: memoryview) -> Iterator[tuple[Kind, int, int, memoryview]]:
        """Each frame's kind, channel, number and data. Data is passed on as it comes, uncopied, so
        one DATA frame may come out as several."""
        while data:
            if self._data_left:
                part, data = data[: self._data_left], data[self._data_left :]
                self._data_left -= len(part)
                yield Kind.DATA, self._channel, len(part), part
                continue
            lacking = _HEADER.size - len(self._header)
            self._header, data = self._header + data[:lacking], data[lacking:]
            if len(self._header) < _HEADER.size:
                return
            (code, channel, number), self._header = _HEADER.unpack(self._header), b""
            if not (kind := _KINDS.get(code)):
                raise ProtocolError(f"a frame is of kind {code}")
            if kind is Kind.DATA:
                self._channel, self._data_left = channel, number
            else:
                yield kind, channel, number, _NO_DATA
