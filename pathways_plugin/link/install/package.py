"""This very package as a wheel, and what it needs beside it, from a normal or editable install."""

import base64
import contextlib
import hashlib
import io
import os
import pathlib
import re
import sys
import zipfile
from collections.abc import Iterator
from typing import Any

import importlib_metadata

from pathways_plugin.common import versions

NAME = "pathways-plugin"
_ROOT = pathlib.Path(__file__).parents[3]
# What these write on one side is read on the other, so the host gets the client's releases.
_SAME_RELEASE = "jax", "jaxlib", "orbax-checkpoint", "cloudpickle"
_AT_START = "pathways_plugin.pth"
_WHEEL = b"Wheel-Version: 1.0\nGenerator: pathways\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
_UV = "0.14.0"
# The platform tag and SHA-256 of uv's wheel, for each kind of host that jaxlib has a build for.
_UV_WHEELS = {
    "Linux x86_64": (
        "manylinux2014_x86_64.manylinux_2_17_x86_64",
        "db600d1278ae358b79cad74f956e1e147a9d234303dbf67c2749bb9f0446bb66",
    ),
    "Linux aarch64": (
        "manylinux2014_aarch64.manylinux_2_17_aarch64.musllinux_1_1_aarch64",
        "8e0f49f43a6b8dffa1101e53543e751f8ef2b89e2554b820dfd556bc4a4ae3c3",
    ),
    "Darwin arm64": (
        "macosx_11_0_arm64",
        "facb765f1064d5831935155ff350e181a691aeb57671edac3df03e4fc19c43ee",
    ),
}
UV = {"uv": _UV, "uv_wheels": _UV_WHEELS}  # For host/get_uv.py.


def stamp() -> str:
    """Changes whenever `describe` would, and reads no file to tell."""
    seen: list[object] = [sys.version]
    for path in _paths():
        status = os.stat(path)
        seen += path, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    for folder in sys.path:
        with contextlib.suppress(OSError):  # The name of a package's metadata has its release.
            seen += sorted(name for name in os.listdir(folder) if name.endswith("-info"))
    return hashlib.sha256(ascii(seen).encode()).hexdigest()[:16]


def describe() -> dict[str, Any]:
    """What the host needs in order to find the right environment, or to make it."""
    contents, lines = files(), importlib_metadata.requires(NAME) or []
    names = [re.split(r"[^\w.-]", line)[0] for line in lines if ";" not in line]
    releases = {name: release for name in {*names, *_SAME_RELEASE} if (release := _release(name))}
    same = [f"{name}=={releases[name]}" for name in _SAME_RELEASE if name in releases]
    # The client's release of the rest may have no build for the host, which then takes an older.
    others = [f"{name}<={releases[name]}" for name in sorted(releases.keys() - _SAME_RELEASE)]
    identity = f"{_record(contents)}{same}{versions.PYTHON}"
    return {
        "requirements": same + others,
        "wheel_name": f"{_stem()}-py3-none-any.whl",
        "wheel": base64.b64encode(_wheel(contents)).decode(),
        "digest": hashlib.sha256(identity.encode()).hexdigest()[:12],
        "python": sys.version_info.minor,
        "oldest_python": max(map(_oldest_python, (NAME, *_SAME_RELEASE))),
        **UV,
    }


def files() -> dict[str, bytes]:
    """The wheel's contents, less its RECORD."""
    found = {os.path.relpath(path, _ROOT): pathlib.Path(path).read_bytes() for path in _paths()}
    with contextlib.suppress(FileNotFoundError):  # A packager such as pex may have left it out.
        found[_AT_START] = importlib_metadata.distribution(NAME).locate_file(_AT_START).read_bytes()
    for name in ("METADATA", "entry_points.txt", "licenses/LICENSE"):
        if text := importlib_metadata.distribution(NAME).read_text(name):
            found[f"{_stem()}.dist-info/{name}"] = text.encode()
    return {**found, f"{_stem()}.dist-info/WHEEL": _WHEEL}


def _paths() -> Iterator[str]:
    for top in ("pathways_plugin", "jax_plugins/pathways"):
        for folder, folders, names in os.walk(_ROOT / top):
            folders[:] = sorted(set(folders) - {"__pycache__"})
            paths = (f"{folder}/{name}" for name in sorted(names) if not name.startswith("."))
            yield from filter(os.path.isfile, paths)


def _wheel(contents: dict[str, bytes]) -> bytes:
    record = f"{_stem()}.dist-info/RECORD"
    with zipfile.ZipFile(data := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in contents.items():
            archive.writestr(name, content)
        archive.writestr(record, f"{_record(contents)}{record},,\n")
    return data.getvalue()


def _stem() -> str:
    return f"pathways_plugin-{versions.installed()[NAME]}"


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
