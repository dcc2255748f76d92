"""Checks a `grpcs://` target, and starts the forwarder for clients that use no link to it."""

import contextlib
import socket
import ssl

from pathways_plugin.common import config
from pathways_plugin.common.address import Endpoint, TcpAddress, TlsTarget
from pathways_plugin.common.child_process import ChildProcess
from pathways_plugin.common.errors import SetupError

_WRONG_NAME_CODES = (62, 64)  # OpenSSL's, for a host name and for an address.
_TIME_CODES = (9, 10)  # Not yet valid, and expired.


def context(ca_file: str, authority: str = "") -> ssl.SSLContext:
    """`authority` is the certificate of token_tls.py. It vouches for one server, by any name."""
    try:
        made = ssl.create_default_context(cafile=ca_file or None, cadata=authority or None)
        made.check_hostname = not authority
    except OSError as error:
        raise SetupError(
            f"{config.CA_FILE} is {ca_file!r}, which is not a PEM file of certificates: {error}"
        ) from None
    # The same checks on every Python. The strict ones of 3.13 refuse many home-made certificates.
    made.verify_flags = (
        made.verify_flags & ~ssl.VERIFY_X509_STRICT
    ) | ssl.VERIFY_X509_PARTIAL_CHAIN
    made.set_alpn_protocols(["h2"])
    return made


def check_server(target: TlsTarget, ca_file: str, token: str, timeout: float) -> tuple[str, str]:
    """Gives the arguments of a `context` that trusts it."""
    server = target.address
    try:
        _shake_hands(server, context(ca_file), timeout)
        return ca_file, ""
    except ssl.SSLCertVerificationError as error:
        if token:
            from pathways_plugin.link import token_tls

            with contextlib.suppress(OSError):
                authority = token_tls.Authority(token).certificate
                _shake_hands(server, context("", authority), timeout)
                return "", authority
        raise SetupError(
            f"The certificate of {target} is not trusted: {error.verify_message.rstrip('.')}. "
            + _advice(error.verify_code, ca_file)
        ) from None
    except (ssl.SSLError, ConnectionResetError) as error:
        raise SetupError(
            f"{server} does not speak TLS ({error}). Start the server with --tls-cert or "
            f"--tls-self-signed, or use grpc://{server}."
        ) from None
    except (OSError, UnicodeError) as error:
        raise SetupError(f"No `pathways serve` answers at {target}: {error}") from None


def start_forwarder(target: TlsTarget, token: str, ca_file: str, authority: str) -> Endpoint:
    arguments = [target.address.host, str(target.address.port), ca_file, authority]
    forwarder = ChildProcess("The TLS forwarder", "link.tls_forwarder", arguments)
    near_end = forwarder.wait_until_ready()
    return Endpoint(near_end, token, str(target), forwarder.release, is_private=True)


def is_spoken_at(server: TcpAddress, timeout: float) -> bool:
    try:
        _shake_hands(server, ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), timeout)
    except OSError as error:
        return isinstance(error, ssl.SSLCertVerificationError)
    return True


def _shake_hands(server: TcpAddress, tls: ssl.SSLContext, timeout: float) -> None:
    with socket.create_connection((server.host, server.port), timeout) as sock:
        tls.wrap_socket(sock, server_hostname=server.host).close()


def _advice(code: int, ca_file: str) -> str:
    if code in _WRONG_NAME_CODES:
        return "Use a name that it has, or start the server with `--tls-self-signed NAME`."
    if code in _TIME_CODES:
        return "Check this machine's clock, and renew the certificate."
    roots = repr(ca_file) if ca_file else "the system's roots"
    return (
        f"It was checked against {roots}. Set {config.CA_FILE} to a copy of the server's "
        "certificate, or of its authority's. A cluster that a scheduler started needs only its "
        f"{config.TOKEN}."
    )
