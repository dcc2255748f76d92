"""Where the host's pip gets packages and whom it trusts, which uv does not read by itself."""

import configparser
import os
import pathlib
import re
import ssl
import urllib.parse

from pathways_plugin.link.install.host import console


class Settings:
    def __init__(self, scratch: pathlib.Path) -> None:
        found = _read()
        self.no_index = found.get("no-index", "").lower() in ("1", "true", "yes", "on", "y", "t")
        self.index = "" if self.no_index else _url(found.get("index-url", ""))
        self.extra_indexes = [] if self.no_index else _urls(found.get("extra-index-url", ""))
        self.links = _urls(found.get("find-links", ""))
        self.trusted_hosts = found.get("trusted-host", "").split()
        self.proxy = found.get("proxy", "")
        self.client_certificate = os.path.expanduser(found.get("client-cert", ""))
        self.authorities = _gather_authorities(found.get("cert"), scratch / "authorities.pem")

    def for_uv(self) -> "dict[str, str]":
        """As variables, since any user can read a command line, and a URL may have a password."""
        variables = {
            "UV_DEFAULT_INDEX": self.index,
            "UV_INDEX": " ".join(self.extra_indexes),
            "UV_FIND_LINKS": ",".join(link.replace(",", "%2C") for link in self.links),
            # pip takes the best release that any index has, and uv the first index that has any.
            "UV_INDEX_STRATEGY": "unsafe-best-match" if self.extra_indexes or self.links else "",
            "UV_INSECURE_HOST": " ".join(self.trusted_hosts),
            "SSL_CERT_FILE": self.authorities,
            "SSL_CLIENT_CERT": self.client_certificate,
            "HTTP_PROXY": self.proxy,
            "HTTPS_PROXY": self.proxy,
        }
        return {name: value for name, value in variables.items() if value}


def without_logins(text: str) -> str:
    return re.sub(r"//[^/\s]*@", "//", text)


def _read() -> "dict[str, str]":
    """From the files and variables that pip reads, in its order."""
    named = os.environ.get("PIP_CONFIG_FILE", "")
    shared = (os.environ.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(os.pathsep)
    own = os.environ.get("XDG_CONFIG_HOME") or "~/.config"
    paths = [*(f"{folder}/pip/pip.conf" for folder in shared), "/etc/pip.conf"]
    paths += [named] if os.path.exists(named) else ["~/.pip/pip.conf", f"{own}/pip/pip.conf"]
    parser = configparser.RawConfigParser()
    for path in map(os.path.expanduser, paths if named != os.devnull else []):
        try:
            parser.read(path, "utf-8")
        except (configparser.Error, UnicodeError):  # Its text may quote a password.
            raise console.Refusal(f"{path} is not a valid pip.conf. Correct it.") from None
    pairs = [
        pair for part in ("global", "install") if part in parser for pair in parser.items(part)
    ]
    pairs += [(name[4:], value) for name, value in os.environ.items() if name.startswith("PIP_")]
    return {name.lower().replace("_", "-").lstrip("-"): value for name, value in pairs if value}


def _url(place: str) -> str:
    if place and not re.match("file:|.*://", place):
        return pathlib.Path(os.path.expanduser(place)).absolute().as_uri()
    try:
        _ = urllib.parse.urlsplit(place).port
    except ValueError:  # Its text may quote a password.
        raise console.Refusal(
            "A URL in pip's settings there has no valid host and port. If it has a password, "
            "write / in that as %2F, # as %23 and ? as %3F."
        ) from None
    return place


def _urls(places: str) -> "list[str]":
    """Leaves out folders that do not exist, which pip passes over and uv stops at."""
    parts = {url: urllib.parse.urlsplit(url) for url in map(_url, places.split())}
    return [
        url
        for url, part in parts.items()
        if part.scheme != "file" or os.path.exists(urllib.parse.unquote(part.path))
    ]


def _gather_authorities(named: "str | None", bundle: pathlib.Path) -> str:
    """pip's and the system's, in one file. The index may need the one, and Python the other."""
    named = named or os.environ.get("REQUESTS_CA_BUNDLE") or os.environ.get("CURL_CA_BUNDLE")
    data = b""
    for name in filter(None, [named, ssl.get_default_verify_paths().cafile]):
        path = pathlib.Path(os.path.expanduser(name))
        if not path.exists():
            raise console.Refusal(f"pip's certificates there, {path}, are missing. Correct `cert`.")
        for file in path.glob("*.[0-9]") if path.is_dir() else [path]:
            data += file.read_bytes() + b"\n"
    bundle.write_bytes(data)
    return str(bundle) if data else ""
