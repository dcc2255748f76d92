"""A session's arrays by handle: which exist, which failed, and which share memory.

Deleting or donating an array takes effect here, in the order of the requests. Work that was queued
earlier keeps its own reference.
"""

import collections
from collections.abc import Iterable, Sequence

from pathways_plugin.common import sizes
from pathways_plugin.common.errors import Code, StatusError, as_status, invalid
from pathways_plugin.runtime.dispatcher import Array, Buffer
from pathways_plugin.server.limits import Limits

_DELETED = invalid("Buffer has been deleted or donated.")  # XLA's wording, which tests match.


class ArrayTable:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._at_most = 0  # An upper bound on the bytes held, which are too slow to count often.
        self._promised = 0  # Bytes admitted for the current request, and not in the table yet.
        self._arrays: dict[int, Array] = {}
        self._failed: dict[int, StatusError] = {}

    def __len__(self) -> int:
        return len(self._arrays)

    def get(self, handles: Iterable[int]) -> list[Array]:
        arrays = self._arrays
        try:
            return [arrays[handle] for handle in handles]
        except KeyError as missing:
            (handle,) = missing.args
            unknown = invalid(f"This session has no array with the handle {handle}.")
            raise as_status(self._failed.get(handle, unknown)) from None

    def find(self, handles: Iterable[int]) -> list[Array | None]:
        """Like `get`, with None for each that has failed or is deleted."""
        return list(map(self._arrays.get, handles))

    def get_to_share(self, handles: Sequence[int]) -> list[Array]:
        """Like `get`, for arrays whose memory another array is about to share."""
        arrays = self.get(handles)
        for handle, array in zip(handles, arrays, strict=True):
            for buffer in array.identify_buffers():
                buffer.handles.add(handle)
        return arrays

    def check_unused(self, handles: Sequence[int]) -> None:
        if not self._arrays.keys().isdisjoint(handles):
            used = [handle for handle in handles if handle in self._arrays]
            raise StatusError(Code.ALREADY_EXISTS, f"The array handles {used} are in use.")

    def admit(self, size: int) -> None:
        """Raises if that many more bytes would exceed the session's memory."""
        limit = self._limits.session_memory
        if limit and size > 0 and self._at_most + size > limit:
            self._at_most = self.bytes_held().total() + self._promised
            if self._at_most + size > limit:
                what = f"This session's arrays take {sizes.show(self._at_most)}, it asks for "
                what += f"{sizes.show(size)} more"
                raise self._limits.refusal("session_memory", what, "Delete or donate some")
        self._at_most += max(size, 0)
        self._promised += max(size, 0)

    def add_fresh(self, handles: Sequence[int], arrays: Sequence[Array]) -> None:
        """A quicker `add`, for arrays that share no memory with others."""
        self._promised = 0
        self._arrays.update(zip(handles, arrays))  # noqa: B905 (`strict=` is slow here)

    def add(self, handles: Sequence[int], arrays: Sequence[Array]) -> None:
        self.add_fresh(handles, arrays)
        for handle, array in zip(handles, arrays, strict=True):
            for buffer in array.buffers:
                buffer.handles.add(handle)

    def fail(self, handles: Iterable[int], error: StatusError) -> None:
        self._promised = 0
        self._failed.update(dict.fromkeys(handles, error))

    def is_deleted(self, handle: int) -> bool:
        if handle not in self._failed:
            self.get([handle])
        return self._failed.get(handle) is _DELETED

    def give_away(self, handles: Iterable[int]) -> None:
        """Ends these handles only. Other arrays that share their memory keep it."""
        for handle in handles:
            if self._remove(handle):
                self._failed[handle] = _DELETED

    def delete(self, handles: Iterable[int]) -> None:
        """Ends these handles, and those of all arrays that share their memory."""
        for handle in handles:
            if array := self._remove(handle):
                self._failed[handle] = _DELETED
                for buffer in array.buffers:
                    self.give_away(list(buffer.handles))

    def forget(self, handles: Iterable[int]) -> None:
        for handle in handles:
            if not self._remove(handle):
                self._failed.pop(handle, None)

    def clear(self) -> None:
        self._arrays.clear()
        self._failed.clear()

    def bytes_held(self) -> collections.Counter[tuple[int, str]]:
        """By device and memory kind, counting shared memory once. Any thread may ask."""
        totals: collections.Counter[tuple[int, str]] = collections.Counter()
        counted: set[Buffer] = set()
        for array in self._arrays.copy().values():
            if array.operation.error:
                continue
            spec, buffers = array.spec, array.buffers
            for index, device in enumerate(spec.devices):
                if not buffers or buffers[index] not in counted:
                    totals[device, spec.memory_kind] += spec.shard_bytes
            counted.update(buffers)
        return totals

    def _remove(self, handle: int) -> Array | None:
        array = self._arrays.pop(handle, None)
        if array:
            for buffer in array.buffers:
                buffer.handles.discard(handle)
        return array
