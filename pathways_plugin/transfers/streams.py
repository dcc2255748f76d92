"""The server's end of a lane, without its transport. See transfers/wire_format.py."""

import functools
import itertools
import threading
from collections.abc import Callable, Sequence
from typing import Protocol

from pathways_plugin.common.errors import Code, StatusError, invalid
from pathways_plugin.protocol.host_data import Bytes
from pathways_plugin.runtime.interface import Staged
from pathways_plugin.runtime.operations import Operation, OperationQueue
from pathways_plugin.server.activity import Meter
from pathways_plugin.transfers import shared_memory, wire_format
from pathways_plugin.transfers.host_buffers import HostBuffers, Upload


class Sink(Protocol):
    def __call__(self, header: bytes, data: Bytes | Staged = b"") -> None:
        """Sends both, and waits while the peer is behind."""


class Lane:
    def __init__(
        self, number: int, send: Sink, buffers: HostBuffers, queue: OperationQueue, beacon: str
    ) -> None:
        self._send = send
        self._buffers = buffers
        self._queue = queue
        self._client = shared_memory.find(beacon)
        # The nth upload belongs to the nth claim, whichever comes first.
        self._arrived, self._claimed = (itertools.count(number << 64) for _ in range(2))
        self.mark_numbers = itertools.count(1)
        self._lent: Bytes | None = None
        self._relay: Relay | None = None
        self._relay_lock, self._is_closed = threading.Lock(), False
        self._greeting = wire_format.GREETING.pack(number, self._client is not None)
        if beacon:
            self._greeting += shared_memory.beacon().encode()

    def greet(self) -> None:
        """Once the session knows this lane, as the client names it straight away."""
        self._answer(Code.OK, self._greeting)

    def claim_upload(self) -> Upload:
        return self._buffers.claim(next(self._claimed))

    def begin_relay(self, relay: "Relay") -> None:
        with self._relay_lock:
            if self._relay:
                self._relay.give_up()
            self._relay = relay
            if self._is_closed:
                relay.give_up()
        self._answer(Code.OK)

    def receive(self, message: bytes) -> Callable[[], None]:
        """Gives the part of the work that may take a while."""
        kind, contents = message[:1], memoryview(message)[1:]
        if kind == wire_format.INLINE and len(contents) <= wire_format.MAX_INLINE_BYTES:
            upload = self._buffers.begin(handle := next(self._arrived), len(contents))
            self._buffers.write(upload, contents)
            self._buffers.end(handle, upload, None)
        elif (
            kind == wire_format.PULL and self._client and len(contents) % wire_format.SPAN.size == 0
        ):
            spans = list(wire_format.SPAN.iter_unpack(contents))
            return functools.partial(self._pull, self._client, next(self._arrived), spans)
        elif kind == wire_format.PIECE:
            with self._relay_lock:
                if not self._relay or self._relay.is_over:
                    raise invalid("A piece came, but no upload is being relayed.")
                self._relay.write(contents, functools.partial(self._answer, Code.OK))
        elif kind == wire_format.RETURN:
            self._lent = None
            self._answer(Code.OK)
        else:
            raise invalid(f"This lane takes no message that starts with {message[:8]!r}.")
        return self._queue.run

    def answer_data(self, data: Bytes, may_lend: bool) -> None:
        if may_lend and len(data) >= wire_format.MIN_DIRECT_BYTES:
            self._lent = data
            self._answer(
                wire_format.LENT, wire_format.SPAN.pack(shared_memory.address_of(data), len(data))
            )
        else:
            self._answer(Code.OK, data)

    def answer_staged(self, data: Staged) -> None:
        self._answer(Code.OK, data)

    def answer_error(self, error: StatusError) -> None:
        self._answer(error.code, error.message.encode(errors="replace"))

    def close(self) -> None:
        """Requests that are still on their way may yet claim its uploads."""
        self._send, self._lent = lambda header, data=b"": None, None
        with self._relay_lock:
            self._is_closed = True
            if self._relay:
                self._relay.give_up()

    def _answer(self, code: int, data: Bytes | Staged = b"") -> None:
        self._send(wire_format.HEADER.pack(code, len(data)), data)

    def _pull(self, client: int, handle: int, spans: list[tuple[int, ...]]) -> None:
        upload = self._buffers.begin(handle, sum(size for _, size in spans))
        rest, error = upload.data, None
        try:
            for address, size in spans:
                shared_memory.read(client, address, rest[:size])
                rest = rest[size:]
        except OSError as failure:
            error = StatusError(Code.ABORTED, f"Cannot read the upload from the client: {failure}")
        self._buffers.end(handle, upload, error)
        self._queue.when_there_is_room(functools.partial(self._answer, Code.OK))
        self._queue.run()


class Relay:
    """`operation` finishes when every part is written, or the upload is given up."""

    def __init__(
        self, parts: Sequence[Staged], operation: Operation, queue: OperationQueue, meter: Meter
    ) -> None:
        self._parts, self._offset = list(parts), 0
        self._operation, self._queue, self._meter = operation, queue, meter
        self._window = threading.Semaphore(wire_format.MAX_UNANSWERED_PIECES)
        meter.begin(sum(map(len, parts)))

    @property
    def is_over(self) -> bool:
        return not self._parts

    def write(self, piece: memoryview, answer: Callable[[], None]) -> None:
        part, offset = self._parts[0], self._offset
        if not 0 < len(piece) <= len(part) - offset:
            raise invalid(f"{len(piece)} bytes do not fit at {offset} in a part of {len(part)}.")
        if not self._window.acquire(blocking=False):
            raise invalid(f"More than {wire_format.MAX_UNANSWERED_PIECES} pieces are unanswered.")
        self._offset = (offset + len(piece)) % len(part)
        self._meter.done += len(piece)
        if not self._offset:
            del self._parts[0]

        def make_way() -> None:
            self._window.release()
            answer()

        def finish() -> None:
            self._end(None)
            self._queue.when_there_is_room(answer)
            self._queue.run()

        part.write(offset, piece, finish if self.is_over else make_way)

    def give_up(self) -> None:
        if not self.is_over:
            self._parts.clear()
            self._end(StatusError(Code.ABORTED, "The array's upload was cut short."))

    def _end(self, error: StatusError | None) -> None:
        self._meter.end()
        self._queue.finish(self._operation, error)
