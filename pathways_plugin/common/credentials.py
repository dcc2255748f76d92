"""Tokens, and the records that let a user's clients find that user's servers on one machine.

A record is a private folder with a server's token and, if it made its own, its certificate. The
server keeps the token's file locked. Without that lock the record is stale, and its token must not
go to whoever has the port now.
"""

import contextlib
import dataclasses
import fcntl
import os
import pathlib
import re
import secrets
import shutil
import socket
import tempfile

from pathways_plugin.common import config
from pathways_plugin.common.address import TcpAddress
from pathways_plugin.common.errors import SetupError

TOKEN_HEADER, TOKEN_PREFIX = "authorization", "Bearer "

_TOKEN = re.compile(r"[!-~]{1,1024}")  # It has to fit in a header.
_TOKEN_FILE, _CERTIFICATE_FILE, _SHORTCUT = "token", "certificate.pem", "socket"


@dataclasses.dataclass(frozen=True)
class Caller:
    """Who a token stands for. The server's own token has no name, and is an admin's."""

    name: str
    is_admin: bool
    digest: str = dataclasses.field(default="", repr=False)  # Empty where no token is needed.

    @property
    def role(self) -> str:
        return "admin" if self.is_admin else "user"

    @property
    def token_id(self) -> str:
        """Keeps users' caches apart, even if an admin gives a name to somebody else."""
        return self.name and self.digest

    def owner(self, stated: str) -> str:
        """A name that a client only states never stands for the user who has that token."""
        return f"token {self.name}" if self.name else f"stated {stated}"

    def is_same_user(self, other: "Caller") -> bool:
        return self.name == other.name

    def __str__(self) -> str:
        return repr(self.name) if self.name else "the admin"


NOBODY = Caller("", is_admin=False)  # Has shown no token.
ADMIN = Caller("", is_admin=True)  # Anyone, on a server that needs no token.


def new_token() -> str:
    return secrets.token_urlsafe(24)


def checked_token(text: str, source: str) -> str:
    if not _TOKEN.fullmatch(token := text.strip()):
        raise SetupError(
            f"{source} does not hold a token, which is one word of up to 1,024 printable ASCII "
            "characters. `openssl rand -hex 24` makes one."
        )
    return token


def token_from_environment() -> str:
    return checked_token(config.token(), config.TOKEN) if config.token() else ""


@dataclasses.dataclass(frozen=True)
class Found:
    token: str = dataclasses.field(default="", repr=False)
    certificate_file: str = ""
    shortcut: str = ""  # A Unix socket of the same server's.


def find(server: TcpAddress) -> Found:
    for host in _hosts_that_serve(server):
        folder = _folder(TcpAddress(host, server.port))
        with contextlib.suppress(OSError), open(folder / _TOKEN_FILE, errors="replace") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                certificate = folder / _CERTIFICATE_FILE
                return Found(
                    file.read().strip(),
                    str(certificate) if certificate.exists() else "",
                    os.readlink(link) if (link := folder / _SHORTCUT).is_symlink() else "",
                )
    return Found()


class Record:
    def __init__(self, server: TcpAddress, token: str, certificate: bytes | None) -> None:
        self._folder = _folder(server)
        self.token_file = self._folder / _TOKEN_FILE
        self.certificate_file = self._folder / _CERTIFICATE_FILE
        shutil.rmtree(self._folder, ignore_errors=True)
        self._folder.mkdir(0o700, parents=True)
        if certificate:
            self.certificate_file.write_bytes(certificate)
        self._lock = os.open(self.token_file, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        self.set_token(token)
        fcntl.flock(self._lock, fcntl.LOCK_EX)

    def set_token(self, token: str) -> None:
        """Rewrites the file in place, as the lock is on this very file."""
        os.ftruncate(self._lock, os.pwrite(self._lock, f"{token}\n".encode(), 0))

    def set_shortcut(self, socket_path: str) -> None:
        (self._folder / _SHORTCUT).symlink_to(socket_path)

    def remove(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)


def _folder(server: TcpAddress) -> pathlib.Path:
    """A record's folder. Its name includes this machine's, as machines may share a home folder."""
    return config.state_folder() / f"{socket.gethostname()}-{server.host}-{server.port}"


def kept_file(server: TcpAddress, kind: str) -> pathlib.Path:
    """A file that, unlike a record, is left for the next server on that port."""
    return config.state_folder() / "servers" / f"{socket.gethostname()}-{server.port}.{kind}"


def _hosts_that_serve(server: TcpAddress) -> list[str]:
    """The `--listen` hosts with which a server on this machine would answer at that address."""
    host = "127.0.0.1" if server.host == "localhost" else server.host
    if server.is_local or host == socket.gethostname().lower():
        return [host, "::"] if ":" in host else [host, "0.0.0.0", "::"]
    return [host]


def as_headers(token: str) -> dict[str, str]:
    return {TOKEN_HEADER: TOKEN_PREFIX + token} if token else {}


def token_in(header: bytes) -> bytes:
    return header.removeprefix(TOKEN_PREFIX.encode())


def write_privately(file: pathlib.Path, text: str) -> None:
    """All at once, so that a crash leaves the old contents or the new."""
    file = file.resolve()  # Or a symbolic link would be replaced.
    file.parent.mkdir(0o700, parents=True, exist_ok=True)
    descriptor, draft = tempfile.mkstemp(prefix=f"{file.name}.", dir=file.parent)
    try:
        with open(descriptor, "w") as opened:
            opened.write(text)
            opened.flush()
            os.fsync(descriptor)
        os.replace(draft, file)
    except OSError:
        os.unlink(draft)
        raise
