"""What the handler needs of the workers, and how it names an array to them."""

import os
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax
from jax.experimental.layout import Format
from orbax.checkpoint._src.serialization import limits

from pathways_plugin.common.specs import StoredArray
from pathways_plugin.compat.patches import is_proxy
from pathways_plugin.compat.plugin_executable import client_of

# Takes where each captured array goes and the limit on bytes in flight, and waits for the writes.
Write = Callable[[list[StoredArray], float | None], None]


class Workers(Protocol):
    """Writing and reading raise a `StorageFault` if TensorStore fails there."""

    def check_folder(self, folder: str, sharding: Any) -> None:
        """Raises unless the workers of that sharding's server see the folder that we see."""

    def capture(self, arrays: Sequence[Any]) -> Write:
        """Takes the values as they are now."""

    def read(
        self, stored: Sequence[StoredArray], wanted: Sequence[Any], max_bytes: float | None
    ) -> list[Any]:
        """`wanted` has a ShapeDtypeStruct with a sharding for each."""


def location(folder: Any) -> str:
    """Absolute, as the workers have another working folder."""
    text: str = folder.as_posix()
    return text if "://" in text else os.path.abspath(text)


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


def sharding_of(place: Any) -> Any:
    return place.sharding if isinstance(place, Format) else place


def is_remote(place: Any) -> bool:
    sharding = sharding_of(place)
    return isinstance(sharding, jax.sharding.Sharding) and is_proxy(client_of(sharding))
