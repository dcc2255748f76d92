"""Fetches pip from the index that it would use. Debian's python3 has no pip or ensurepip."""

import base64
import configparser
import contextlib
import hashlib
import html
import http.client
import os
import pathlib
import re
import ssl
import urllib.error
import urllib.parse
import urllib.request

from pathways_plugin.link.install.host import console

WHEEL = "pip-26.3.1-py3-none-any.whl"
SHA256 = "5a08f47025d7d2502ca1434017098ba9ad26ab253cbfde8065aa4accc0d22afb"
_DEFAULT_INDEX = "https://pypi.org/simple"
_ANSWER_SECONDS = 30


def settings() -> "dict[str, str]":
    """pip's own, from the files and variables that it reads, in its order."""
    named = os.environ.get("PIP_CONFIG_FILE", "")
    shared = (os.environ.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(os.pathsep)
    own = os.environ.get("XDG_CONFIG_HOME") or "~/.config"
    paths = [*(f"{folder}/pip/pip.conf" for folder in shared), "/etc/pip.conf"]
    paths += [named] if os.path.exists(named) else ["~/.pip/pip.conf", f"{own}/pip/pip.conf"]
    parser = configparser.RawConfigParser()
    with contextlib.suppress(configparser.Error, UnicodeError):  # pip will say what is wrong.
        parser.read(map(os.path.expanduser, paths if named != os.devnull else []))
    pairs = [
        pair for part in ("global", "install") if part in parser for pair in parser.items(part)
    ]
    pairs += [(name[4:], value) for name, value in os.environ.items() if name.startswith("PIP_")]
    return {name.lower().replace("_", "-"): value for name, value in pairs if value}


def fetch(folder: pathlib.Path) -> pathlib.Path:
    configured = settings()
    index = configured.get("index-url", _DEFAULT_INDEX).rstrip("/")
    shown = re.sub("//[^/]*@", "//", index)
    advice = (
        "Name an index that has it in pip's configuration there, or install python3-venv or uv."
    )
    if configured.get("no-index", "").lower() in ("1", "true", "yes", "on"):
        raise console.Refusal(f"Its Python has no pip, and pip's no-index is set. {advice}")
    console.say(f"  fetching pip from {shown}")
    try:
        content = _download(index, configured)
    except (OSError, ValueError, http.client.HTTPException) as error:
        if isinstance(error, urllib.error.HTTPError):
            error.close()
        raise console.Refusal(
            f"Its Python has no pip, and the package index {shown} did not supply {WHEEL}: "
            f"{error}. Check that host's network and proxy. {advice}"
        ) from None
    (folder / WHEEL).write_bytes(content)
    return folder / WHEEL


def _download(index: str, configured: "dict[str, str]") -> bytes:
    parts = urllib.parse.urlsplit(index)
    login, _, place = parts.netloc.rpartition("@")
    proxies = (
        dict.fromkeys(("http", "https"), configured["proxy"]) if "proxy" in configured else None
    )
    authorities = configured.get("cert") or os.environ.get("REQUESTS_CA_BUNDLE")
    opener = urllib.request.build_opener(
        urllib.request.ProxyHandler(proxies),
        urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=authorities)),
    )

    def get(url: str) -> "tuple[str, bytes]":
        request = urllib.request.Request(url, headers={"Accept": "text/html, */*;q=0.1"})
        if login and urllib.parse.urlsplit(url)[:2] == (parts.scheme, place):
            secret = urllib.parse.unquote_to_bytes(login if ":" in login else f"{login}:")
            basic = f"Basic {base64.b64encode(secret).decode()}"
            request.add_unredirected_header("Authorization", basic)
        with opener.open(request, timeout=_ANSWER_SECONDS) as reply:
            return reply.geturl(), reply.read()

    listing = "pip/index.html" if parts.scheme == "file" else "pip/"
    url, page = get(f"{parts.scheme}://{place}{parts.path}/{listing}")
    link = re.search(f"""href=["']([^"'#]*{re.escape(WHEEL)}[^"'#]*)""", page.decode())
    if not link:
        raise ValueError("it lists no such file")
    _, content = get(urllib.parse.urljoin(url, html.unescape(link.group(1))))
    found = hashlib.sha256(content).hexdigest()
    if found != SHA256:
        raise ValueError(f"its file has the SHA-256 {found}, and the real one has {SHA256}")
    return content
