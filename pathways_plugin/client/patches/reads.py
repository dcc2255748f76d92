"""Reads arrays on a transfer stream, many in one request where it can."""

import collections
import contextlib
from collections.abc import Iterable
from typing import Any

import jax
from jax._src import api
from jax._src.array import ArrayImpl
from jax._src.lib import _jax

from pathways_plugin.client import progress
from pathways_plugin.client.patches import fetching, wrap
from pathways_plugin.client.patches.prefetching import background, keep, read_ahead

# In jax 0.10, `device_get` starts each leaf's copy by itself.
DEVICE_GET_GOES_BY_LEAF = "tree_leaves" in api.device_get.__code__.co_names


def install() -> None:
    stock_value = ArrayImpl._value.fget

    def value(self: Any) -> Any:
        """Behind `np.asarray(x)`, `float(x)` and the like."""
        if fetching.is_deleted(self):
            return stock_value(self)
        if self._npy_value is None:
            group, tiling = fetching.plan(self.aval, self.sharding)
            if not group or group.is_guarded:
                return stock_value(self)
            background.settle(self)
            if self._npy_value is None:
                self._npy_value = read_ahead.read(self, group, tiling)
        return self._npy_value

    @wrap(ArrayImpl, "delete")
    def delete(original: Any, self: Any) -> None:
        with fetching.deleting:
            read_ahead.version += 1
            original(self)

    @wrap(api, "copy_to_host_async")  # Only `device_get` looks it up there.
    def before_device_get(original: Any, tree: Any) -> Any:
        original(_read_together(jax.tree.leaves(tree)))
        return tree

    @wrap(ArrayImpl, "copy_to_host_async")
    def copy_one(original: Any, self: Any) -> None:
        if not _copy_in_background(self):
            original(self)

    if hasattr(_jax, "batched_copy_to_host_async"):  # Newer than jax 0.10.
        wrap(_jax, "batched_copy_to_host_async")(_copy_many)
    if DEVICE_GET_GOES_BY_LEAF:
        wrap(jax, "device_get")(_device_get)
    ArrayImpl._value = property(value)


def _device_get(original: Any, x: Any) -> Any:
    """Shows `before_device_get` the whole tree, for the bar's total."""
    return original(api.copy_to_host_async(x) if progress.bar else x)


def _copy_many(original: Any, arrays: Any) -> None:
    if rest := [array for array in arrays if not _copy_in_background(array)]:
        original(rest)


def _copy_in_background(array: Any) -> bool:
    """False if it is left to jaxlib."""
    group, tiling = fetching.plan(array.aval, array.sharding)
    if not group or group.is_guarded or fetching.is_deleted(array):
        return False
    background.add(array, group, tiling)
    return True


def _read_together(leaves: Iterable[Any]) -> list[Any]:
    """Gives the leaves that are left to jaxlib. One that fails raises later, when it is read."""
    groups, rest = collections.defaultdict[Any, list[Any]](list), []
    for leaf in leaves:
        if not isinstance(leaf, ArrayImpl) or fetching.is_deleted(leaf):
            rest.append(leaf)
        elif leaf._npy_value is None:
            group, tiling = fetching.plan(leaf.aval, leaf.sharding)
            groups[group].append((leaf, tiling))
    for group in [group for group in groups if not group or group.is_guarded]:
        rest += [leaf for leaf, _ in groups.pop(group)]
    if bar := progress.bar:
        unread = [leaf for wanted in groups.values() for leaf, _ in wanted]
        total = sum({id(leaf): leaf.nbytes for leaf in unread}.values())
        with bar.downloading(total), contextlib.suppress(RuntimeError):
            _read_groups(groups)
            for leaf in unread:
                _ = leaf._value  # Now, so that the bar covers the last of each group too.
    else:
        _read_groups(groups)
    return rest


def _read_groups(groups: dict[Any, list[Any]]) -> None:
    for group, wanted in groups.items():
        for leaf, _ in wanted:
            background.settle(leaf)
        wanted.reverse()  # The server waits for the first, and the last is likely the newest.
        with contextlib.suppress(RuntimeError):
            while len(wanted := [item for item in wanted if item[0]._npy_value is None]) > 1:
                arrays, tilings = zip(*wanted, strict=True)
                keep(arrays, fetching.fetch(group, arrays, tilings))
