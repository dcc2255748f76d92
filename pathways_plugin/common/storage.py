"""Where checkpoints and profiles go: an absolute path, or a place in an object store."""

import json
import os
import posixpath
import re
from collections.abc import Iterator, Sequence
from typing import Any

from pathways_plugin.common import config
from pathways_plugin.common.errors import Code, SetupError, StatusError, invalid
from pathways_plugin.common.specs import StorageFault

_URL = re.compile(r"(\w+)://([^/]*)(.*)", re.DOTALL)
_BUCKET = re.compile(r"[A-Za-z0-9][\w.-]*", re.ASCII)
_FAULT_MARK = "\npathways_plugin fault: "

ERRORS = (ValueError, TypeError, IndexError)  # What TensorStore raises.


def is_url(location: str) -> bool:
    return _URL.fullmatch(location) is not None


def resolve(location: str) -> str:
    """With no `..` and no links, so that what is checked is what is opened."""
    location = location.removeprefix("file://")
    if url := _URL.fullmatch(location):
        scheme, bucket, path = url.groups()
        if scheme not in ("gs", "s3") or not _BUCKET.fullmatch(bucket):
            raise invalid(f"{location!r} is neither gs://BUCKET/PATH nor s3://BUCKET/PATH.")
        return f"{scheme}://{bucket}{posixpath.normpath('/' + path.lstrip('/')).rstrip('/')}"
    if not os.path.isabs(location) or "\0" in location:
        raise invalid(f"{location!r} is not an absolute path.")
    return os.path.realpath(location)


def kvstore(location: str) -> dict[str, Any]:
    """TensorStore's name for it. A folder's location has to end in a slash."""
    if not (url := _URL.fullmatch(location)):
        return {"driver": "file", "path": location}
    scheme, bucket, path = url.groups()
    options = config.s3_options() if scheme == "s3" else {"driver": config.gcs_driver()}
    return {"driver": "s3", "bucket": bucket, "path": path.lstrip("/"), **options}


class Roots:
    """The places that `--storage-root` allows. Without any, every place is allowed."""

    def __init__(self, roots: Sequence[str] = (), are_checked: bool = False) -> None:
        self.locations = list(roots if are_checked else map(_checked_root, roots))

    def admit(self, location: str) -> str:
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
        """XLA opens it itself, and takes a relative path from the server's working folder."""
        if self.locations:
            self.admit(path if is_url(path) else os.path.join(os.getcwd(), path))

    def admit_tree(self, location: str) -> str:
        """Also follows the links inside it, which can take a while."""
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


def failure(action: str, error: Exception) -> StatusError:
    """Without TensorStore's own code, as DATA_LOSS or NOT_FOUND would read as a lost slice."""
    name, _, reason = str(error).partition(": ")
    if name not in Code.__members__:
        name, reason = "", str(error)
    kept = name in ("PERMISSION_DENIED", "RESOURCE_EXHAUSTED", "INVALID_ARGUMENT")
    reason = re.split(r" \[(?:source locations|tensorstore_spec|os_error_code)", reason)[0]
    return StatusError(
        Code[name] if kept else Code.FAILED_PRECONDITION, f"Cannot {action}: {reason}"
    )


def report(action: str, fault: StorageFault) -> StatusError:
    """Only text reaches the client, so the fault travels as JSON at the end of the message."""
    status = failure(action, fault.error)
    kind = next(kind.__name__ for kind in ERRORS if isinstance(fault.error, kind))
    details = json.dumps([kind, str(fault.error), fault.array, fault.tile])
    return StatusError(status.code, status.message + _FAULT_MARK + details)


def reported_in(message: str) -> StorageFault | None:
    """The reverse of `report`. None for any other error, such as a lost slice."""
    summary, mark, details = message.rpartition(_FAULT_MARK)
    if not mark:
        return None
    (kind, text, array, tile), _ = json.JSONDecoder().raw_decode(details)
    error = {kind.__name__: kind for kind in ERRORS}[kind](text)
    error.add_note(f"A Pathways worker raised this. {summary}")
    return StorageFault(error, array, tile)
