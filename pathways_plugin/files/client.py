"""A program's side of the Files call."""

import contextlib
import errno
import threading
from collections.abc import Iterator

from pathways_plugin.common.address import Endpoint
from pathways_plugin.common.errors import StatusError
from pathways_plugin.link import endings
from pathways_plugin.protocol import extensions
from pathways_plugin.rpc import exchange

# Each call takes a socket, and Orbax may begin one for every array at once.
_turns = threading.BoundedSemaphore(32)


@contextlib.contextmanager
def operation(server: Endpoint, name: str, /, **arguments: object) -> Iterator[exchange.Exchange]:
    with _turns, exchange.call(server, extensions.FILES_METHOD) as call:
        call.send(operation=name, protocol=extensions.PROTOCOL, **arguments)
        yield call


@contextlib.contextmanager
def for_program(name: str, path: str, **arguments: object) -> Iterator[exchange.Exchange]:
    """On the server that has this program's devices. Every failure is an `OSError`."""
    server = _programs_server(path)
    try:
        with operation(server, name, path=path, **arguments) as call:
            yield call
    except exchange.ServersError as error:
        raise error.as_os_error() from None
    except StatusError as error:
        reason = endings.read(server) or error.message
        raise OSError(errno.EIO, f"The server at {server} failed: {reason}", path) from None


def _programs_server(path: str) -> Endpoint:
    from pathways_plugin.client import servers
    from pathways_plugin.compat import proxy

    if not (server := servers.of(proxy.default_client())):
        raise RuntimeError(
            f"{path} is a path on a `pathways` server, and this process is using none. Set "
            "JAX_PLATFORMS=proxy, or give a path on this machine."
        )
    return server.endpoint
