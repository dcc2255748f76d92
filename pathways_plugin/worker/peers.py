"""Connections between workers. Each begins with the job's secret, and carries mail one way."""

import contextlib
import hmac
import queue
import socket
import threading
from collections.abc import Callable, Hashable, Mapping
from typing import Any

from pathways_plugin.errors import Code, StatusError
from pathways_plugin.wire import cluster
from pathways_plugin.worker.mailbox import Mailbox

_CONNECT_SECONDS = 30.0
_READ_BYTES = 2**20


def listen(address: str) -> socket.socket:
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    return socket.create_server((address, 0), family=family, backlog=socket.SOMAXCONN)


class Peers:
    def __init__(
        self,
        rank: int,
        listener: socket.socket,
        addresses: Mapping[int, tuple[str, int]],
        secret: bytes,
        mailbox: Mailbox,
        on_failure: Callable[[int, Hashable, StatusError], None],
    ) -> None:
        self.rank, self._addresses, self._secret = rank, addresses, secret
        self._mailbox, self._on_failure = mailbox, on_failure
        self._lock = threading.Lock()
        self._outboxes: dict[int, queue.SimpleQueue[tuple[Hashable, Any] | None]] = {}
        self._writers: dict[int, threading.Thread] = {}
        threading.Thread(target=self._accept, args=[listener], name="peers", daemon=True).start()

    def send(self, rank: int, key: Hashable, mail: Any) -> None:
        """It does not wait."""
        if rank == self.rank:
            self._mailbox.post(key, mail)
            return
        with self._lock:
            if rank not in self._outboxes:
                self._outboxes[rank] = queue.SimpleQueue()
                self._writers[rank] = threading.Thread(target=self._write, args=[rank], daemon=True)
                self._writers[rank].start()
        self._outboxes[rank].put((key, mail))

    def close(self) -> None:
        """Waits until every worker that is not lost has taken in its mail."""
        for outbox in self._outboxes.copy().values():
            outbox.put(None)
        for rank, writer in self._writers.copy().items():
            while writer.is_alive() and not self._mailbox.loss([rank]):
                writer.join(0.05)

    def _write(self, rank: int) -> None:
        outbox, letter = self._outboxes[rank], None
        try:
            with socket.create_connection(self._addresses[rank], _CONNECT_SECONDS) as sock:
                sock.settimeout(None)
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                sock.sendall(self._secret)
                while letter := outbox.get():
                    for chunk in cluster.chunks(cluster.frame(letter)):
                        sock.sendall(chunk)
                    letter = chunk = None  # type: ignore[assignment]
                with contextlib.suppress(OSError):
                    sock.shutdown(socket.SHUT_WR)
                    sock.recv(1)
                return
        except OSError as failure:
            host, port = self._addresses[rank]
            error = StatusError(
                Code.UNAVAILABLE,
                f"Worker {self.rank} cannot reach worker {rank} at {host}:{port}: {failure}. Check "
                "the firewall, and that worker's --address.",
            )
        while letter := letter or outbox.get():
            self._on_failure(rank, letter[0], error)
            letter = None

    def _accept(self, listener: socket.socket) -> None:
        while True:
            with contextlib.suppress(OSError, RuntimeError):
                threading.Thread(
                    target=self._read, args=[listener.accept()[0]], daemon=True
                ).start()

    def _read(self, sock: socket.socket) -> None:
        with sock, contextlib.suppress(OSError):
            sock.settimeout(_CONNECT_SECONDS)
            given = b""
            while len(given) < len(self._secret) and (
                more := sock.recv(len(self._secret) - len(given))
            ):
                given += more
            if hmac.compare_digest(given, self._secret):
                sock.settimeout(None)
                frames = cluster.FrameReader(lambda letter: self._mailbox.post(*letter))
                buffer = memoryview(bytearray(_READ_BYTES))
                while size := sock.recv_into(buffer):
                    frames.feed(buffer[:size])
