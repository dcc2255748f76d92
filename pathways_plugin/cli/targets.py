"""The server that a command is about."""

import argparse
import contextlib
import os
from collections.abc import Iterator

from pathways_plugin.client import probe
from pathways_plugin.common import address, config
from pathways_plugin.common.address import Endpoint
from pathways_plugin.common.errors import Code, SetupError, StatusError
from pathways_plugin.link import routes

TIMEOUT_SECONDS = 10


@contextlib.contextmanager
def named_in(arguments: argparse.Namespace, command: str = "") -> Iterator[Endpoint]:
    """The server that the command names. A call to it that fails becomes a clear `SetupError`."""
    text = arguments.target or os.environ.get(config.TARGET)
    if not text:
        raise SetupError(
            f"Name a server, as in `pathways {command or arguments.command} localhost:29000`, or "
            f"set {config.TARGET}."
        )
    target = address.parse_target(text, "The target")
    if isinstance(target, address.SshTarget):
        server = routes.through_ssh(target)
    else:
        server = routes.to_running_server(target, TIMEOUT_SECONDS)
    try:
        if not server.address.is_local:  # Never send the token in plaintext to a TLS port.
            probe.refuse_if_tls(server)
        routes.warn_if_exposed(server)
        yield server
    except StatusError as error:
        if error.code not in (Code.UNAVAILABLE, Code.DEADLINE_EXCEEDED, Code.UNIMPLEMENTED):
            raise SetupError(f"The server at {server} refused: {error.message}") from None
        probe.refuse_if_tls(server)
        raise SetupError(f"No `pathways serve` answers at {server}: {error.message}") from None
    finally:
        server.close()
