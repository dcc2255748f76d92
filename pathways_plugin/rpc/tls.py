"""TLS on a socket that one thread reads while another writes, which ssl.SSLSocket cannot bear."""

import contextlib
import socket
import ssl
import threading

# Room for a TLS record that was only half there at the last read, with its overhead.
_LEFT_OVER_BYTES = 2**14 + 2**11


class TlsSocket:
    """Only one thread may write at a time. The first read or write does the handshake."""

    def __init__(
        self, sock: socket.socket, context: ssl.SSLContext, server_name: str | None = None
    ) -> None:
        """A client gives the `server_name` that it expects."""
        self.socket = sock
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, not server_name, server_name)
        self._lock = threading.Lock()  # Guards those three, and is never held while waiting.
        self._has_shaken_hands = False
        self.fileno, self.shutdown, self.close = sock.fileno, sock.shutdown, sock.close

    def sendall(self, data: bytes) -> None:
        self.socket.sendall(self.encrypt(data))

    def encrypt(self, data: bytes) -> bytes:
        self._shake_hands()
        with self._lock:
            self._tls.write(data)
            return self._outgoing.read()

    def recv_into(self, buffer: memoryview) -> int:
        """Decrypts every whole record that it reads, so polling the socket misses no data."""
        self._shake_hands()
        size = 0
        while not size and (count := self.socket.recv_into(buffer[:-_LEFT_OVER_BYTES])):
            with self._lock, contextlib.suppress(ssl.SSLWantReadError):
                self._incoming.write(buffer[:count])
                while more := self._tls.read(len(buffer) - size, buffer[size:]):
                    size += more  # type: ignore[operator]
                break  # An empty read is TLS's close_notify.
        return size

    def _shake_hands(self) -> None:
        while not self._has_shaken_hands:
            try:
                self._tls.do_handshake()
                self._has_shaken_hands = True
            except ssl.SSLWantReadError:
                self.socket.sendall(self._outgoing.read())
                # One TLS record at a time: data read past the handshake would hide from `poll`.
                header = self._read_exactly(5)
                self._incoming.write(header)
                if header[0] in range(20, 24):
                    self._incoming.write(self._read_exactly(int.from_bytes(header[3:])))

    def _read_exactly(self, size: int) -> bytes:
        data = b""
        while len(data) < size:
            if not (more := self.socket.recv(size - len(data))):
                raise ConnectionResetError("The peer left during the TLS handshake.")
            data += more
        return data
