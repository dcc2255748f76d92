"""Wraps each reply in its envelope, which also tells the client what it may forget.

jaxlib's client keeps a Python traceback for every request until a reply lists that request's
`user_context_id` as destroyed. It applies those lists in order of `seq_num`, and stalls at a gap.
It counts a reply only once it has dropped it, which for errors, batched deletes and some others
never happens. So only acknowledgements that nobody waits for carry lists and get the next number.
Every other reply gets a number that is never reached.
"""

import itertools
import struct
from collections.abc import Callable
from typing import Any

from pathways_plugin.common.errors import StatusError
from pathways_plugin.protocol import messages
from pathways_plugin.protocol.early_replies import ANSWERED

# Sends a message: at once if the flag is set, or else together with whatever comes next.
Send = Callable[[bytes, bool], None]

_IDS_PER_LIST = 64

# The usual envelope, packed directly because every reply needs one: Response.Metadata with
# op_id, and a seq_num of messages.UNCOUNTED.
_PLAIN_ENVELOPE = struct.Struct("<3sQ9s")
_BEFORE_ID, _AFTER_ID = b"\x0a\x12\x09", b"\x18\x80\x80\x80\x80\x80\x80\x80\x40"


def body(**field: Any) -> bytes:
    """A serialised Response with only its body. Protobuf merges it with an envelope before it."""
    return bytes(messages.Response(**field).SerializeToString())


class Replies:
    def __init__(self, send: Send) -> None:
        self._send = send
        self._numbers = itertools.count()
        self._contexts: list[int] = []
        self.release_context = self._contexts.append

    def succeed(self, op_id: int, reply: bytes, awaited: bool = True) -> None:
        """Only the thread that handles requests may say that a reply is not awaited."""
        if op_id >= ANSWERED:
            return
        if awaited or len(self._contexts) < _IDS_PER_LIST:
            envelope = _PLAIN_ENVELOPE.pack(_BEFORE_ID, op_id, _AFTER_ID)
        else:
            released = {
                "seq_num": next(self._numbers),
                "destroyed_user_context_ids": self._contexts,
            }
            envelope = body(response_metadata={"op_id": op_id, **released})
            self._contexts.clear()
        self._send(envelope + reply, awaited)

    def succeed_batched(self, op_id: int, reply: bytes) -> None:
        self._send(_PLAIN_ENVELOPE.pack(_BEFORE_ID, op_id, _AFTER_ID) + reply, False)

    def fail(self, op_id: int, error: StatusError) -> None:
        if op_id < ANSWERED:
            self._send(body(response_metadata={"op_id": op_id, "status": status(error)}), True)

    def when_done(self, op_id: int, reply: bytes) -> Callable[[StatusError | None], None]:
        return lambda error: self.fail(op_id, error) if error else self.succeed(op_id, reply)


def status(error: StatusError) -> dict[str, Any]:
    return {"code": error.code, "message": error.message.encode(errors="replace").decode()}
