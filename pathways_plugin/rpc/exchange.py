"""A call whose two sides take turns in ordinary blocking code, as for files and runs.

Each message is a JSON object, a newline, and any bytes. JSON's escapes carry file names and
arguments that are not UTF-8.
"""

import contextlib
import errno
import json
import os
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol

from pathways_plugin.common.address import Endpoint
from pathways_plugin.common.errors import StatusError
from pathways_plugin.rpc import client as rpc

PIECE_BYTES = 2**20
MAX_MESSAGE_BYTES = 2**26
# epath raises these without their numbers, which are what gives them their types again.
_NUMBERS: dict[type, int] = {FileExistsError: errno.EEXIST, IsADirectoryError: errno.EISDIR}

Fields = dict[str, Any]


class _Messages(Protocol):
    def send(self, message: bytes) -> None: ...
    def receive(self) -> Any: ...


class Exchange:
    """For one thread at a time. Both methods raise `StatusError` once the call has ended."""

    def __init__(self, messages: _Messages, pause: Callable[[float], None] = time.sleep) -> None:
        self._messages = messages
        self.pause = pause  # Sleeps. On a server, it raises once the caller has gone.

    def send(self, data: bytes = b"", /, **fields: object) -> None:
        try:
            self._messages.send(b"\n".join([json.dumps(fields).encode(), data]))
        except StatusError:
            while True:  # The reason may be in a message that is still unread.
                self.receive()

    def receive(self) -> tuple[Fields, bytes]:
        """Raises the server's `OSError` too."""
        text, _, data = bytes(self._messages.receive()).partition(b"\n")
        if "os_error" in (fields := json.loads(text)):
            raise ServersError(*fields["os_error"])
        return fields, data

    def send_pieces(self, pieces: Iterable[bytes]) -> None:
        for piece in pieces:
            self.send(piece)
        self.send()

    def receive_pieces(self) -> Iterator[bytes]:
        while piece := self.receive()[1]:
            yield piece


class ServersError(Exception):
    """An `OSError` on the server. Its type keeps it apart from one on this machine."""

    def as_os_error(self) -> OSError:
        error: OSError = OSError(*self.args)
        return error

    def __str__(self) -> str:
        return ": ".join(map(str, self.args[1:]))


def in_pieces(data: bytes) -> Iterator[bytes]:
    return (data[at : at + PIECE_BYTES] for at in range(0, len(data), PIECE_BYTES))


@contextlib.contextmanager
def call(server: Endpoint, method: str) -> Iterator[Exchange]:
    with contextlib.closing(rpc.Stream(server, method, {})) as stream:
        yield Exchange(stream)


def answer(exchange: Exchange, serve: Callable[[Exchange], None]) -> None:
    """The server's side. An error about a path gets this machine's name."""
    try:
        serve(exchange)
    except OSError as error:
        text = f"{(error.strerror or str(error)).rstrip('.')} (on the server {os.uname().nodename})"
        names = [os.fsdecode(error.filename)] if error.filename else []
        exchange.send(os_error=[error.errno or _NUMBERS.get(type(error), errno.EIO), text, *names])
