"""Which devices a request gets, and who has to give way for it. It keeps no state."""

import collections
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple, TypeVar

T = TypeVar("T")


class Slot(NamedTuple):
    """One of the server's devices."""

    host: int  # Its worker's rank.
    local: int  # Its index among that worker's.
    kind: str = ""


Slots = frozenset[Slot]
Shape = Mapping[int, int]  # How many devices on each host.


def by_host(slots: Collection[Slot]) -> dict[int, list[int]]:
    hosts = collections.defaultdict[int, list[int]](list)
    for slot in sorted(slots):
        hosts[slot.host].append(slot.local)
    return dict(hosts)


def shape_of(slots: Collection[Slot]) -> dict[int, int]:
    return {host: len(own) for host, own in by_host(slots).items()}


def on_fewest_hosts(count: int, free: Slots) -> Slots | None:
    """The last host is the one with the fewest free that are enough, which keeps others whole."""
    left, shape = shape_of(free), dict[int, int]()
    while count and left:
        enough = [host for host in left if left[host] >= count]
        host = min(enough, key=left.__getitem__) if enough else max(left, key=left.__getitem__)
        shape[host] = min(left.pop(host), count)
        count -= shape[host]
    return None if count else in_shape(shape, free)


def in_shape(shape: Shape, free: Slots) -> Slots:
    ordered = sorted(free)
    return frozenset(
        slot for host, n in shape.items() for slot in [s for s in ordered if s.host == host][:n]
    )


def like(before: Slots, free: Slots) -> Slots | None:
    """On the same hosts, and of the same kinds in the same order: a client has seen those."""
    candidates, found = iter(sorted(free)), set[Slot]()
    for old in sorted(before):
        if not (
            slot := next((s for s in candidates if (s.host, s.kind) == (old.host, old.kind)), None)
        ):
            return None
        found.add(slot)
    return frozenset(found)


def fewest_to_leave(willing: Sequence[T], is_enough: Callable[[Sequence[T]], bool]) -> list[T]:
    """Some of `willing` that are enough and all needed, with the earlier ones preferred. Nobody,
    if even all would not be enough."""
    if not is_enough(chosen := list(willing)):
        return []
    for one in reversed(willing):
        if is_enough(others := [other for other in chosen if other is not one]):
            chosen = others
    return chosen
