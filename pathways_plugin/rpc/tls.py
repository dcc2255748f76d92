"""TLS on a socket that one thread reads while another writes, which ssl.SSLSocket cannot bear."""

import contextlib
import socket
import ssl
import threading

# Room for a TLS record that was only half there at the last read, with its overhead.
_LEFT_OVER_BYTES = 2**14 + 2**11


class TlsSocket:
    """Only one thread may write at a time. The first write does the handshake, before any read."""

    def __init__(self, sock: socket.socket, context: ssl.SSLContext) -> None:
        self._socket = sock
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server_side=True)
        self._lock = threading.Lock()  # Guards those three, and is never held while waiting.
        self._has_shaken_hands = False
        self.fileno, self.shutdown, self.close = sock.fileno, sock.shutdown, sock.close

    def sendall(self, data: bytes) -> None:
        if not self._has_shaken_hands:
            self._shake_hands()
        with self._lock:
            self._tls.write(data)
            encrypted = self._outgoing.read()
        self._socket.sendall(encrypted)

    def recv_into(self, buffer: memoryview) -> int:
        """Decrypts every whole record that it reads, so polling the socket misses no data."""
        size = 0
        while not size and (count := self._socket.recv_into(buffer[:-_LEFT_OVER_BYTES])):
            with self._lock, contextlib.suppress(ssl.SSLWantReadError):
                self._incoming.write(buffer[:count])
                while piece := self._tls.read(len(buffer) - size):
                    buffer[size : size + len(piece)] = piece
                    size += len(piece)
                break  # An empty read is TLS's close_notify.
        return size

    def _shake_hands(self) -> None:
        while not self._has_shaken_hands:
            try:
                self._tls.do_handshake()
                self._has_shaken_hands = True
            except ssl.SSLWantReadError:
                self._socket.sendall(self._outgoing.read())
                # One TLS record at a time: data read past the handshake would hide from `poll`.
                header = self._read_exactly(5)
                self._incoming.write(header)
                if header[0] in range(20, 24):
                    self._incoming.write(self._read_exactly(int.from_bytes(header[3:])))

    def _read_exactly(self, size: int) -> bytes:
        if len(data := self._socket.recv(size, socket.MSG_WAITALL)) < size:
            raise ConnectionResetError("The peer left during the TLS handshake.")
        return data
