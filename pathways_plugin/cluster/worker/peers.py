"""Connections between workers. Each begins with the job's secret, and carries mail one way."""

import contextlib
import hmac
import queue
import socket
import threading
from collections.abc import Callable, Hashable, Mapping
from typing import Any

from pathways_plugin.cluster import frames as cluster
from pathways_plugin.cluster.worker.inbox import Mailbox
from pathways_plugin.common import config
from pathways_plugin.common.errors import Code, StatusError
from pathways_plugin.rpc import sockets

_CONNECT_SECONDS = 30.0
_NEWS_SECONDS = 2.0
_READ_BYTES = 2**20
_RANK_BYTES = 4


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
        on_failure: Callable[[int, StatusError], None],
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
        outbox = self._outboxes[rank]
        try:
            with socket.create_connection(self._addresses[rank], _CONNECT_SECONDS) as sock:
                sock.settimeout(None)
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                sockets.enable(sock, config.DEFAULT_LINK_TIMEOUT)
                sock.sendall(self._secret + self.rank.to_bytes(_RANK_BYTES))
                while _send(sock, outbox.get()):
                    pass
                with contextlib.suppress(OSError):
                    sock.shutdown(socket.SHUT_WR)
                    sock.recv(1)
        except OSError as failure:
            self._report(rank, failure)

    def _report(self, rank: int, failure: OSError) -> None:
        """Mail may have gone missing. Mostly the worker has died, which the head will say."""
        with self._mailbox.changed:
            if self._mailbox.changed.wait_for(lambda: self._mailbox.loss([rank]), _NEWS_SECONDS):
                return
        host, port = self._addresses[rank]
        message = (
            f"Worker {self.rank} cannot reach worker {rank} at {host}:{port}: {failure}. Check the "
            "network between them, and that worker's --address."
        )
        self._on_failure(rank, StatusError(Code.UNAVAILABLE, message))

    def _accept(self, listener: socket.socket) -> None:
        while True:
            with contextlib.suppress(OSError, RuntimeError):
                threading.Thread(
                    target=self._read, args=[listener.accept()[0]], daemon=True
                ).start()

    def _read(self, sock: socket.socket) -> None:
        with sock, contextlib.suppress(OSError):
            sock.settimeout(_CONNECT_SECONDS)
            greeting, size = b"", len(self._secret) + _RANK_BYTES
            while len(greeting) < size and (more := sock.recv(size - len(greeting))):
                greeting += more
            if hmac.compare_digest(greeting[:-_RANK_BYTES], self._secret):
                self._take_mail(sock, int.from_bytes(greeting[-_RANK_BYTES:]))

    def _take_mail(self, sock: socket.socket, rank: int) -> None:
        frames = cluster.FrameReader(lambda letter: self._mailbox.post(*letter))
        buffer = memoryview(bytearray(_READ_BYTES))
        try:
            sock.settimeout(None)
            sockets.enable(sock, config.DEFAULT_LINK_TIMEOUT)
            while size := sock.recv_into(buffer):
                frames.feed(buffer[:size])
        except OSError as failure:
            self._report(rank, failure)


def _send(sock: socket.socket, letter: object) -> bool:
    for chunk in cluster.chunks(cluster.frame(letter)) if letter else ():
        sock.sendall(chunk)
    return letter is not None
