"""Which devices a request gets, and who gives way, against a search of every choice."""

import itertools

from hypothesis import given
from hypothesis import strategies as st

from pathways_plugin.allotments import placement
from pathways_plugin.allotments.placement import Slot

SLOTS = st.frozensets(st.builds(Slot, st.integers(0, 3), st.integers(0, 3)))


@given(st.integers(1, 16), SLOTS)
def test_a_request_takes_as_few_hosts_as_it_can(count, free):
    chosen, sizes = placement.on_fewest_hosts(count, free), placement.shape_of(free).values()
    if count > len(free):
        assert chosen is None
        return
    assert (len(chosen), chosen <= free) == (count, True)
    fewer = itertools.combinations(sizes, len(placement.by_host(chosen)) - 1)
    assert all(sum(some) < count for some in fewer)


def test_it_leaves_whole_hosts_whole():
    free = frozenset([Slot(0, 0), Slot(0, 1), Slot(1, 1)])
    assert placement.on_fewest_hosts(1, free) == {Slot(1, 1)}


def test_an_allotment_comes_back_on_the_same_hosts_and_kinds():
    before = frozenset([Slot(0, 0, "large"), Slot(0, 1, "small")])
    free = frozenset([Slot(0, 2, "small"), Slot(0, 3, "large"), Slot(1, 1, "small")])
    assert placement.like(before, free) is None
    assert placement.like(before, free | {Slot(0, 4, "small")}) == {
        Slot(0, 3, "large"),
        Slot(0, 4, "small"),
    }


@given(st.lists(st.integers(1, 4), max_size=6), st.integers(0, 12))
def test_nobody_gives_way_in_vain(sizes, needed):
    holders = list(enumerate(sizes))
    chosen = placement.fewest_to_leave(holders, lambda some: sum(n for _, n in some) >= needed)
    freed = sum(size for _, size in chosen)
    assert freed >= needed if sum(sizes) >= needed else not chosen
    assert all(freed - size < needed for _, size in chosen)
