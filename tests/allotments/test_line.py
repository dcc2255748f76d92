"""The queue's rules, with no process and no clock."""

import collections
import random

import pytest

from pathways_plugin.allotments.claim import Request, Spillage, State
from pathways_plugin.allotments.line import Ask, GiveWay, Line, Refuse, Room, Start
from pathways_plugin.allotments.placement import Slot
from pathways_plugin.common.credentials import Caller

IDLE_SECONDS, GIB = 10, 2**30


def new_line(hosts=1, each=4, max_devices=None, free=100 * GIB):
    slots = [Slot(host, index) for host in range(hosts) for index in range(each)]
    line = Line(slots, max_devices, IDLE_SECONDS)
    line.rooms = dict.fromkeys(range(hosts), Room("box", free, GIB))
    return line


def ask(line, count=0, is_shared=False, has_session=False, **fields):
    line.add(request := Request(devices=count, **fields), count, is_shared, has_session)
    return line.claim_of[request]


def running(line, *arguments, **fields):
    claim = ask(line, *arguments, **fields)
    assert line.decide() == [Start(claim)]
    line.started(claim)
    return claim


def test_sharers_run_together_and_wait_behind_one_that_does_not_share():
    line = new_line()
    first, second = running(line, 0, True), running(line, 0, True)
    assert (line.is_open_to(is_shared=True), line.is_open_to(is_shared=False)) == (True, False)
    alone, late = ask(line, 1), ask(line, 0, True)
    assert line.decide() == []
    for claim in (first, second):
        line.remove(claim.maker)
        assert line.decide() == []  # Its processes are not known to be gone.
        line.vacated(claim)
    assert (line.decide(), line.waiting) == ([Start(alone)], [late])


def test_sharers_of_some_devices_spread_out():
    line = new_line(each=3)
    running(line, 1)
    held = [running(line, 1, True).held for _ in range(4)]
    assert [slot.local for (slot,) in held] == [1, 2, 1, 2]


def test_starts_under_way_count_against_host_memory():
    line = new_line(free=3 * GIB)
    first, second, third = (ask(line, 0, True) for _ in range(3))
    assert line.decide() == [Start(first), Start(second)]
    assert third.waits_because == "It needs 1.0 GiB of host memory, and box has less to spare."
    line.started(first), line.started(second)
    assert line.decide() == []  # The worker's figure may be older than they are.
    line.now += 5
    assert line.decide() == [Start(third)]


@pytest.mark.parametrize(("free", "gives_way"), [(7 * GIB, True), (5 * GIB, False)])
def test_spills_that_are_needed_together_have_to_fit_together(free, gives_way):
    line = new_line()
    idle = [running(line, 2), running(line, 2)]
    ask(line, 4)
    line.now += IDLE_SECONDS
    assert line.decide() == [Ask(claim) for claim in idle]
    for claim in idle:
        line.would_spill(claim, Spillage({"box": 3 * GIB}, {"box": free}))
    assert line.decide() == [GiveWay(claim) for claim in idle if gives_way]
    assert gives_way or "3.0 GiB of arrays do not fit in the 2.0 GiB" in idle[1].stays_because


def test_a_spill_under_way_counts_against_a_start():
    line = new_line(max_devices=2, free=4 * GIB)
    idle = running(line, 2, user="ann")
    ask(line, 2, user="ann")
    line.now += IDLE_SECONDS
    line.decide()
    line.would_spill(idle, Spillage({"box": 3 * GIB}, {"box": 4 * GIB}))
    assert line.decide() == [GiveWay(idle)]
    other = ask(line, 1, user="bob")
    assert line.decide() == [] and "host memory" in other.waits_because


def test_one_who_waits_for_their_own_limit_wants_nobody_elses_devices():
    line = new_line(max_devices=1)
    anns, bobs = running(line, 1, user="ann"), running(line, 1, user="bob")
    ask(line, 1, user="bob")
    assert (line.decide(), line.is_wanted(anns), line.is_wanted(bobs)) == ([], False, True)


def test_an_answer_is_void_once_the_allotment_is_used_again():
    line = new_line()
    idle = running(line)
    ask(line)
    line.now += IDLE_SECONDS
    assert line.decide() == [Ask(idle)]
    line.used(idle)
    line.would_spill(idle, Spillage({}, {}))
    line.now += IDLE_SECONDS
    assert line.decide() == [Ask(idle)]


