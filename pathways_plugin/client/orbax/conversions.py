"""Turns Orbax's paths, limits and shardings into what the workers are told."""

import os
from typing import Any

import jax
from jax.experimental.layout import Format
from orbax.checkpoint._src.serialization import limits

from pathways_plugin.checkpoints.wire_format import StoredArray
from pathways_plugin.client.patches import is_proxy
from pathways_plugin.compat.plugin_executable import client_of


def location(folder: Any) -> str:
    """Absolute, as the workers have another working folder."""
    text: str = folder.as_posix()
    if "/pathways:" in text:
        raise ValueError(
            f"{text} is on this machine. It looks like a pathways:// path that went through "
            "os.path or pathlib. Give Orbax the text itself, or an epath.Path."
        )
    return text if "://" in text else os.path.abspath(text)


def eventual_folder(info: Any) -> str:
    """The folder's path, without waiting for Orbax to create it in the background."""
    folder = info._parent_dir
    return location(folder if hasattr(folder, "as_posix") else folder.path)


def stored_array(info: Any, metadata_key: str | None, **details: Any) -> StoredArray:
    folder, driver = location(info.parent_dir), "zarr3" if info.use_zarr3 else "zarr"
    ocdbt = bool(info.is_ocdbt_checkpoint)
    return StoredArray(folder, info.name, driver, ocdbt, metadata_key or "", **details)


def max_bytes(limiter: Any) -> float | None:
    return limiter.max_bytes if isinstance(limiter, limits.LimitInFlightBytes) else None


async def check_fits(limiter: Any, size: int) -> None:
    """Raises Orbax's error for a shard that is over the limit by itself."""
    if (limit := max_bytes(limiter)) and size >= limit:
        await limiter.wait_for_bytes(size)


def sharding_of(target: Any) -> Any:
    """Orbax's target for an array is a sharding, or a Format with a sharding and a layout."""
    return target.sharding if isinstance(target, Format) else target


def is_remote(target: Any) -> bool:
    sharding = sharding_of(target)
    return isinstance(sharding, jax.sharding.Sharding) and is_proxy(client_of(sharding))
