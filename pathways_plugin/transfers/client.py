"""Moves an array's contents on a stream of ours, in order with the session's other requests.

jaxlib's client takes three calls and several threads for a read, and a call and a thread for an
upload. Here it only runs a plugin program. See transfers/wire_format.py for the format.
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


class Lanes:
    """As many as there are threads that use one at once."""

    def __init__(self, server: Endpoint, session_id: int, server_relays: bool) -> None:
        self._server, self._server_relays = server, server_relays
        self._session_id = session_id
        self._process = os.getpid()
        self._idle: list[Lane] = []

    @contextlib.contextmanager
    def borrow(self) -> Iterator["Lane"]:
        if os.getpid() != self._process:
            raise RuntimeError(
                "A forked process cannot read arrays from its parent's Pathways session, or make "
                "any. Convert them with np.asarray before forking, or start workers with 'spawn'."
            )
        try:
            lane = self._idle.pop()
        except IndexError:
            lane = Lane(self._server, self._session_id)
        try:
            yield lane
        finally:
            if lane.is_in_step:
                self._idle.append(lane)
            else:  # After Ctrl-C, an answer would be taken for the next one's.
                lane.close()

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()

    def relays_upload(self, size: int) -> bool:
        return self._server_relays and size >= wire_format.MIN_RELAYED_BYTES

    def carries_upload(self, size: int) -> bool:
        if size <= wire_format.MAX_INLINE_BYTES or self.relays_upload(size):
            return True
        if size < wire_format.MIN_DIRECT_BYTES or not self._server.is_on_this_machine:
            return False
        with self.borrow() as lane:
            return bool(lane.server_can_pull)


class Lane:
    def __init__(self, server: Endpoint, session_id: int) -> None:
        metadata = {
            extensions.SESSION_HEADER: str(session_id),
            wire_format.BEACON_HEADER: shared_memory.beacon() if server.is_on_this_machine else "",
        }
        self._stream = rpc.Stream(server, wire_format.METHOD, metadata, chunked=True)
        self.close = self._stream.close
        self._unread = memoryview(b"")
        greeting = self.next_answer()
        self.number, self.server_can_pull = wire_format.GREETING.unpack_from(greeting)
        self._server_process = shared_memory.find(greeting[wire_format.GREETING.size :].decode())
        self.is_in_step = True

    def read_program(self, devices: Sequence[int]) -> dict[str, Any]:
        fields = {"devices": {"device_ids": devices}, "may_lend": bool(self._server_process)}
        return {wire_format.READ_REQUEST: {"lane": self.number, **fields}}

    def upload_program(
        self, array: dict[str, Any], parts: Sequence[int], relayed: bool
    ) -> dict[str, Any]:
        fields = {"lane": self.number, "parts": parts, "relayed": relayed}
        return {wire_format.UPLOAD_REQUEST: {**fields, **array}}

    def read(self, into: HostArray, run_program: Callable[[], object]) -> None:
        self.is_in_step = False
        run_program()
        target, (code, size) = _bytes_of(into), self._header()
        if code == wire_format.LENT:
            address, size = wire_format.SPAN.unpack(self._take(size))
        if size != len(target):
            raise StatusError(Code.UNKNOWN, f"The array has {size} bytes, not {len(target)}.")
        if code == wire_format.LENT and self._server_process:
            self._copy_lent(self._server_process, address, target)
        else:
            self._fill(target)
        self.is_in_step = True

    def upload(self, parts: Sequence[HostArray], run_program: Callable[[], T]) -> T:
        """The parts have been copied by the time that this returns."""
        self.is_in_step = False
        if len(parts) * parts[0].nbytes <= wire_format.MAX_INLINE_BYTES:
            self._stream.send(b"".join([wire_format.INLINE, *[part.tobytes() for part in parts]]))
        else:
            dense = [_bytes_of(np.ascontiguousarray(part)) for part in parts]
            spans = [
                wire_format.SPAN.pack(shared_memory.address_of(part), len(part)) for part in dense
            ]
            self._stream.send(b"".join([wire_format.PULL, *spans]))
            self._header()
        result = run_program()
        self.is_in_step = True
        return result

    def relay(self, parts: Sequence[HostArray], run_program: Callable[[], T]) -> T:
        """Like `upload`, but the program comes first, to tell the head where the pieces go."""
        self.is_in_step = False
        result = run_program()
        try:
            self._header()
        except StatusError:
            if self.is_in_step:  # The array was refused, and says so when it is read.
                return result
            raise
        unanswered = 0
        for part in parts:
            dense = _bytes_of(np.ascontiguousarray(part))
            for start in range(0, len(dense), wire_format.PIECE_BYTES):
                if unanswered == wire_format.MAX_UNANSWERED_PIECES:
                    self._header()
                else:
                    unanswered += 1
                self._stream.send(
                    wire_format.PIECE + dense[start : start + wire_format.PIECE_BYTES]
                )
        for _ in range(unanswered):
            self._header()
        self.is_in_step = True
        return result

    def time_round_trip(self) -> float:
        start = time.monotonic()
        self._stream.send(wire_format.RETURN)  # With nothing lent, it is only answered.
        self._header()
        return time.monotonic() - start

    def next_answer(self) -> bytearray:
        return self._take(self._header()[1])

    def _copy_lent(self, process: int, address: int, target: memoryview) -> None:
        try:
            shared_memory.read(process, address, target)
        except OSError as error:
            raise StatusError(Code.UNAVAILABLE, f"Cannot read from the server: {error}") from None
        self._stream.send(wire_format.RETURN)
        self._header()

    def _header(self) -> tuple[int, int]:
        code, size = wire_format.HEADER.unpack(self._take(wire_format.HEADER.size))
        if code not in (Code.OK, wire_format.LENT):
            error = StatusError(Code(code), self._take(size).decode())
            self.is_in_step = True
            raise error
        return code, size

    def _take(self, size: int) -> bytearray:
        self._fill(memoryview(data := bytearray(size)))
        return data

    def _fill(self, target: memoryview) -> None:
        while target:
            piece = self._unread or memoryview(self._stream.receive())
            size = min(len(piece), len(target))
            target[:size] = piece[:size]
            target, self._unread = target[size:], piece[size:]


def _bytes_of(dense: HostArray) -> memoryview:
    return dense.reshape(-1).view(np.uint8).data
