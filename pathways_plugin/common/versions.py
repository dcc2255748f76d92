"""The versions of what is installed, for status reports and error messages."""

import functools
import re
import sys

from pathways_plugin.common.errors import SetupError
from pathways_plugin.common.logs import logger

PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
NEWEST_TESTED_JAX = 0, 12, 2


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


def check_operating_system() -> None:
    if sys.platform == "win32":
        raise SetupError(
            "pathways-plugin does not run on Windows itself. Run the program in WSL, the Windows "
            "Subsystem for Linux, which `wsl --install` sets up."
        )


@functools.lru_cache(16)
def release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall("[0-9]{1,9}", version)[:3]))


@functools.cache
def warn_if_untested(jax: str) -> None:
    if release(jax) > NEWEST_TESTED_JAX:
        logger.warning(
            "jax %s is newer than any that this plugin was tested with. If something fails, "
            "install jax==%s.",
            *(jax, ".".join(map(str, NEWEST_TESTED_JAX))),
        )


def with_python() -> str:
    return f"{summary()}, Python {PYTHON}"
