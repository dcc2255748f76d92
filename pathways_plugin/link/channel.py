"""One of a session's connections, at one end of a link. It runs on the multiplexer's thread."""

import asyncio
import collections
import socket
from typing import Protocol

from pathways_plugin.link.wire_format import WINDOW_BYTES, Kind, ProtocolError
from pathways_plugin.rpc import sockets

READ_BYTES = 2**18
_CREDIT_BYTES = 2**20  # Credit goes back in steps of at least this.
_SOCKET_BUFFER_BYTES = 2**21  # With the default, a transfer keeps stopping for its reader.


class Owner(Protocol):
    loop: asyncio.AbstractEventLoop
    channels: dict[int, "Channel"]
    waiting_for_room: list["Channel"]

    @property
    def has_room(self) -> bool: ...
    def send(self, kind: Kind, channel: int = 0, number: int = 0, data: bytes = b"") -> None: ...


class Channel:
    def __init__(self, owner: Owner, number: int, sock: socket.socket, skip: int = 0) -> None:
        """The first `skip` bytes from the other end are dropped."""
        self._owner, self._number, self._socket, self._skip = owner, number, sock, skip
        self._credit = WINDOW_BYTES  # How much more we may send.
        self._in_window = 0  # Bytes that have come, and have not been credited back.
        self._delivered = 0  # How many of those bytes the socket has taken.
        self._backlog = collections.deque[memoryview]()
        self._is_closing = False
        sock.setblocking(False)
        sockets.set_send_buffer(sock, _SOCKET_BUFFER_BYTES)
        owner.channels[number] = self
        self.start_reading()

    def start_reading(self) -> None:
        if not self._is_closing:
            self._owner.loop.add_reader(self._socket, self._read)

    def add_credit(self, size: int) -> None:
        if self._credit + size > WINDOW_BYTES:
            raise ProtocolError("it gave credit for more than was sent")
        if not self._credit:
            self.start_reading()
        self._credit += size

    def deliver(self, data: memoryview) -> None:
        self._in_window += len(data)
        if self._in_window > WINDOW_BYTES:
            raise ProtocolError("it sent past a channel's window")
        if skipped := min(self._skip, len(data)):
            self._skip, self._delivered = self._skip - skipped, self._delivered + skipped
            data = data[skipped:]
        if not self._backlog and (data := data[self._write(data) :]):
            self._owner.loop.add_writer(self._socket, self._write_backlog)
        if data:
            self._backlog.append(memoryview(bytes(data)))

    def close_when_delivered(self) -> None:
        self._is_closing = True
        self._owner.loop.remove_reader(self._socket)
        if not self._backlog:
            self.close()

    def close(self) -> None:
        self._is_closing = True
        del self._owner.channels[self._number]
        self._owner.loop.remove_reader(self._socket)
        self._owner.loop.remove_writer(self._socket)
        self._socket.close()

    def _read(self) -> None:
        if not (self._credit and self._owner.has_room):
            self._owner.loop.remove_reader(self._socket)
            if self._credit:
                self._owner.waiting_for_room.append(self)
            return
        try:
            data = self._socket.recv(min(self._credit, READ_BYTES))
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if data:
            self._credit -= len(data)
            self._owner.send(Kind.DATA, self._number, len(data), data)
        else:
            self.close()
            self._owner.send(Kind.CLOSE, self._number)

    def _write_backlog(self) -> None:
        while self._backlog:
            data = self._backlog.popleft()
            if rest := data[self._write(data) :]:
                self._backlog.appendleft(rest)
                return
        self._owner.loop.remove_writer(self._socket)
        if self._is_closing:
            self.close()

    def _write(self, data: memoryview) -> int:
        """Gives how many bytes the socket took."""
        try:
            size = self._socket.send(data)
        except BlockingIOError:
            size = 0
        except OSError:  # Its reader has gone. What that wrote last still has to be read.
            size = len(data)
        self._delivered += size
        if self._delivered >= _CREDIT_BYTES:
            credit, self._delivered = self._delivered, 0
            self._in_window -= credit
            self._owner.send(Kind.CREDIT, self._number, credit)
        return size
