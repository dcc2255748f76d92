"""Copies a spill file of a worker that is leaving to the spare that replaces it.

The file holds pickles, so it travels over TLS, with a certificate that is derived from the offer's
secret. The spare sends that secret and an allotment's number, and gets the file's size and then
its bytes.
"""

import contextlib
import hmac
import os
import secrets
import socket
from collections.abc import Callable

from pathways_plugin.cluster import membership_pb2 as pb
from pathways_plugin.cluster.worker.spill_file import MemoryFile
from pathways_plugin.common import threads
from pathways_plugin.link import tls, token_tls
from pathways_plugin.rpc import sockets

_SILENCE_SECONDS = 30.0
_PIECE_BYTES = 2**20
_NUMBER_BYTES = 8


def offer(address: str, find: Callable[[int], MemoryFile | None]) -> pb.Leaving:
    """Serves the files for as long as this process lives."""
    listener, secret = sockets.listen_anywhere(address), secrets.token_hex(16)
    context = token_tls.Authority(secret).server_context([])

    def send(plain: socket.socket) -> None:
        plain.settimeout(_SILENCE_SECONDS)
        # The spare reports any failure.
        with plain, contextlib.suppress(OSError), context.wrap_socket(plain, True) as sock:
            request = sock.makefile("rb").read(len(secret) + _NUMBER_BYTES)
            if hmac.compare_digest(request[: len(secret)], secret.encode()):
                file = find(int.from_bytes(request[len(secret) :])) or MemoryFile()
                sock.sendall((size := os.fstat(file.descriptor).st_size).to_bytes(_NUMBER_BYTES))
                for offset in range(0, size, _PIECE_BYTES):
                    sock.sendall(os.pread(file.descriptor, _PIECE_BYTES, offset))

    def accept() -> None:
        while True:
            threads.start("spill-file", send, listener.accept()[0], on_failure=threads.carry_on)

    threads.start("spill-file", accept, on_failure=listener.close)
    return pb.Leaving(port=listener.getsockname()[1], secret=secret)


def fetch(source: pb.Fetch, allotment: int, spill_file: int) -> None:
    """Raises OSError unless it gets the whole file."""
    at = source.address, source.offer.port
    context = tls.context("", token_tls.Authority(source.offer.secret).certificate)
    with (
        context.wrap_socket(socket.create_connection(at, _SILENCE_SECONDS)) as sock,
        sock.makefile("rb") as stream,
    ):
        sock.sendall(source.offer.secret.encode() + allotment.to_bytes(_NUMBER_BYTES))
        header, offset = stream.read(_NUMBER_BYTES), 0
        while piece := stream.read(_PIECE_BYTES):
            offset += os.pwrite(spill_file, piece, offset)
    if header != offset.to_bytes(_NUMBER_BYTES):
        raise OSError(f"the connection closed after {offset} bytes")
