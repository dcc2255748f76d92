"""Peer messages: what a job's workers send each other directly, which is votes and array pieces.

A message is a key and a value, and a value that is a `StatusError` stands for a failure. Each TCP
connection carries them one way, as peer_format.py describes.
"""

import contextlib
import queue
import secrets
import socket
import threading
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from typing import Any, BinaryIO, Protocol

from pathways_plugin.cluster import wire_format
from pathways_plugin.cluster.worker import peer_format
from pathways_plugin.common import config, threads
from pathways_plugin.common.address import TcpAddress
from pathways_plugin.common.errors import Code, StatusError, as_status
from pathways_plugin.rpc import sockets

_CONNECT_SECONDS = 30.0
# A worker can notice a dead peer before the head has said so. We wait this long for that.
LOSS_NOTICE_SECONDS = 2.0

_Outbox = queue.SimpleQueue[tuple[Hashable, Any] | None]  # None closes it.


class Inbox:
    """Where a device process waits for messages, or else to hear that their sender is lost."""

    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.messages: dict[Hashable, Any] = {}
        self._lost: dict[int, StatusError] = {}
        self._expected: dict[Hashable, tuple[int, Callable[[Any], None]]] = {}

    def deliver(self, key: Hashable, value: Any) -> None:
        with self.changed:
            if not (expected := self._expected.pop(key, None)):
                self.messages[key] = value
                self.changed.notify_all()
                return
        expected[1](value)

    def expect(self, key: Hashable, sender: int, receive: Callable[[Any], None]) -> None:
        """Calls `receive`, now or later, with the value or the sender's loss. It must not wait."""
        with self.changed:
            if key not in self.messages and sender not in self._lost:
                self._expected[key] = sender, receive
                return
            value = self.messages.pop(key, self._lost.get(sender))
        receive(value)

    def wait(self, key: Hashable, needs: Collection[int] = ()) -> Any:
        """Raises if one of the workers in `needs` is lost first."""
        with self.changed:
            while key not in self.messages:
                if error := self.loss(needs):
                    raise as_status(error)
                self.changed.wait()
            return self.messages.pop(key)

    def loss(self, ranks: Collection[int]) -> StatusError | None:
        return next((as_status(e) for rank, e in self._lost.items() if rank in ranks), None)

    def lose(self, ranks: Collection[int], error: StatusError) -> None:
        with self.changed:
            self._lost = dict.fromkeys(ranks, error) | self._lost
            failed = [key for key, (sender, _) in self._expected.items() if sender in ranks]
            self.changed.notify_all()
        for key in failed:
            self.deliver(key, error)


class Network(Protocol):
    rank: int
    inbox: Inbox

    def send(self, rank: int, key: Hashable, value: Any) -> None:
        """To that worker's inbox, which may be this one's. It does not wait."""


class TcpNetwork:
    def __init__(
        self,
        rank: int,
        listener: socket.socket,
        addresses: Mapping[int, tuple[str, int]],
        secret: bytes,
        on_unreachable: Callable[[int, StatusError], None],
    ) -> None:
        self.rank, self.inbox = rank, Inbox()
        self._addresses, self._secret, self._on_unreachable = addresses, secret, on_unreachable
        self._lock = threading.Lock()
        self._outboxes: dict[int, _Outbox] = {}
        self._writers: dict[int, threads.Thread] = {}
        if listener.getsockname()[1]:  # A server of one machine opens no port.
            _start(self._accept, listener)

    def send(self, rank: int, key: Hashable, value: Any) -> None:
        if rank == self.rank:
            self.inbox.deliver(key, value)
            return
        with self._lock:
            if rank not in self._outboxes:
                self._outboxes[rank] = queue.SimpleQueue()
                self._writers[rank] = _start(self._write, rank)
        self._outboxes[rank].put((key, value))

    def close(self) -> None:
        """Waits until every worker that is not lost has read what was sent to it."""
        for outbox in self._outboxes.copy().values():
            outbox.put(None)
        for rank, writer in self._writers.copy().items():
            while writer.is_alive() and not self.inbox.loss([rank]):
                writer.join(0.05)

    def _write(self, rank: int) -> None:
        outbox = self._outboxes[rank]
        try:
            with socket.create_connection(self._addresses[rank], _CONNECT_SECONDS) as sock:
                sock.settimeout(None)
                sockets.set_option(sock, socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                sockets.enable_keepalive(sock, config.TIMEOUT_WITHOUT_RESUMING)
                challenge = sock.recv(peer_format.CHALLENGE_BYTES, socket.MSG_WAITALL)
                sock.sendall(peer_format.answer(self._secret, challenge, self.rank, rank))
                while _send_waiting(sock, outbox):
                    pass
                with contextlib.suppress(OSError):  # The reader closes once it has everything.
                    sock.shutdown(socket.SHUT_WR)
                    sock.recv(1)
        except OSError as failure:
            self._on_broken_connection(rank, failure)

    def _on_broken_connection(self, rank: int, failure: OSError) -> None:
        """Usually that worker has died, and the head soon says so. If not, we tell the head."""
        with self.inbox.changed:
            if self.inbox.changed.wait_for(lambda: self.inbox.loss([rank]), LOSS_NOTICE_SECONDS):
                return
        at = TcpAddress(*self._addresses[rank])
        message = (
            f"Worker {self.rank} cannot reach worker {rank} at {at}: {failure}. Check the "
            "network between them, and that worker's --address."
        )
        self._on_unreachable(rank, StatusError(Code.UNAVAILABLE, message))

    def _accept(self, listener: socket.socket) -> None:
        while True:
            with contextlib.suppress(OSError, RuntimeError):  # Out of descriptors or threads.
                _start(self._read, listener.accept()[0])

    def _read(self, sock: socket.socket) -> None:
        with sock, sock.makefile("rb") as stream, contextlib.suppress(OSError):
            sock.settimeout(_CONNECT_SECONDS)
            sock.sendall(challenge := secrets.token_bytes(peer_format.CHALLENGE_BYTES))
            answer = stream.read(peer_format.ANSWER_BYTES)
            rank = peer_format.caller_of(answer, self._secret, challenge, self.rank)
            if rank is not None:
                sock.settimeout(None)
                sockets.enable_keepalive(sock, config.TIMEOUT_WITHOUT_RESUMING)
                self._read_messages(stream, rank)

    def _read_messages(self, stream: BinaryIO, rank: int) -> None:
        try:
            while message := peer_format.read(stream):
                self.inbox.deliver(*message)
                del message  # Or its array would be kept until the next one came.
        except OSError as failure:
            self._on_broken_connection(rank, failure)


def _start(work: Callable[[Any], None], argument: object) -> threads.Thread:
    return threads.start("peers", work, argument, on_failure=threads.exit_process)


def _send_waiting(sock: socket.socket, outbox: _Outbox) -> bool:
    """Waits for a message, and sends it with those behind it. False once the outbox is closed."""
    is_open = True

    def parts() -> Iterator[wire_format.Bytes]:
        nonlocal is_open
        while message := outbox.get():
            yield from peer_format.encode(*message)
            if outbox.empty():
                return
        is_open = False

    for chunk in wire_format.chunks(parts()):
        sock.sendall(chunk)
    return is_open
