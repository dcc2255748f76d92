"""Turns a target into an endpoint: finds its credentials, and opens a tunnel if it needs one."""

from pathways_plugin.common import config, credentials
from pathways_plugin.common.address import Address, Endpoint, TcpAddress, TlsTarget, listener_of
from pathways_plugin.common.logs import logger


def to_running_server(target: Address | TlsTarget, timeout: float) -> Endpoint:
    address = listener_of(target)
    found = credentials.find(address) if isinstance(address, TcpAddress) else credentials.Found()
    token = credentials.token_from_environment() or found.token
    if isinstance(target, TlsTarget):
        from pathways_plugin.link import tls

        return tls.open_tunnel(target, token, config.ca_file() or found.certificate_file, timeout)
    return Endpoint(address, token)


def warn_if_exposed(server: Endpoint) -> None:
    if server.token and not server.address.is_local:
        logger.warning(
            "the token and all data go to %s unencrypted. Use grpcs:// or ssh:// unless you trust "
            "the network.",
            server,
        )
