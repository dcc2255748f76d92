"""The versions of what is installed, for status reports and error messages."""

import functools
import sys

PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"


@functools.cache
def installed() -> dict[str, str]:
    import importlib_metadata

    def version(name: str) -> str:
        try:
            return importlib_metadata.version(name)
        except importlib_metadata.PackageNotFoundError:
            return "unknown"

    return {name: version(name) for name in ("pathways-plugin", "jax", "jaxlib")}


def summary() -> str:
    return ", ".join(f"{name} {version}" for name, version in installed().items())


def with_python() -> str:
    return f"{summary()}, Python {PYTHON}"
