"""Gives the host's uv if that is new enough, or takes a known one from where pip would."""

import contextlib
import hashlib
import html
import http.client
import io
import netrc
import os
import pathlib
import re
import ssl
import urllib.parse
import urllib.request
import zipfile
from typing import Any

from pathways_plugin.link.install.host import console, pip_settings, survey

_DEFAULT_INDEX = "https://pypi.org/simple"
_ANSWER_SECONDS = 30


def get(request: "dict[str, Any]", settings: pip_settings.Settings, path: pathlib.Path) -> str:
    """`path` is where a fetched one goes."""
    release, own = request["uv"], survey.find("uv")
    if own and _numbers(survey.ask(own, "--version")) >= _numbers(release):
        return own
    advice = f"put uv {release} or later on the path there, or in ~/.local/bin."
    kind = f"{os.uname().sysname} {os.uname().machine}"
    if kind not in request["uv_wheels"]:
        raise console.Refusal(f"JAX has no build for {kind}. If your index has one, {advice}")
    tag, digest = request["uv_wheels"][kind]
    name, failures = f"uv-{release}-py3-none-{tag}.whl", ""
    indexes = [] if settings.no_index else [settings.index or _DEFAULT_INDEX]
    pages = [f"{index.rstrip('/')}/uv/" for index in indexes + settings.extra_indexes]
    console.say(f"  fetching uv {release}")
    for page in settings.links + pages:
        try:
            wheel = _download(page, name, settings)
            found = hashlib.sha256(wheel).hexdigest()
            if found != digest:
                raise ValueError(f"its file has the SHA-256 {found}, and the real one has {digest}")
        except (OSError, ValueError, http.client.HTTPException) as error:
            failures += pip_settings.without_logins(f"  {page}: {error}\n")
            continue
        path.write_bytes(zipfile.ZipFile(io.BytesIO(wheel)).read(f"uv-{release}.data/scripts/uv"))
        path.chmod(0o700)
        return str(path)
    raise console.Refusal(
        f"No package index supplied {name}:\n{failures}Check that host's network and proxy, add "
        f"that file to pip's index or find-links there, or {advice}"
    )


def _numbers(version: str) -> "list[int]":
    return [int(number) for number in re.findall(r"\d+", version)[:3]]


def _download(page: str, name: str, settings: pip_settings.Settings) -> bytes:
    """The file `name`, from a folder or from a page of links."""
    opener, page = _opener(page, settings), pip_settings.without_logins(page)
    if page.startswith("file:"):
        folder = pathlib.Path(urllib.parse.unquote(urllib.parse.urlsplit(page).path))
        if (folder / name).exists():
            return (folder / name).read_bytes()
        page = (folder / "index.html" if folder.is_dir() else folder).as_uri()
    with opener.open(page, timeout=_ANSWER_SECONDS) as reply:
        page, text = reply.geturl(), reply.read().decode()
    link = re.search(f"""href=["']([^"'#]*{re.escape(name)}[^"'#]*)""", text)
    if not link:
        raise ValueError("it lists no such file")
    url = urllib.parse.urljoin(page, html.unescape(link.group(1)))
    with opener.open(url, timeout=_ANSWER_SECONDS) as reply:
        return bytes(reply.read())


def _opener(url: str, settings: pip_settings.Settings) -> urllib.request.OpenerDirector:
    parts, logins = urllib.parse.urlsplit(url), urllib.request.HTTPPasswordMgrWithPriorAuth()
    place = parts.netloc.rpartition("@")[2]
    user, password = (urllib.parse.unquote(one or "") for one in (parts.username, parts.password))
    if not user:
        with contextlib.suppress(OSError, netrc.NetrcParseError):
            entry = netrc.netrc(os.environ.get("NETRC")).authenticators(parts.hostname or "")
            user, password = (entry[0], entry[2] or "") if entry else ("", "")
    if user:
        logins.add_password(None, f"{parts.scheme}://{place}/", user, password, True)
    tls = ssl.create_default_context(cafile=settings.authorities or None)
    if {place, parts.hostname} & set(settings.trusted_hosts):
        tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
    if settings.client_certificate:
        tls.load_cert_chain(settings.client_certificate)
    proxies = dict.fromkeys(("http", "https"), settings.proxy) if settings.proxy else None
    opener = urllib.request.build_opener(
        urllib.request.ProxyHandler(proxies),
        urllib.request.HTTPSHandler(context=tls),
        urllib.request.HTTPBasicAuthHandler(logins),
    )
    opener.addheaders.append(("Accept", "text/html, */*;q=0.1"))
    return opener
