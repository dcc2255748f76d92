"""Decides who `pathways serve` lets in and how, from its flags, and reloads their files."""

import argparse
import contextlib
import pathlib
import socket
import ssl
from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol

from absl import logging

from pathways_plugin.common import address, config, credentials, text_files
from pathways_plugin.common.address import Address, TcpAddress, UnixAddress
from pathways_plugin.common.errors import SetupError
from pathways_plugin.common.users import Users

if TYPE_CHECKING:
    from pathways_plugin.link.certificates import Certificate
    from pathways_plugin.link.token_tls import Authority

_EVERY_ADDRESS = ("0.0.0.0", "::")
_SHORTEST_GOOD_TOKEN = 16
_MAX_TOKEN_FILE_BYTES = 2**16


class _Port(Protocol):
    tls: ssl.SSLContext | None


class Security:
    def __init__(self, flags: argparse.Namespace, listen: Address, bound: Address) -> None:
        """The flags have passed `check_security`. `bound` is `listen` with its real port."""
        self._names: list[str] | None = flags.tls_self_signed
        self._token_file: pathlib.Path | None = flags.token_file
        self._given = "" if flags.no_auth else _given_token(flags.token_file)
        self._token = "" if flags.no_auth else self._given or credentials.new_token()
        self._kept_token: pathlib.Path | None = None
        self._record: credentials.Record | None = None
        self._ports: dict[str, _Port] = {}  # By protocol.
        users_file = None
        if isinstance(bound, TcpAddress) and self._token:
            users_file = flags.users_file or credentials.kept_file(bound, "users")
        if (
            isinstance(listen, TcpAddress)
            and (self._names, flags.tls_from_token) != (None, None)
            and self._token != self._given
        ):
            self._kept_token = credentials.kept_file(listen, "token")
            self._token = _kept_token(self._kept_token)
        self.tcp_users = Users(self._token, users_file)
        if count := len(self.tcp_users.listed()):
            logging.info("Users in %s: %d.", users_file, count)
        # A Unix socket is open to its owner alone.
        needs_token = flags.token_file or isinstance(bound, TcpAddress)
        self.users = self.tcp_users if needs_token else Users()
        host = getattr(bound, "host", "")
        own = [] if host in _EVERY_ADDRESS else [host]
        self._certificate: Certificate | None = None
        self._authority: Authority | None = None
        self._token_names: list[str] = flags.tls_from_token or []
        if flags.tls_from_token is not None:
            from pathways_plugin.link import token_tls

            self._authority = token_tls.Authority(self._token)
            self._token_names = [*self._token_names, *own]
        if flags.tls_cert or self._names is not None:
            from pathways_plugin.link import certificates

            if self._names is None:
                self._certificate = certificates.Certificate(flags.tls_cert, flags.tls_key)
            else:
                self._certificate = certificates.self_signed([*self._names, *own])

    def _tls(self, protocol: str) -> ssl.SSLContext | None:
        if self._authority:
            return self._authority.server_context(self._token_names, protocol)
        return self._certificate.context(protocol) if self._certificate else None

    def protect(self, port: _Port, protocol: str) -> None:
        """Gives it the certificate, if there is one, now and at each reload."""
        port.tls, self._ports[protocol] = self._tls(protocol), port

    def reload(self) -> None:
        """Reads the token, users and certificate again. One whose file is bad is kept as it is."""
        parts: dict[str, Callable[[], None]] = {
            "token": self._reload_token,
            "users": self._reload_users,
            "certificate": self._reload_certificate,
        }
        for name, reload in parts.items():
            try:
                reload()
            except (SetupError, OSError) as error:
                logging.error("Keeping the old %s. %s", name, error)
        logging.info("Reloaded, after SIGHUP.")

    def _reload_token(self) -> None:
        token = self._token
        if self._token_file:
            token = _given_token(self._token_file)
        elif self._kept_token:
            token = _kept_token(self._kept_token)
        if token != self._token:
            if self._authority:  # Its workers and sessions check that on every connection.
                raise SetupError("With --tls-from-token, a new token needs a restart.")
            if self._record:
                self._record.set_token(token)
            self.tcp_users.set_token(token)
            self._token = token
            logging.info("The server's token has changed. Its open sessions and workers go on.")

    def _reload_users(self) -> None:
        before = set(self.users.listed())
        self.users.reload()
        after = set(self.users.listed())
        for users, change in ((before - after, "no longer"), (after - before, "now")):
            for user in users:
                logging.info("The users file %s has the %s %s.", change, user.role, user)

    def _reload_certificate(self) -> None:
        if self._names is None:  # Clients hold copies of a self-signed one, so that stays.
            contexts = {protocol: self._tls(protocol) for protocol in self._ports}
            for protocol, port in self._ports.items():
                port.tls = contexts[protocol]

    def publish(self, server: TcpAddress, on_exit: contextlib.ExitStack) -> None:
        """Stores the token and certificate for this user's clients, and logs what others need."""
        own = self._certificate if self._names is not None else None
        if own:
            logging.info(
                "Other machines need a copy of %s, named in %s. Its SHA-256 fingerprint is %s.",
                *(own.file, config.CA_FILE, own.fingerprint()),
            )
        if not self._token and not own:
            return
        certificate = own.file.read_bytes() if own else None
        if self._authority:
            certificate = self._authority.certificate.encode()
        try:
            self._record = record = credentials.Record(server, self._token, certificate)
        except OSError as error:
            problem = f"Cannot keep the token in {config.state_folder()}: {error}."
            if not self._given:
                raise SetupError(f"{problem} Set XDG_STATE_HOME, or use --token-file.") from None
            logging.warning("%s Your own clients need %s too.", problem, config.TOKEN)
            return
        on_exit.callback(record.remove)
        if self._authority:
            logging.info(
                "Holders of other tokens need a copy of %s, named in %s.",
                *(record.certificate_file, config.CA_FILE),
            )
        if self._token:
            logging.info(
                "`pathways token add` lets a user in. To be the admin elsewhere, set %s to the "
                "contents of %s.",
                *(config.TOKEN, self._kept_token or record.token_file),
            )

    def record_shortcut(self, shortcut: Address) -> None:
        if self._record and isinstance(shortcut, UnixAddress):
            self._record.set_shortcut(shortcut.path)

    def target(self, server: Address) -> str:
        if not isinstance(server, TcpAddress):
            return address.url(server)
        if (names := self._names or self._token_names) or server.host in _EVERY_ADDRESS:
            server = TcpAddress((names or [socket.gethostname().lower()])[0], server.port)
        has_tls = self._certificate or self._authority
        return str(address.TlsTarget(server)) if has_tls else address.url(server)


