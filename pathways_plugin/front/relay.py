"""On an `ssh://` host: joins ssh's standard input and output to the user's own server there.

The link's greeting says which. A new link goes to the server of this installation, which is
started if need be. Any other names the server that it had.
"""

import contextlib
import os
import pathlib
import select
import socket
from typing import NoReturn

from pathways_plugin.common import lineage, socket_folder, threads
from pathways_plugin.common.errors import SetupError
from pathways_plugin.front import own_server
from pathways_plugin.link import endings
from pathways_plugin.link.wire_format import Intent, LinkReply, LinkRequest, ProtocolError

_READ_BYTES = 2**18
_DRAIN_SECONDS = 2.0


def instance(socket_path: str) -> str:
    """What the server calls itself in its links' greetings, for a later relay to find it by."""
    return f"{''.join(lineage.names()[:1])}\n{socket_path}"


def run(command: str) -> NoReturn:
    request = _read_greeting()
    if request.intent == Intent.OPEN:
        path = own_server.socket_path(command)
        with own_server.locked(path):
            if not (sock := _connect(path)):
                own_server.start(path)
            if not (sock := sock or _connect(path)):
                raise SetupError(f"The server stopped as it started. See {own_server.log_of(path)}")
            sock.sendall(request.encode())
            # This waits until the link is open, or the client has gone.
            select.select([sock.fileno(), 0], [], [])
    else:
        sock = _find_again(request.instance)
        sock.sendall(request.encode())
    _relay(sock)
    os._exit(0)


def _read_greeting() -> LinkRequest:
    data = b""
    with contextlib.suppress(ProtocolError):
        while more := os.read(0, _READ_BYTES):
            if decoded := LinkRequest.decode(data := data + more):
                return decoded[0]
    raise SetupError("No client greeted it. It is for ssh:// clients, and of no use by hand.")


def _find_again(instance: str) -> socket.socket:
    process, _, path = instance.partition("\n")
    host, here = lineage.place([process])["host"], os.uname().nodename
    if host not in (None, here):  # One name may lead to several machines.
        raise SetupError(f"This login reached {here}, and the session is on {host}.")
    with contextlib.suppress(FileNotFoundError):
        # Once the folder has gone, another account could take its name.
        if socket_folder.is_private(pathlib.Path(path).parent) and (sock := _connect(path)):
            return sock
    if lineage.is_running(process):
        raise SetupError(f"The server is running, but this login cannot see its socket {path}.")
    os.write(1, LinkReply(refusal=endings.STOPPED).encode())
    os._exit(0)


def _connect(path: str | pathlib.Path) -> socket.socket | None:
    sock = socket.socket(socket.AF_UNIX)
    try:
        sock.connect(str(path))
    except (FileNotFoundError, ConnectionRefusedError):
        sock.close()
        return None
    return sock


def _relay(sock: socket.socket) -> None:
    """Copies until either side closes."""

    def to_server() -> None:
        _copy(0, sock.fileno())
        with contextlib.suppress(OSError):
            sock.shutdown(socket.SHUT_RDWR)

    threads.start("relay", to_server, on_failure=threads.exit_process)
    to_client = threads.start("relay", _copy, sock.fileno(), 1, on_failure=threads.exit_process)
    # Both threads may be stuck on an ssh whose network is gone, so neither can be waited for.
    hang_up = select.poll()
    hang_up.register(sock, select.POLLHUP)
    hang_up.poll()
    to_client.join(_DRAIN_SECONDS)


def _copy(source: int, target: int) -> None:
    with contextlib.suppress(OSError):
        while data := memoryview(os.read(source, _READ_BYTES)):
            while data:
                data = data[os.write(target, data) :]
