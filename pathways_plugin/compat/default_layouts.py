"""Keeps jaxlib from aborting the program over an array's default layout.

An array that no XLA program made has no layout in the client. So jit's C++ path asks the server
for the default one, and before jaxlib 0.11.2 it aborts if no answer comes. jaxlib caches each
answer, so we ask as soon as such an array is made, where a failure is an exception.
"""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import jax
from jax._src.array import ArrayImpl
from jax._src.lib import version as jaxlib_version

Function = TypeVar("Function", bound=Callable[..., Any])

ARE_NEEDED = jaxlib_version < (0, 11, 2)

_is_deleted = ArrayImpl.is_deleted  # jaxlib's own, which asks no server.


def fetch(arrays: Iterable[Any]) -> None:
    for array in arrays:
        if isinstance(array, ArrayImpl) and not (_is_deleted(array) or array.dtype.hasobject):
            _ = array._pjrt_layout


def fetched_for_results(function: Function) -> Function:
    """A decorator for a function that makes arrays."""

    def fetching(*args: Any, **kwargs: Any) -> Any:
        fetch(jax.tree.leaves(results := function(*args, **kwargs)))
        return results

    return fetching if ARE_NEEDED else function  # type: ignore[return-value]
