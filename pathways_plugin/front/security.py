"""Decides who `pathways serve` lets in and how, from its flags."""

import argparse
import contextlib
import pathlib
import secrets
import socket
import ssl
from typing import TYPE_CHECKING

from absl import logging

from pathways_plugin.common import address, config, credentials
from pathways_plugin.common.address import Address, TcpAddress
from pathways_plugin.common.errors import SetupError

if TYPE_CHECKING:
    from pathways_plugin.link.certificates import Certificate

_EVERY_ADDRESS = ("0.0.0.0", "::")
_SHORTEST_GOOD_TOKEN = 16
_MAX_TOKEN_FILE_BYTES = 2**16


class Security:
    def __init__(self, flags: argparse.Namespace, listen: Address) -> None:
        _check(flags, listen)
        self._names: list[str] | None = flags.tls_self_signed
        self._given = "" if flags.no_auth else _given_token(flags.token_file)
        self.tcp_token = "" if flags.no_auth else self._given or secrets.token_urlsafe(24)
        # A Unix socket is open to its owner alone.
        self.token = self.tcp_token if flags.token_file or isinstance(listen, TcpAddress) else ""
        self._certificate: Certificate | None = None
        if flags.tls_cert or self._names is not None:
            from pathways_plugin.link import certificates

            if self._names is None:
                self._certificate = certificates.Certificate(flags.tls_cert, flags.tls_key)
            else:
                host = getattr(listen, "host", "")
                own = [] if host in _EVERY_ADDRESS else [host]
                self._certificate = certificates.self_signed([*self._names, *own])

    def tls(self, protocol: str) -> ssl.SSLContext | None:
        return self._certificate.context(protocol) if self._certificate else None

    def publish(self, server: TcpAddress, on_exit: contextlib.ExitStack) -> None:
        """Stores the token and certificate for this user's clients, and logs what others need."""
        own = self._certificate if self._names is not None else None
        if own:
            logging.info(
                "Other machines need a copy of %s, named in %s. Its SHA-256 fingerprint is %s.",
                *(own.file, config.CA_FILE, own.fingerprint()),
            )
        if not self.tcp_token and not own:
            return
        try:
            record = credentials.Record(
                server, self.tcp_token, own.file.read_bytes() if own else None
            )
        except OSError as error:
            problem = f"Cannot keep the token in {config.state_folder()}: {error}."
            if not self._given:
                raise SetupError(f"{problem} Set XDG_STATE_HOME, or use --token-file.") from None
            logging.warning("%s Your own clients need %s too.", problem, config.TOKEN)
            return
        on_exit.callback(record.remove)
        if self.tcp_token:
            logging.info(
                "Other users and machines need %s set to the contents of %s.",
                *(config.TOKEN, record.token_file),
            )

    def target(self, server: Address) -> str:
        if not isinstance(server, TcpAddress):
            return address.url(server)
        if self._names or server.host in _EVERY_ADDRESS:
            server = TcpAddress((self._names or [socket.gethostname().lower()])[0], server.port)
        return str(address.TlsTarget(server)) if self._certificate else address.url(server)


def _check(flags: argparse.Namespace, listen: Address) -> None:
    self_signed = flags.tls_self_signed is not None
    has_tls = bool(flags.tls_cert or self_signed)
    if bool(flags.tls_cert) != bool(flags.tls_key):
        raise SetupError("--tls-cert and --tls-key go together.")
    if flags.tls_cert and self_signed:
        raise SetupError("Give either --tls-cert or --tls-self-signed, not both.")
    if flags.no_auth and flags.token_file:
        raise SetupError("Give either --token-file or --no-auth, not both.")
    if has_tls and not isinstance(listen, TcpAddress):
        raise SetupError("TLS is for a HOST:PORT. Only you can use a Unix socket in any case.")
    if not listen.is_local and (flags.no_auth or not has_tls):
        lacking = "a token" if has_tls else "TLS"
        if not flags.insecure:
            way = (
                "drop --no-auth"
                if has_tls
                else "add --tls-self-signed, or --tls-cert and --tls-key"
            )
            raise SetupError(
                f"Refusing to listen on {listen} without {lacking}: whoever gets in can run code "
                f"as you. Either {way}; or, on a network that you trust, add --insecure."
            )
        logging.warning(
            "Listening on %s without %s.", listen, "a token" if flags.no_auth else "TLS"
        )


def _given_token(file: pathlib.Path | None) -> str:
    token = _read_token(file) if file else credentials.token_from_environment()
    if 0 < len(token) < _SHORTEST_GOOD_TOKEN:
        logging.warning("The token is short enough to guess. `openssl rand -hex 24` makes one.")
    return token


def _read_token(file: pathlib.Path) -> str:
    try:
        with open(file, "rb") as opened:
            data = opened.read(_MAX_TOKEN_FILE_BYTES)
        if file.stat().st_mode & 0o004:
            logging.warning("Every user can read %s. Run `chmod o-r` on it.", file)
    except OSError as error:
        raise SetupError(f"Cannot read --token-file {str(file)!r}: {error.strerror}.") from None
    encoding = "utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
    return credentials.checked_token(
        data.decode(encoding, "replace"), f"--token-file {str(file)!r}"
    )
