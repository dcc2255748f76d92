"""This very package as a wheel, and what it needs beside it, from a normal or editable install."""

import base64
import hashlib
import io
import pathlib
import re
import sys
import zipfile
from typing import Any

import importlib_metadata

from pathways_plugin.common import versions

_NAME = "pathways-plugin"
_ROOT = pathlib.Path(__file__).parents[3]
# What these write on one side is read on the other, so the host gets the client's releases.
_SAME_RELEASE = "jax", "jaxlib", "orbax-checkpoint", "cloudpickle"
_WHEEL = b"Wheel-Version: 1.0\nGenerator: pathways\nRoot-Is-Purelib: true\nTag: py3-none-any\n"


def files() -> dict[str, bytes]:
    """The wheel's contents, less its RECORD. Empty if the package was never installed."""
    try:
        distribution = importlib_metadata.distribution(_NAME)
    except importlib_metadata.PackageNotFoundError:
        return {}
    found = {
        path.relative_to(_ROOT).as_posix(): path.read_bytes()
        for folder in ("pathways_plugin", "jax_plugins/pathways")
        for path in sorted((_ROOT / folder).rglob("[!.]*"))
        if path.is_file() and path.parent.name != "__pycache__"
    }
    for name in ("METADATA", "entry_points.txt", "licenses/LICENSE"):
        if text := distribution.read_text(name):
            found[f"{_stem()}.dist-info/{name}"] = text.encode()
    return {**found, f"{_stem()}.dist-info/WHEEL": _WHEEL}


def wheel(contents: dict[str, bytes]) -> bytes:
    record = f"{_stem()}.dist-info/RECORD"
    with zipfile.ZipFile(data := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in contents.items():
            archive.writestr(name, content)
        archive.writestr(record, f"{_record(contents)}{record},,\n")
    return data.getvalue()


def describe(contents: dict[str, bytes]) -> dict[str, Any]:
    """What the host needs in order to find the right environment, or to make it."""
    lines = (importlib_metadata.requires(_NAME) or []) if contents else []
    names = [re.split(r"[^\w.-]", line)[0] for line in lines if ";" not in line]
    releases = {name: release for name in {*names, *_SAME_RELEASE} if (release := _release(name))}
    same = [f"{name}=={releases[name]}" for name in _SAME_RELEASE if name in releases]
    # The client's release of the rest may have no build for the host, which then takes an older.
    others = [f"{name}<={releases[name]}" for name in sorted(releases.keys() - _SAME_RELEASE)]
    return {
        "jax": releases.get("jax", "unknown"),
        "requirements": same + others,
        "wheel": f"{_stem()}-py3-none-any.whl",
        "digest": hashlib.sha256(f"{_record(contents)}{same}".encode()).hexdigest()[:12],
        "python": sys.version_info.minor,
        "oldest_python": max(map(_oldest_python, (_NAME, *_SAME_RELEASE))),
    }


def _stem() -> str:
    return f"pathways_plugin-{versions.installed()[_NAME]}"


def _record(contents: dict[str, bytes]) -> str:
    def digest(content: bytes) -> str:
        return base64.urlsafe_b64encode(hashlib.sha256(content).digest()).decode().rstrip("=")

    return "".join(f"{name},sha256={digest(data)},{len(data)}\n" for name, data in contents.items())


def _field(name: str, field: str) -> str:
    try:
        metadata = importlib_metadata.metadata(name)
    except importlib_metadata.PackageNotFoundError:
        return ""
    return metadata.get(field, "") if metadata else ""


def _release(name: str) -> str:
    return _field(name, "Version").partition("+")[0]  # An index has no local versions.


def _oldest_python(name: str) -> int:
    found = re.search(r">=\s*3\.(\d+)", _field(name, "Requires-Python"))
    return int(found[1]) if found else 0
