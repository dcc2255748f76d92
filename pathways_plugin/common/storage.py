"""Checks the locations of checkpoints and profiles: absolute paths, or URLs in an object store."""

import os
import pathlib
import posixpath
import re
from collections.abc import Iterator, Sequence
from typing import Any

from pathways_plugin.common import config, permissions
from pathways_plugin.common.errors import Code, SetupError, StatusError, invalid

_URL = re.compile(r"(\w+)://([^/]*)(.*)", re.DOTALL)
_BUCKET = re.compile(r"[A-Za-z0-9][\w.-]*", re.ASCII)

ERRORS = (ValueError, TypeError, IndexError)  # What TensorStore raises.


def is_url(location: str) -> bool:
    return _URL.fullmatch(location) is not None


def resolve(location: str) -> str:
    """The canonical form, with no `..` and no links, so that what is checked is what is opened."""
    location = location.removeprefix("file://")
    if url := _URL.fullmatch(location):
        scheme, bucket, path = url.groups()
        if scheme not in ("gs", "s3") or not _BUCKET.fullmatch(bucket):
            raise invalid(f"{location!r} is neither gs://BUCKET/PATH nor s3://BUCKET/PATH.")
        return f"{scheme}://{bucket}{posixpath.normpath('/' + path.lstrip('/')).rstrip('/')}"
    if not os.path.isabs(location) or "\0" in location:
        raise invalid(f"{location!r} is not an absolute path.")
    return os.path.realpath(location)


def check_access(location: str, access: int) -> None:
    """Raises as TensorStore would if the server may not use a folder, but says how to let it."""
    if not is_url(location) and not permissions.may(pathlib.Path(location), access):
        refusal = permissions.refusal(pathlib.Path(location), access)
        raise ValueError(f"PERMISSION_DENIED: {refusal}")


def kvstore(location: str) -> dict[str, Any]:
    """TensorStore's spec for a location. A folder's location has to end in a slash."""
    if not (url := _URL.fullmatch(location)):
        return {"driver": "file", "path": location}
    scheme, bucket, path = url.groups()
    options = config.s3_options() if scheme == "s3" else {"driver": config.gcs_driver()}
    return {"driver": "s3", "bucket": bucket, "path": path.lstrip("/"), **options}


_NAMES_A_FILE = re.compile("_(to|from|dir|directory|file|path)$")  # Matches XLA options' names.


class Roots:
    """The locations that `--storage-root` allows. Without any, every location is allowed."""

    def __init__(self, roots: Sequence[str] = (), are_checked: bool = False) -> None:
        self.locations = list(roots if are_checked else map(_checked_root, roots))

    def admit(self, location: str) -> str:
        """Gives its canonical form, or raises if it is outside the roots."""
        resolved = resolve(location)
        if self.locations and not any(_is_within(resolved, root) for root in self.locations):
            leads = "" if resolved == location else f", which leads to {resolved!r},"
            raise StatusError(
                Code.PERMISSION_DENIED,
                f"{location!r}{leads} is outside this server's --storage-root. Use a place in "
                f"{' or '.join(map(repr, self.locations))}.",
            )
        return resolved

    def admit_for_xla(self, path: str) -> None:
        """For a path that XLA will open, which may be relative to the server's working folder."""
        if self.locations:
            self.admit(path if is_url(path) else os.path.join(os.getcwd(), path))

    def admit_xla_option(self, name: str, value: str) -> None:
        if _NAMES_A_FILE.search(name) and value not in ("", "-"):
            self.admit_for_xla(value)

    def admit_tree(self, location: str) -> str:
        """Like `admit`, but also checks every link inside the folder, which can take a while."""
        resolved = self.admit(location)
        pending, seen = [resolved] if self.locations and not is_url(resolved) else [], set()
        while pending:
            if (folder := pending.pop()) not in seen:
                seen.add(folder)
                pending += map(self.admit, _links_in(folder))
        return resolved


def _links_in(folder: str) -> Iterator[str]:
    for parent, folders, files in os.walk(folder):
        yield from filter(os.path.islink, (os.path.join(parent, n) for n in folders + files))


def _is_within(location: str, root: str) -> bool:
    return f"{location}/".startswith(root.rstrip("/") + "/")


def _checked_root(root: str) -> str:
    try:
        resolved = resolve(root if is_url(root) else os.path.abspath(os.path.expanduser(root)))
    except StatusError as error:
        raise SetupError(f"--storage-root: {error.message}") from None
    if not root or not (is_url(resolved) or os.path.isdir(resolved)):
        raise SetupError(f"--storage-root is {root!r}, which is not a folder. Create it first.")
    return resolved


def error_text(error: object) -> str:
    """TensorStore writes NUL bytes for the slashes in a folder that it could not make. It escapes
    them, and any hexadecimal digits that follow."""

    def unescaped(run: re.Match[str]) -> str:
        return bytes.fromhex(run[0].replace(r"\x", "")).decode().replace("\0", "/")

    return re.sub(r"\\x00(\\x[0346][0-9a-f])*", unescaped, str(error)).replace("\0", "/")


def failure(action: str, error: Exception) -> StatusError:
    """Drops most of TensorStore's codes: elastic training takes NOT_FOUND for a lost slice."""
    name, _, reason = error_text(error).partition(": ")
    if name not in Code.__members__:
        name, reason = "", error_text(error)
    kept = name in ("PERMISSION_DENIED", "RESOURCE_EXHAUSTED", "INVALID_ARGUMENT")
    reason = re.split(r" \[(?:source locations|tensorstore_spec|os_error_code)", reason)[0]
    return StatusError(
        Code[name] if kept else Code.FAILED_PRECONDITION, f"Cannot {action}: {reason}"
    )
