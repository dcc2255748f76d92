"""Fetches arrays before the program reads them: by read-ahead, and for `copy_to_host_async`.

Neither reports an error. An array that did not come is asked for again when it is read.
"""

import atexit
import contextlib
import dataclasses
import itertools
import os
import threading
import weakref
from typing import Any

from pathways_plugin.client.patches import fetching
from pathways_plugin.client.patches.fetching import Group
from pathways_plugin.common import threads
from pathways_plugin.common.specs import HostArray
from pathways_plugin.transfers.client import Tiling

_SMALL_BYTES, _BUDGET_BYTES = 2**15, 2**19
_MIN_REACH, _MAX_REACH = 8, 1024  # How many arrays to consider on each side of the one being read.
_ARRAYS_PER_READ = 1000  # Listing that many live arrays takes as long as a read on one machine.
_EXIT_SECONDS = 2.0


class ReadAhead:
    """When the program reads several small arrays between two steps, a read also brings those that
    were made just before and after its own, such as the other metrics of a step.

    A program that reads one array between steps pays nothing for this.
    """

    def __init__(self) -> None:
        # Counts steps and deletions. Either can free memory that an array shares with another, and
        # only the server knows which, so values that were read ahead before it no longer count.
        self.version = self._version_read = 0
        self._reads = self._reads_before = 0  # In this version, and in the last that had any.
        self._live_arrays = 0
        self._values: dict[int, tuple[weakref.ref[Any], int, HostArray]] = {}  # By the array's id.

    def read(self, array: Any, group: Group, tiling: Tiling) -> HostArray | None:
        if (version := self.version) != self._version_read:
            self._version_read, self._reads_before, self._reads = version, self._reads, 0
            self._values.clear()
        expected, self._reads = max(self._reads_before - 1, 2 * self._reads), self._reads + 1
        held = self._values.pop(id(array), None)
        if held and held[0]() is array and held[1] == version:
            return held[2]
        if expected and (others := self._neighbours(array, group, tiling, expected)):
            arrays, tilings = zip((array, tiling), *others, strict=True)
            with contextlib.suppress(RuntimeError):  # Another thread may have deleted a neighbour.
                first, *values = fetching.fetch(group, arrays, tilings)
                for other, value in zip(arrays[1:], values, strict=True):
                    if value is not None:
                        self._values[id(other)] = weakref.ref(other), version, value
                return first
        return fetching.fetch(group, [array], [tiling])[0]

    def _neighbours(
        self, array: Any, group: Group, tiling: Tiling, expected: int
    ) -> list[tuple[Any, Tiling]]:
        is_far = group.server.endpoint.has_link
        is_worthwhile = is_far or self._live_arrays < expected * _ARRAYS_PER_READ
        if tiling.shard_bytes > _SMALL_BYTES or not is_worthwhile:
            return []
        live = group.client.live_arrays()  # In the order of their making.
        self._live_arrays, reach = len(live), min(expected + _MIN_REACH, _MAX_REACH)
        if id(array) not in (ids := list(map(id, live))):
            return []
        at, found, room = ids.index(id(array)), [], _BUDGET_BYTES
        sides = live[max(at - reach, 0) : at][::-1], live[at + 1 : at + 1 + reach]
        for other in itertools.chain.from_iterable(itertools.zip_longest(*sides)):
            if other is not None and other._npy_value is None and id(other) not in self._values:
                its_group, its = fetching.plan(other.aval, other.sharding)
                size = its.shard_bytes * len(its.tiles) if its else 0
                if its_group is group and size <= min(_SMALL_BYTES, room):
                    found.append((other, its))
                    room -= size
        return found


@dataclasses.dataclass
class _Request:
    group: Group
    # By id. The server waits for the first.
    arrays: dict[int, Any] = dataclasses.field(default_factory=dict)
    tilings: list[Tiling] = dataclasses.field(default_factory=list)
    is_answered: bool = False
    has_ended: threading.Event = dataclasses.field(default_factory=threading.Event)


class Background:
    """A queue of arrays, and a thread that fetches them while there are any."""

    _is_running: bool

    def __init__(self) -> None:
        self._has_stopped = False
        self._reset()
        os.register_at_fork(after_in_child=self._reset)
        atexit.register(self._stop)

    def add(self, array: Any, group: Group, tiling: Tiling) -> None:
        with self._lock:
            self._queue[id(array)] = weakref.ref(array), group, tiling
            if not (self._is_running or self._has_stopped):
                with contextlib.suppress(RuntimeError):  # Python 3.12 starts no threads at exit.
                    threads.start("pathways-fetch", self._run, on_failure=self._reset)
                    self._is_running = True

    def settle(self, array: Any) -> None:
        """Waits for an array that is on its way, or else leaves it to the caller."""
        while self._queue:
            with self._lock:
                request = None if self._has_stopped else self._request
                is_first = request and next(iter(request.arrays)) == id(array)
                is_coming = request and request.is_answered and id(array) in request.arrays
                if not (request and (is_first or is_coming)):
                    self._queue.pop(id(array), None)
                    return
            request.has_ended.wait()

    def _reset(self) -> None:
        self._lock, self._in_jaxlib = threading.RLock(), threading.Lock()
        # By id, oldest first. An array that the program drops is not fetched.
        self._queue: dict[int, tuple[weakref.ref[Any], Group, Tiling]] = {}
        self._request: _Request | None = None
        self._is_running = False

    def _stop(self) -> None:
        """Keeps our thread out of jaxlib for good. Python aborts if it exits with one there."""
        with self._lock:
            self._has_stopped = True
            if self._request:
                self._request.has_ended.set()
        self._in_jaxlib.acquire(timeout=_EXIT_SECONDS)

    def _run(self) -> None:
        while request := self._next_request():
            try:
                self._fetch(request)
            finally:
                with self._lock:
                    self._request = None
                    self._queue.pop(next(iter(request.arrays)), None)
                request.has_ended.set()
            with self._in_jaxlib:  # Dropping an array enters it too.
                request.arrays.clear()

    def _next_request(self) -> _Request | None:
        with self._lock:
            request = None
            for key, (reference, group, tiling) in list(self._queue.items()):
                array = reference()
                if array is None or array._npy_value is not None or fetching.is_deleted(array):
                    del self._queue[key]
                elif (request := request or _Request(group)).group is group:
                    request.arrays[key] = array
                    request.tilings.append(tiling)
            self._request, self._is_running = request, request is not None
            return request

    def _fetch(self, request: _Request) -> None:
        def on_answer() -> None:
            request.is_answered = True

        arrays, tilings = list(request.arrays.values()), request.tilings
        with contextlib.suppress(RuntimeError):
            keep(arrays, fetching.fetch(request.group, arrays, tilings, on_answer, self._in_jaxlib))


def keep(arrays: Any, values: list[HostArray | None]) -> None:
    """Stores each value where JAX keeps that of an array which has been read."""
    for array, value in zip(arrays, values, strict=True):
        if value is not None:
            array._npy_value = value


read_ahead, background = ReadAhead(), Background()