def test_a_child_joins_its_parent_or_is_refused_but_never_with_another_users_token():
    line = new_line()
    parent = running(line, lineage=["parent"])
    assert ask(line, has_session=True, lineage=["child", "parent"]) is parent
    other = ask(line, 1, lineage=["other", "parent"])
    stranger = ask(line, lineage=["stranger", "parent"], caller=Caller("bob", False))
    (refusal,) = line.decide()
    assert (type(refusal), refusal.request, line.waiting) == (Refuse, other.maker, [stranger])


def test_a_session_never_joins_a_parent_that_has_yet_to_be_given_devices():
    line = new_line()
    running(line)
    parent = ask(line, 1, lineage=["parent"])
    child = ask(line, has_session=True, lineage=["child", "parent"])
    assert (child is parent, len(child.slots)) == (False, 4)


@pytest.mark.parametrize("seed", range(40))
def test_any_order_of_events_keeps_the_invariants_and_serves_everyone(seed):
    rng, line = random.Random(seed), new_line(hosts=2, each=2, max_devices=3)
    has_processes = set()

    def step(may_stay):
        line.now += rng.choice([0, 1, IDLE_SECONDS])
        for claim in line.claims.copy():
            if rng.random() < 0.5:
                continue
            if claim.state is State.STARTING:
                line.started(claim)
            elif claim.state in (State.SPILLING, State.ENDING):
                has_processes.discard(claim)
                line.vacated(claim)
            elif claim.is_asked and may_stay and rng.random() < 0.3:
                line.stays(claim, "")
            elif claim.is_asked:
                line.would_spill(claim, Spillage({}, {}))
        for instruction in line.decide():
            match instruction:
                case Start(claim):
                    assert claim not in has_processes
                    assert len(claim.held) == (claim.count or 4)
                    has_processes.add(claim)
                case GiveWay(claim):
                    assert line.waiting and line.now - claim.last_used >= IDLE_SECONDS
                case Refuse(request, _):
                    line.remove(request)
        for slot in line.slots:
            holders = [claim for claim in has_processes if slot in claim.held]
            assert len(holders) < 2 or all(claim.is_shared for claim in holders)
        assert all(claim.held for claim in has_processes)
        owned = collections.Counter(c.owner for c in has_processes if c.count for _ in c.held)
        assert max(owned.values(), default=0) <= 3

    for number in range(100):
        requests = list(line.claim_of)
        match rng.choice(["ask", "child", "leave", "use", "crash"]):
            case "ask":
                count = rng.randrange(4)
                has_session = not count and rng.random() < 0.5
                who = {"user": rng.choice("ab"), "lineage": [str(number)]}
                ask(line, count, rng.random() < 0.5, has_session, **who)
            case "child" if requests:
                ask(line, rng.randrange(2), lineage=[str(number), *rng.choice(requests).lineage])
            case "leave" if requests:
                line.remove(rng.choice(requests))
            case "use" if line.claims:
                line.used(rng.choice(line.claims))
            case "crash" if has_processes:
                line.end(rng.choice([claim for claim in line.claims if claim in has_processes]))
        step(may_stay=True)
    for _ in range(1000):
        if line.waiting:
            step(may_stay=False)
    assert not line.waiting
    for request in list(line.claim_of):
        line.remove(request)
    for claim in line.claims.copy():
        line.vacated(claim)
    assert not line.claims


def test_a_device_in_use_outside_goes_only_to_one_that_shares_or_asks_for_all():
    line = new_line(each=2)
    line.used_outside = {Slot(0, 0): "process 7"}
    first = running(line, 1, True)
    assert first.held == {Slot(0, 1)}
    line.remove(first.maker)
    line.vacated(first)
    holder, waiter = running(line, 1), ask(line, 1)
    assert (holder.held, line.decide()) == ({Slot(0, 1)}, [])
    line.now += IDLE_SECONDS
    line.used_outside = dict.fromkeys(line.slots, "process 7")  # One is the holder's own.
    assert line.decide() == [Ask(holder)]
    for claim in (holder, waiter):
        line.remove(claim.maker)
        line.vacated(claim)
    assert running(line, 0).held == set(line.slots)