def check_security(flags: argparse.Namespace, listen: Address) -> None:
    """Checks the flags for security, before any port is bound."""
    self_signed = flags.tls_self_signed is not None
    from_token = flags.tls_from_token is not None
    has_tls = bool(flags.tls_cert or self_signed or from_token)
    if from_token and (flags.tls_cert or self_signed or flags.no_auth):
        raise SetupError("--tls-from-token goes with no other --tls flag, and not with --no-auth.")
    if bool(flags.tls_cert) != bool(flags.tls_key):
        raise SetupError("--tls-cert and --tls-key go together.")
    if flags.tls_cert and self_signed:
        raise SetupError("Give either --tls-cert or --tls-self-signed, not both.")
    if flags.no_auth and flags.token_file:
        raise SetupError("Give either --token-file or --no-auth, not both.")
    if flags.users_file and (flags.no_auth or not isinstance(listen, TcpAddress)):
        raise SetupError("--users-file is for a server on a HOST:PORT, without --no-auth.")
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


def _kept_token(file: pathlib.Path) -> str:
    """The token of a server which makes its own certificate. It is made if it is not there."""
    try:
        if not file.exists():
            credentials.write_privately(file, f"{credentials.new_token()}\n")
    except OSError as error:
        raise SetupError(
            f"Cannot keep the token in {file}: {error}. Set XDG_STATE_HOME, or use --token-file."
        ) from None
    return _read_token(file, "the server's token file")


def _read_token(file: pathlib.Path, what: str = "--token-file") -> str:
    try:
        with open(file, "rb") as opened:
            data = opened.read(_MAX_TOKEN_FILE_BYTES)
        if file.stat().st_mode & 0o004:
            logging.warning("Every user can read %s. Run `chmod o-r` on it.", file)
    except OSError as error:
        raise SetupError(f"Cannot read {what} {str(file)!r}: {error.strerror}.") from None
    return credentials.checked_token(text_files.decode(data), f"{what} {str(file)!r}")
