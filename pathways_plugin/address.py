"""Where a server listens, from the ways that people type it."""

import dataclasses
import ipaddress
import os
import re
import urllib.parse

from pathways_plugin.errors import SetupError

_FORMS = "host:port, grpc://host:port, [::1]:port or grpc://unix:/path"
_HOST_AND_PORT = re.compile(
    r"(?:\[([0-9a-f:.]+(?:%\w+)?)\]|([\w.-]+)):([0-9]{1,5})", re.ASCII | re.I
)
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


Address = TcpAddress | UnixAddress


def url(address: Address) -> str:
    return f"grpc://{address}"


def parse(text: str, setting: str, allow_any_port: bool = False) -> Address:
    """`setting` names where the text came from, for errors."""

    def refuse(problem: str) -> SetupError:
        return SetupError(f"{setting} is {text!r}, {problem}. Write it as {_FORMS}.")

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

    match = _HOST_AND_PORT.fullmatch(rest.removeprefix("dns:///"))
    if not match:
        if rest.count(":") > 1 and "[" not in rest:
            raise refuse("but an IPv6 address needs brackets around it")
        raise refuse("which is not a host and a port")
    port = int(match[3])
    if not (0 if allow_any_port else 1) <= port <= 65535:
        raise refuse(f"but there is no port {port}")
    return TcpAddress((match[1] or match[2]).lower(), port)
