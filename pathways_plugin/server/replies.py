"""Wraps each reply in its envelope.

The client keeps a Python traceback for every request until we list its id as destroyed, and it
applies those lists only along an unbroken run of sequence numbers. It does not count errors or the
replies to its batched deletes, so those get no number.
"""

import struct
import threading
from collections.abc import Callable
from typing import Any

from pathways_plugin.errors import StatusError
from pathways_plugin.wire import messages

# Sends a message: at once if the flag is set, or else together with whatever comes next.
Send = Callable[[bytes, bool], None]

_IDS_PER_LIST = 64

# The usual envelope, built directly because that is several times faster: Response.Metadata with
# op_id, then with seq_num as a varint padded to eight bytes.
_UNNUMBERED = struct.Struct("<3sQ")
_NUMBERED = struct.Struct("<3sQBQ")
_PADDING = 0x0080808080808080


def body(**field: Any) -> bytes:
    """A serialised Response with only its body. Protobuf merges it with an envelope before it."""
    return bytes(messages.Response(**field).SerializeToString())


class Replies:
    def __init__(self, send: Send) -> None:
        self._send = send
        self._lock = threading.Lock()
        self._next_number = 0
        self._contexts: list[int] = []
        self.release_context = self._contexts.append

    def succeed(self, op_id: int, reply: bytes, awaited: bool = True) -> None:
        with self._lock:
            number = self._next_number
            self._next_number = number + 1
            contexts = None
            if len(self._contexts) >= _IDS_PER_LIST:
                contexts = self._contexts[:]
                del self._contexts[: len(contexts)]
        if contexts:
            metadata = {"op_id": op_id, "seq_num": number, "destroyed_user_context_ids": contexts}
            envelope = body(response_metadata=metadata)
        else:
            envelope = _NUMBERED.pack(b"\x0a\x12\x09", op_id, 0x18, _spread(number) | _PADDING)
        self._send(envelope + reply, awaited)

    def succeed_batched(self, op_id: int, reply: bytes) -> None:
        self._send(_UNNUMBERED.pack(b"\x0a\x09\x09", op_id) + reply, False)

    def fail(self, op_id: int, error: StatusError) -> None:
        self._send(body(response_metadata={"op_id": op_id, "status": status(error)}), True)

    def when_done(self, op_id: int, reply: bytes) -> Callable[[StatusError | None], None]:
        return lambda error: self.fail(op_id, error) if error else self.succeed(op_id, reply)


def status(error: StatusError) -> dict[str, Any]:
    return {"code": error.code, "message": error.message.encode(errors="replace").decode()}


def _spread(number: int) -> int:
    """Seven bits to a byte."""
    number = (number & 0xFFFFFFF) | (number >> 28 << 32)
    number = (number & 0x00003FFF00003FFF) | (number & 0x0FFFC0000FFFC000) << 2
    return (number & 0x007F007F007F007F) | (number & 0x3F803F803F803F80) << 1
