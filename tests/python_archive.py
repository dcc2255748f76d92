"""The running Python as an archive that uv can fetch, in place of those that it gets online."""

import hashlib
import json
import pathlib
import platform
import sys
import tarfile

import pytest

_LEFT_OUT = {"site-packages", "test", "__pycache__"}


def listing(url, minor=sys.version_info.minor, digest="0" * 64):
    """The text of a file for UV_PYTHON_DOWNLOADS_JSON_URL."""
    patch, machine = sys.version_info.micro, platform.machine()
    entry = {"name": "cpython", "major": 3, "minor": minor, "patch": patch, "prerelease": ""}
    entry |= {"os": "linux", "libc": "gnu", "arch": {"family": machine, "variant": None}}
    entry |= {"variant": None, "url": url, "sha256": digest}
    return json.dumps({f"cpython-3.{minor}.{patch}-linux-{machine}-gnu": entry})


def write(folder, seen_at):
    """Writes python.tar.gz and pythons.json, for a host that has them in the folder `seen_at`."""
    prefix, name = pathlib.Path(sys.base_prefix), f"python3.{sys.version_info.minor}"
    if sys.platform != "linux" or prefix == pathlib.Path("/usr"):
        pytest.skip("needs a Python for Linux that can be moved, such as conda's")

    def keep(member):
        return member if _LEFT_OUT.isdisjoint(member.name.split("/")) else None

    with tarfile.open(path := folder / "python.tar.gz", "w:gz", compresslevel=1) as archive:
        for part in (prefix / "bin" / name, prefix / "lib" / name, *prefix.glob("lib/*.so*")):
            archive.add(part, f"python/{part.relative_to(prefix)}", filter=keep)
    digest = hashlib.sha256(path.read_bytes()).hexdigest()
    (folder / "pythons.json").write_text(listing((seen_at / path.name).as_uri(), digest=digest))
