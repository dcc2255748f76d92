"""What jaxlib's proxy client lacks, made up for in the user's process.

Nothing here is installed until our backend is in use, and each patch leaves other backends alone.
Each names the upstream limit that it exists for, and tests/client/test_patches.py fails once a new
JAX lifts that limit.
"""

import functools
from collections.abc import Callable
from typing import Any


def wrap(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """Replaces `owner.name` with the decorated function, which gets the original first."""

    def decorate(wrapper: Callable[..., Any]) -> None:
        original = getattr(owner, name)

        @functools.wraps(original, assigned=("__name__", "__doc__"))
        def patched(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        setattr(owner, name, patched)

    return decorate


def is_proxy(client: Any) -> bool:
    return bool(client.runtime_type.startswith("proxy/"))


def is_proxy_array(array: Any) -> bool:
    return is_proxy(array.sharding._device_assignment[0].client)
