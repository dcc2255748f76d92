"""Checks the locations of checkpoints and profiles: absolute paths, or URLs in an object store."""

import contextlib
import copy
import os
import pathlib
import posixpath
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from pathways_plugin.common import config, permissions
from pathways_plugin.common.errors import Code, SetupError, StatusError, invalid
from pathways_plugin.common.user_folders import SCHEME, UserFolder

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
# XLA splits its flags at white space, and takes quotes only around a whole value.
_FLAG = re.compile(r"""--(\w+)(?:=('[^']*'|"[^"\\]*"|[^\s'"]\S*|))?(?:\s+|$)""", re.ASCII)


class Roots:
    """The locations that a client may name: those in `--storage-root`, or else any, but never the
    server's own tokens, keys and caches."""

    def __init__(
        self,
        roots: Sequence[str] = (),
        private: Iterable[str | os.PathLike[str] | None] = (),
        are_checked: bool = False,
    ) -> None:
        self.locations = list(roots if are_checked else map(_checked_root, roots))
        # /proc has the server's environment, and so its token.
        own = config.state_folder(), config.cache_folder(), "/proc"
        self.private = [os.path.realpath(path) for path in (*own, *private) if path]
        self._user: UserFolder | None = None

    def for_user(self, user: UserFolder, location: str) -> "Roots":
        """The rules for one of that user's locations, and for whatever it leads to. A
        `pathways://` path needs a storage root to leave the user's folder, unless it is an admin's.
        """
        roots, own = copy.copy(self), os.path.realpath(user.always_open)
        roots._user = user
        if self.locations or (user.others and location.startswith(SCHEME)):
            roots.locations = [*self.locations, own]
        return roots

    def expand(self, location: str) -> str:
        return self._user.expand(location) if self._user else location

    def admit(self, location: str) -> str:
        """Gives its canonical form, or raises."""
        resolved = self.refuse_if_private(location := self.expand(location))
        if self.locations and not any(_is_within(resolved, root) for root in self.locations):
            is_user = bool(self._user and self._user.others)
            outside = "your folder and " * is_user + "this server's --storage-root"
            places = " or ".join(map(repr, self.locations))
            raise _refusal(location, f"is outside {outside}. Use a place in {places}")
        return resolved

    def refuse_if_private(self, location: str, or_above: bool = False) -> str:
        """Gives its canonical form. `or_above` is for a folder whose files the client names."""
        resolved = resolve(location)

        def reaches(path: str) -> bool:
            return _is_within(resolved, path) or (or_above and _is_within(path, resolved))

        if any(map(reaches, self.private)):
            raise _refusal(
                location, "reaches the server's own tokens, keys or caches. Use another place"
            )
        if (user := self._user) and user.others:
            others, own = map(os.path.realpath, (user.others, user.path))
            if reaches(others) and not _is_within(resolved, own):
                raise _refusal(location, f"reaches other users' folders. Yours is {own!r}")
        return resolved

    def admit_for_xla(self, path: str) -> None:
        """Checks a path that XLA will open. It may be relative to the server's working folder."""
        if self.locations or not is_url(path) or path.startswith("file:"):
            place = self.admit(path if is_url(path) else os.path.join(os.getcwd(), path))
            # XLA would write a dump through a link that has its name.
            with contextlib.suppress(OSError), os.scandir(place) as entries:
                for entry in entries:
                    if entry.is_symlink():
                        self.refuse_if_private(entry.path)

    def admit_xla_option(self, name: str, value: str) -> None:
        if _NAMES_A_FILE.search(name) and value not in ("", "-"):
            self.admit_for_xla(value)
        for part in re.split("[,=]", value):  # XLA may have others that take a path, or a list.
            if "/" in part and not is_url(part):
                self.refuse_if_private(os.path.join(os.getcwd(), part))

    def admit_xla_flags(self, text: str) -> None:
        at = 0
        while at < len(text):
            if not (flag := _FLAG.match(text, at)) or "\0" in flag[0]:
                raise invalid(
                    f"XLA_FLAGS has {text[at : at + 60]!r}, where --name or --name=value belongs."
                )
            value, at = flag[2] or "", flag.end()
            self.admit_xla_option(flag[1], value[1:-1] if value.startswith(("'", '"')) else value)

    def admit_tree(self, location: str) -> str:
        """Like `admit`, but also checks every link inside the folder, which can take a while."""
        resolved = self.admit(location)
        pending, seen = [] if is_url(resolved) else [resolved], set()
        while pending:
            if (folder := pending.pop()) not in seen:
                seen.add(self.refuse_if_private(folder, or_above=True))
                pending += map(self.admit, _links_in(folder))
        return resolved


def _refusal(location: str, reason: str) -> StatusError:
    leads = "" if (resolved := resolve(location)) == location else f", which leads to {resolved!r},"
    return StatusError(Code.PERMISSION_DENIED, f"{location!r}{leads} {reason}.")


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
