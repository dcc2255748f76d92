"""The server's end of a lane, without its transport. See wire/lanes.py."""

import functools
import itertools
import threading
from collections.abc import Callable
from typing import Protocol

from pathways_plugin import peer_memory
from pathways_plugin.errors import Code, StatusError, invalid
from pathways_plugin.runtime.interface import Staged
from pathways_plugin.runtime.jobs import JobQueue
from pathways_plugin.server.host_buffers import HostBuffers, Upload
from pathways_plugin.server.relay import Relay
from pathways_plugin.wire import lanes
from pathways_plugin.wire.host_data import Bytes


class Sink(Protocol):
    def __call__(self, header: bytes, data: Bytes | Staged = b"") -> None:
        """Sends both, and waits while the peer is behind."""


class Lane:
    def __init__(
        self, number: int, send: Sink, buffers: HostBuffers, jobs: JobQueue, beacon: str
    ) -> None:
        self._send = send
        self._buffers = buffers
        self._jobs = jobs
        self._client = peer_memory.find(beacon)
        # The nth upload belongs to the nth claim, whichever comes first.
        self._arrived, self._claimed = (itertools.count(number << 64) for _ in range(2))
        self.mark_numbers = itertools.count(1)
        self._lent: Bytes | None = None
        self._relay: Relay | None = None
        self._relay_lock, self._is_closed = threading.Lock(), False
        self._greeting = lanes.GREETING.pack(number, self._client is not None)
        if beacon:
            self._greeting += peer_memory.beacon().encode()

    def greet(self) -> None:
        """Once the session knows this lane, as the client names it straight away."""
        self._answer(Code.OK, self._greeting)

    def claim_upload(self) -> Upload:
        return self._buffers.claim(next(self._claimed))

    def begin_relay(self, relay: Relay) -> None:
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
        if kind == lanes.INLINE and len(contents) <= lanes.MAX_INLINE_BYTES:
            upload = self._buffers.begin(handle := next(self._arrived), len(contents))
            self._buffers.write(upload, contents)
            self._buffers.end(handle, upload, None)
        elif kind == lanes.PULL and self._client and len(contents) % lanes.SPAN.size == 0:
            spans = list(lanes.SPAN.iter_unpack(contents))
            return functools.partial(self._pull, self._client, next(self._arrived), spans)
        elif kind == lanes.PIECE:
            with self._relay_lock:
                if not self._relay or self._relay.is_over:
                    raise invalid("A piece came, but no upload is being relayed.")
                self._relay.write(contents, functools.partial(self._answer, Code.OK))
        elif kind == lanes.RETURN:
            self._lent = None
            self._answer(Code.OK)
        else:
            raise invalid(f"This lane takes no message that starts with {message[:8]!r}.")
        return self._jobs.run

    def answer_data(self, data: Bytes, may_lend: bool) -> None:
        if may_lend and len(data) >= lanes.MIN_DIRECT_BYTES:
            self._lent = data
            self._answer(lanes.LENT, lanes.SPAN.pack(peer_memory.address_of(data), len(data)))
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
        self._send(lanes.HEADER.pack(code, len(data)), data)

    def _pull(self, client: int, handle: int, spans: list[tuple[int, ...]]) -> None:
        upload = self._buffers.begin(handle, sum(size for _, size in spans))
        rest, error = upload.data, None
        try:
            for address, size in spans:
                peer_memory.read(client, address, rest[:size])
                rest = rest[size:]
        except OSError as failure:
            error = StatusError(Code.ABORTED, f"Cannot read the upload from the client: {failure}")
        self._buffers.end(handle, upload, error)
        self._jobs.when_there_is_room(functools.partial(self._answer, Code.OK))
        self._jobs.run()
