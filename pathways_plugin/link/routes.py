"""Turns a target into an endpoint: finds its credentials, and starts the child process it needs."""

import dataclasses
import json
import os
from typing import Any

from pathways_plugin.common import config, credentials
from pathways_plugin.common.address import (
    Address,
    Endpoint,
    SshTarget,
    TcpAddress,
    TlsTarget,
    UnixAddress,
    listener_of,
)
from pathways_plugin.common.child_process import ChildProcess
from pathways_plugin.common.errors import SetupError
from pathways_plugin.common.logs import logger
from pathways_plugin.link import tls
from pathways_plugin.link.dialing import TcpRoute
from pathways_plugin.rpc import sockets

_HANDSHAKE_SECONDS = 5.0


def to_running_server(
    target: Address | TlsTarget, timeout: float, for_session: bool = False
) -> Endpoint:
    """A session gets a link over TLS. In plaintext it has to check the server first, and then call
    `with_link`."""
    address = listener_of(target)
    found = credentials.find(address) if isinstance(address, TcpAddress) else credentials.Found()
    token = credentials.token_from_environment() or found.token
    if (
        isinstance(target, TcpAddress)
        and token
        and not (target.is_local or config.plaintext_allowed())
    ):
        target = _keeping_the_token_secret(target, timeout)
    if not isinstance(target, TlsTarget):
        return Endpoint(address, token)
    if for_session and found.shortcut and os.path.exists(found.shortcut):
        return Endpoint(UnixAddress(found.shortcut), token)
    trust = tls.check_server(target, config.ca_file() or found.certificate_file, token, timeout)
    route = TcpRoute(target.address.host, target.address.port, True, *trust)
    if for_session and (is_here := _ask(route, timeout)) is not None:
        return _tcp_link(str(target), route, is_here, token)
    return dataclasses.replace(
        tls.start_forwarder(target, token, *trust), is_behind_proxy=for_session
    )


def with_link(server: Endpoint, timeout: float) -> Endpoint:
    """Adds a link to our own server in plaintext, unless it is on this machine."""
    if not isinstance(at := server.address, TcpAddress):
        return server
    if (is_here := _ask(route := TcpRoute(at.host, at.port, False), timeout)) is False:
        return _tcp_link(str(at), route, is_here, server.token)
    return dataclasses.replace(server, is_behind_proxy=is_here is None)


def through_ssh(target: SshTarget) -> Endpoint:
    return dataclasses.replace(_link(f"The server at {target}", str(target), ""), is_own=True)


def warn_if_exposed(server: Endpoint) -> None:
    if server.token and not server.address.is_local:
        logger.warning(
            "the token and all data go to %s unencrypted. Use grpcs:// or ssh:// unless you trust "
            "the network.",
            server,
        )


def _keeping_the_token_secret(server: TcpAddress, timeout: float) -> TcpAddress | TlsTarget:
    try:
        with sockets.connect(server, timeout) as sock:
            is_here = sock.getsockname()[0] == sock.getpeername()[0]
    except (OSError, UnicodeError) as error:
        raise SetupError(f"No `pathways serve` answers at {server}: {error}") from None
    if tls.is_spoken_at(server, min(timeout, _HANDSHAKE_SECONDS)):
        return TlsTarget(server)
    if is_here and not config.token():  # The token is from this account's own server, on this host.
        return server
    raise SetupError(
        f"{server} does not use TLS, so your token and all data would cross the network "
        "unencrypted. Nothing was sent. Either (1) start the server with --tls-self-signed or "
        f"--tls-from-token, (2) use ssh://, or (3) on a network that you trust, set "
        f"{config.INSECURE}=true."
    )


def _ask(route: TcpRoute, timeout: float) -> bool | None:
    try:
        return route.ask(timeout)
    except OSError as error:
        raise SetupError(f"Cannot reach {TcpAddress(route.host, route.port)}: {error}") from None


def _tcp_link(name: str, route: TcpRoute, is_here: bool, token: str) -> Endpoint:
    route.is_forwarded = TcpAddress(route.host, route.port).is_local and not is_here
    return _link(f"The link to {name}", name, token, tcp=dataclasses.asdict(route))


def _link(what: str, name: str, token: str, **plan: Any) -> Endpoint:
    arguments, environment = (
        [json.dumps({"name": name, **plan})],
        {**os.environ, config.TOKEN: token},
    )
    # The near end stays on the terminal, for Ctrl-C and for ssh's questions.
    child = ChildProcess(what, "link.near_end", arguments, environment, needs_terminal=True)
    at = child.wait_until_ready()
    return Endpoint(at, token, name, child.release, is_private=True, has_link=True)
