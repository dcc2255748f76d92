"""Where a server listens, from the ways that people type it."""

import dataclasses
import ipaddress
import os
import re
import urllib.parse
from collections.abc import Callable

from pathways_plugin.common.errors import SetupError

_Refuse = Callable[[str], SetupError]

_FORMS = "host:port, grpc://host:port, [::1]:port or grpc://unix:/path"
_HOST_AND_PORT = re.compile(
    r"(?:\[([0-9a-f:.]+(?:%\w+)?)\]|([\w.-]+)):([0-9]{1,5})", re.ASCII | re.I
)
_TARGET_FORMS = _FORMS.replace(" or", ", grpcs://host:port, ssh://[user@]host[:port] or")
# These allow nothing that ssh could read as an option, or a ProxyCommand's shell as another
# command. For a user's name, that is the rule of OpenSSH since 9.6. A colon would begin a password.
_SSH_DESTINATION = re.compile(
    r"(?:([^:]+)@)?(?:\[([0-9a-f:.]+)\]|(\w[\w.+-]*))(?::([0-9]{1,5}))?", re.ASCII | re.I
)
_UNFIT_IN_USER = re.compile(r"""['`";&<>|(){}]|(^|\s)-|\\$""")
MAX_SOCKET_PATH_BYTES = 103  # macOS's limit; Linux allows 107.


@dataclasses.dataclass(frozen=True)
class TcpAddress:
    host: str
    port: int

    @property
    def is_local(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


@dataclasses.dataclass(frozen=True)
class UnixAddress:
    path: str
    is_local = True

    def __str__(self) -> str:
        return f"unix:{urllib.parse.quote(os.fsencode(self.path))}"  # gRPC reads it as a URI.


@dataclasses.dataclass(frozen=True)
class TlsTarget:
    address: TcpAddress

    def __str__(self) -> str:
        return f"grpcs://{self.address}"


@dataclasses.dataclass(frozen=True)
class SshTarget:
    user: str | None
    host: str
    port: int | None

    def __str__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        user = f"{self.user}@".replace("%", "%25").replace(":", "%3A") if self.user else ""
        return f"ssh://{user}{host}" + (f":{self.port}" if self.port else "")


Address = TcpAddress | UnixAddress
Target = Address | TlsTarget | SshTarget


def url(address: Address) -> str:
    return f"grpc://{address}"


def parse_target(text: str, setting: str) -> Target:
    """`setting` names where the text came from, for errors."""
    refuse = _refusal(text, setting, _TARGET_FORMS)
    scheme, _, rest = text.strip().partition("://")
    if scheme.lower() == "grpcs":
        return TlsTarget(_host_and_port(rest.rstrip("/"), refuse, lowest_port=1))
    if scheme.lower() != "ssh":
        return _address(text, refuse, lowest_port=1)
    match = _SSH_DESTINATION.fullmatch(rest.rstrip("/"))
    user = urllib.parse.unquote(match[1] or "") if match else ""
    if not match or _UNFIT_IN_USER.search(user) or not user.isprintable():
        raise refuse("which is not a plain user, host and port")
    if match[4] and not 1 <= int(match[4]) <= 65535:
        raise refuse(f"but there is no port {match[4]}")
    return SshTarget(user or None, match[2] or match[3], int(match[4]) if match[4] else None)


def parse_listening(text: str, setting: str) -> Address:
    return _address(text, _refusal(text, setting, _FORMS), lowest_port=0)


def _refusal(text: str, setting: str, forms: str) -> _Refuse:
    shown = re.sub("(?<=//).*@", "...@", text)  # Hides any password or token.
    return lambda problem: SetupError(f"{setting} is {shown!r}, {problem}. Write it as {forms}.")


def _address(text: str, refuse: _Refuse, lowest_port: int) -> Address:
    rest = text.strip()
    scheme, separator, tail = rest.partition("://")
    if separator and scheme.lower() == "grpc":
        rest = tail
    elif separator and scheme.lower() != "unix":
        raise refuse(f"but the scheme {scheme!r} is not supported")
    rest = rest.rstrip("/")

    if rest.lower().startswith("unix:"):
        path = os.fsdecode(urllib.parse.unquote_to_bytes(os.fsencode(rest[len("unix:") :])))
        path = re.sub("^/+", "/", path)
        if not path or "\0" in path:
            raise refuse("which names no socket")
        if len(os.fsencode(os.path.abspath(path))) > MAX_SOCKET_PATH_BYTES:
            raise refuse(f"but a socket's path can have only {MAX_SOCKET_PATH_BYTES} bytes")
        return UnixAddress(os.path.abspath(path))
    return _host_and_port(rest.removeprefix("dns:///"), refuse, lowest_port)


def _host_and_port(rest: str, refuse: _Refuse, lowest_port: int) -> TcpAddress:
    match = _HOST_AND_PORT.fullmatch(rest)
    if not match:
        if rest.count(":") > 1 and "[" not in rest:
            raise refuse("but an IPv6 address needs brackets around it")
        raise refuse("which is not a host and a port")
    port = int(match[3])
    if not lowest_port <= port <= 65535:
        raise refuse(f"but there is no port {port}")
    return TcpAddress((match[1] or match[2]).lower(), port)


def listener_of(target: Address | TlsTarget) -> Address:
    return target.address if isinstance(target, TlsTarget) else target


@dataclasses.dataclass(frozen=True)
class Endpoint:
    address: Address
    token: str = dataclasses.field(default="", repr=False)
    tunnel_to: str = ""  # The real target, if `address` is only the near end of a tunnel.
    close: Callable[[], object] = lambda: None
    is_private: bool = False  # A child process serves it, and restores a removed socket.
    has_link: bool = False  # That process is the near end of a link.
    is_behind_proxy: bool = False  # An HTTP/2 proxy answered the request for a link.
    is_own: bool = False  # It is the user's own server on an ssh:// host, reached from anywhere.

    @property
    def is_on_this_machine(self) -> bool:
        return self.address.is_local and not self.tunnel_to

    @property
    def is_over_ssh(self) -> bool:
        return self.tunnel_to.startswith("ssh://")

    @property
    def for_jaxlib(self) -> Address:
        """A near end has a second socket, by which it knows jaxlib's connections from ours."""
        if self.has_link and isinstance(self.address, UnixAddress):
            return UnixAddress(os.path.join(os.path.dirname(self.address.path), "jaxlib"))
        return self.address

    def __str__(self) -> str:
        return self.tunnel_to or str(self.address)
