"""A child process that forwards each connection on its Unix socket to a server, over TLS.

It serves commands and workers, and sessions behind an HTTP/2 proxy. Its arguments are
HOST, PORT, and those of `tls.context`.
"""

import asyncio
import contextlib
import functools
import socket
import ssl
import sys

from pathways_plugin.common import threads
from pathways_plugin.common.parent_watch import ParentWatch
from pathways_plugin.link import tls

_READ_BYTES = 2**20


async def _carry(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with contextlib.suppress(OSError), contextlib.closing(writer):
        while data := await reader.read(_READ_BYTES):
            writer.write(data)
            await writer.drain()


async def _forward(
    host: str,
    port: int,
    context: ssl.SSLContext,
    reader: asyncio.StreamReader,
    writer: asyncio.StreamWriter,
) -> None:
    try:
        far = await asyncio.open_connection(host, port, ssl=context, limit=_READ_BYTES)
    except OSError as error:
        if isinstance(error, ssl.SSLCertVerificationError):
            print(f"pathways: the certificate of {host} has changed: {error}", file=sys.stderr)
        writer.close()
        return
    await asyncio.gather(_carry(reader, far[1]), _carry(far[0], writer))


def _start(parent: ParentWatch) -> None:
    host, port, *trust = parent.arguments
    forward = functools.partial(_forward, host, int(port), tls.context(*trust))
    loop = asyncio.new_event_loop()
    threads.start("tls-forwarder", loop.run_forever, on_failure=lambda: parent.stop(1))

    def listen() -> None:
        listening = asyncio.start_unix_server(
            forward, parent.socket_path, limit=_READ_BYTES, backlog=socket.SOMAXCONN
        )
        asyncio.run_coroutine_threadsafe(listening, loop).result()

    listen()
    parent.listen_again = listen


if __name__ == "__main__":
    ParentWatch().run(_start)
