"""The bytes that one end of a link has to send, kept until the other acknowledges them."""

import collections

from pathways_plugin.link.wire_format import ProtocolError


class ResendBuffer:
    def __init__(self) -> None:
        self._sent = collections.deque[bytes]()
        self._unsent = collections.deque[bytes]()
        # Positions in the stream.
        self._acknowledged = self._sent_up_to = self._end = 0

    def __len__(self) -> int:
        return self._end - self._acknowledged

    def add(self, data: bytes) -> None:
        self._unsent.append(data)
        self._end += len(data)

    def take(self, size: int) -> bytes:
        """The next bytes to send: whole pieces, until there are at least `size` or no more."""
        pieces = []
        while self._unsent and size > 0:
            pieces.append(self._unsent.popleft())
            size -= len(pieces[-1])
        self._sent += pieces
        data = b"".join(pieces)
        self._sent_up_to += len(data)
        return data

    def acknowledge(self, position: int) -> None:
        """An older position does no harm: acknowledgements are sent again too."""
        if position > self._sent_up_to:
            raise ProtocolError(f"it acknowledged {position} bytes of {self._sent_up_to}")
        while self._acknowledged < position:
            piece, size = self._sent.popleft(), position - self._acknowledged
            if size < len(piece):
                self._sent.appendleft(piece[size:])
            self._acknowledged += min(size, len(piece))

    def rewind(self, position: int) -> None:
        """For a new connection, to an end that has received that many bytes."""
        if position < self._acknowledged:
            raise ProtocolError(f"it has {position} bytes, but acknowledged {self._acknowledged}")
        self.acknowledge(position)
        self._unsent.extendleft(reversed(self._sent))
        self._sent.clear()
        self._sent_up_to = position
