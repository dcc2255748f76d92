"""The fair-share scheduler, on a clock that only the simulated programs advance."""

import collections
import concurrent.futures
import math
import threading
import types

import pytest
from processes import wait_until

from pathways_plugin.common.errors import StatusError
from pathways_plugin.runtime import fair_share
from pathways_plugin.runtime.fair_share import Scheduler, Share

FIRST, SECOND, BOTH = frozenset([0]), frozenset([1]), frozenset([0, 1])


@pytest.fixture
def clock(monkeypatch):
    clock = types.SimpleNamespace(now=1.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(fair_share, "time", clock)
    return clock


@pytest.fixture
def pool():
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        yield pool


def launch(share, devices, wait=lambda: None, program=0):
    results = [types.SimpleNamespace(block_until_ready=wait)]
    share.launch(devices, program, lambda: results, lambda: True)


@pytest.mark.parametrize("steps", [(0.01, 0.01, 0.01), (0.3, 0.002, 0.02)])
def test_time_goes_by_weight_whatever_the_length_of_a_step(clock, pool, steps):
    scheduler, weights, used = Scheduler(math.inf), (1, 4, 2), collections.Counter()
    shares = [Share(scheduler, weight) for weight in weights]

    def keep_busy(index):
        def program():
            while clock.now < 60 and sum(bool(share._wants) for share in shares) < 2:
                threading.Event().wait(0.001)
            clock.now += steps[index]
            used[index] += steps[index] / weights[index]
            return [types.SimpleNamespace(block_until_ready=lambda: None)]

        while clock.now < 60:
            shares[index].launch(FIRST, 0, program, lambda: True)
        shares[index].leave()

    list(pool.map(keep_busy, range(3)))
    assert max(used.values()) / min(used.values()) < 1.08


def test_only_shared_devices_wait_and_leaving_ends_a_wait(pool):
    scheduler, finished = Scheduler(math.inf), threading.Event()
    holder, beside, waiter, leaver = (Share(scheduler, 1) for _ in range(4))
    launch(holder, FIRST, finished.wait)
    launch(beside, SECOND)
    waiting, leaving = (pool.submit(launch, share, BOTH) for share in (waiter, leaver))
    wait_until(lambda: waiter._wants and leaver._wants)
    leaver.leave()
    with pytest.raises(StatusError, match="ended"):
        leaving.result()
    assert not waiting.done()
    finished.set()
    waiting.result()


def test_beside_an_idle_session_only_tiny_programs_are_waited_for_in_batches(clock):
    scheduler = Scheduler(math.inf)
    busy, other = Share(scheduler, 1), Share(scheduler, 1)

    def waits(program, seconds, launches):
        waited = []

        def wait():
            waited.append(program)
            clock.now += seconds

        for _ in range(launches):
            launch(busy, FIRST, wait, program)
        return len(waited)

    assert 20 <= waits(1, 0.0005, 320) <= 22
    assert waits(2, 0.01, 20) == 18  # Another program gains nothing from that.
    assert waits(1, 0.0005, 32) <= 2
    assert waits(1, 1, 100) >= 100 - 2 * 16 - 2  # It has become long.
    other._wants, other._virtual_time = FIRST, math.inf
    assert waits(3, 0.0005, 20) == 18


def test_a_program_that_outlasts_the_patience_loses_its_turn():
    scheduler, finished = Scheduler(0.05), threading.Event()
    launch(holder := Share(scheduler, 100), FIRST, finished.wait)
    launch(Share(scheduler, 1), FIRST)
    assert not holder._holds
    finished.set()


@pytest.mark.parametrize("a_waiter_left", [False, True])
def test_an_idle_hour_is_not_charged_as_work(clock, pool, a_waiter_left):
    scheduler = Scheduler(math.inf)
    notebook, competitor = Share(scheduler, 1), Share(scheduler, 1)
    launch(notebook, FIRST)
    if a_waiter_left:
        waiting = pool.submit(launch, leaver := Share(scheduler, 1), FIRST)
        wait_until(lambda: leaver._wants)
        leaver.leave()
        assert isinstance(waiting.exception(), StatusError)
    clock.now += 3600
    for _ in range(20):
        clock.now += 0.001
        launch(notebook, FIRST)
    launched = []

    def keep_busy():
        while len(launched) < 100:
            launch(competitor, FIRST)
            wait_until(lambda: notebook._wants or notebook not in scheduler.shares)
            clock.now += 0.05
            launched.append(clock.now)
        competitor.leave()

    with scheduler.changed:  # As if in the middle of its next launch.
        notebook._is_launching = True
    busy = pool.submit(keep_busy)
    wait_until(lambda: competitor._wants)
    launch(notebook, FIRST)
    steps_waited_for = len(launched)
    notebook.leave()
    busy.result()
    assert 1 <= steps_waited_for <= 3


def test_a_share_is_contended_only_while_there_is_another():
    scheduler = Scheduler()
    first = Share(scheduler, 1)
    assert not first.is_contended
    second, third = Share(scheduler, 1), Share(scheduler, 1)
    third.leave()
    assert (first.is_contended, second.is_contended) == (True, True)
    first.leave()
    assert not second.is_contended
