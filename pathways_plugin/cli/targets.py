"""The server that a command is about."""

import argparse
import contextlib
import os
from collections.abc import Iterator

from pathways_plugin.common import address, config
from pathways_plugin.common.address import Endpoint
from pathways_plugin.common.errors import Code, SetupError, StatusError
from pathways_plugin.link import endings, routes
from pathways_plugin.rpc.exchange import ServersError

TIMEOUT_SECONDS = 10


def named_in(
    arguments: argparse.Namespace, command: str = "", resumes: bool = False
) -> contextlib.AbstractContextManager[Endpoint]:
    return reach(text_in(arguments, command), resumes)


def text_in(arguments: argparse.Namespace, command: str = "") -> str:
    if not (text := arguments.target or os.environ.get(config.TARGET)):
        raise SetupError(
            f"Name a server, as in `pathways {command or arguments.command} localhost:29000`, or "
            f"set {config.TARGET}."
        )
    return str(text)


@contextlib.contextmanager
def reach(text: str, resumes: bool = False) -> Iterator[Endpoint]:
    """A call that fails becomes a clear `SetupError`. With `resumes`, calls outlast a break."""
    target = address.parse_target(text, "The target")
    if isinstance(target, address.SshTarget):
        server = routes.through_ssh(target)
    else:
        server = routes.to_running_server(target, TIMEOUT_SECONDS, for_session=resumes)
    try:
        if not server.address.is_local:  # Never send the token in plaintext to a TLS port.
            _refuse_if_tls(server)
        routes.warn_if_exposed(server)
        if resumes:
            server = routes.with_link(server, TIMEOUT_SECONDS)
        yield server
    except ServersError as error:
        raise SetupError(str(error)) from None
    except StatusError as error:
        if error.code not in (Code.UNAVAILABLE, Code.DEADLINE_EXCEEDED, Code.UNIMPLEMENTED):
            raise SetupError(f"The server at {server} refused: {error.message}") from None
        _refuse_if_tls(server)
        problem = f"No `pathways serve` answers at {server}: {error.message}"
        raise SetupError(endings.read(server) or problem) from None
    finally:
        server.close()


def _refuse_if_tls(server: Endpoint) -> None:
    from pathways_plugin.client import probe  # It imports protobuf, which a run need not wait for.

    probe.refuse_if_tls(server)
