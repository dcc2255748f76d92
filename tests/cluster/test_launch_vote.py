"""The vote before each launch, with no sockets and no devices, under seeded message orders."""

import concurrent.futures
import itertools
import random
import threading
import time
import types

import pytest
from processes import wait_until

from pathways_plugin.cluster.worker import launches, replica_groups
from pathways_plugin.cluster.worker.launches import Launch, LaunchQueues
from pathways_plugin.cluster.worker.peers import Inbox
from pathways_plugin.common.errors import Code, StatusError

LOST = StatusError(Code.DATA_LOSS, "gone")


class Job:
    """Workers with one device each. Their messages wait until `finish` delivers them."""

    def __init__(self, size, seed, pool):
        self.ranks, self.rng, self._pool = list(range(size)), random.Random(seed), pool
        self.in_flight, self.dead, self.reported_stuck = [], set(), set()
        self.workers = [self._worker(rank) for rank in self.ranks]
        self.started = {rank: [] for rank in self.ranks}
        self.outcomes, self._collectives = {}, []

    def _worker(self, rank):
        def send(to, key, value):
            if rank not in self.dead:
                self.in_flight.append(lambda: self.workers[to].network.inbox.deliver(key, value))

        network = types.SimpleNamespace(rank=rank, inbox=Inbox(), send=send)
        return LaunchQueues(network, lambda: self.reported_stuck.add(rank))

    def launch(self, number, faults=(), has_callbacks=False):
        """`faults` says where a worker fails: at its "input", in "prepare", or "before" or "after"
        the collective."""
        faults, collective = dict(faults), threading.Barrier(len(self.ranks))
        self._collectives.append(collective)

        def fail_at(rank, place):
            if faults.get(rank) == place:
                raise RuntimeError(f"{place} on {rank}")

        def run(rank, launch):
            def program():
                self.started[rank].append(number)
                fail_at(rank, "before")
                if rank in self.dead:
                    raise RuntimeError("dead")
                collective.wait()
                fail_at(rank, "after")
                return "outputs"

            if faults.get(rank) == "input":
                launch.decline(error := StatusError(Code.UNKNOWN, f"input on {rank}"))
                return error.message
            try:
                return launch.run(lambda: fail_at(rank, "prepare") or program, has_callbacks)
            except StatusError as error:
                return error.message

        for rank in self.rng.sample(self.ranks, len(self.ranks)):
            launch = Launch(self.workers[rank], number, self.ranks, [0])
            self.outcomes[number, rank] = self._pool.submit(run, rank, launch)

    def kill(self, rank):
        """The others hear of it one by one, among their other messages."""
        self.dead.add(rank)
        for worker in self.workers:
            self.in_flight.append(lambda w=worker: w.network.inbox.lose([rank], LOST))

    def finish(self):
        deadline = time.monotonic() + 60
        while not all(outcome.done() for outcome in self.outcomes.values()):
            assert time.monotonic() < deadline, "a launch hangs"
            if self.in_flight:
                self.in_flight.pop(self.rng.randrange(len(self.in_flight)))()
            else:
                time.sleep(0.001)
        assert all(worker.is_idle() for worker in self.workers)

    def results(self, number):
        return [
            self.outcomes[number, rank].result() for rank in self.ranks if rank not in self.dead
        ]

    def close(self):
        for collective in self._collectives:
            collective.abort()
        for worker in self.workers:
            worker.network.inbox.lose(self.ranks, LOST)
            worker.pool.close()


@pytest.fixture
def new_job():
    jobs = []
    with concurrent.futures.ThreadPoolExecutor(64) as pool:
        yield lambda size, seed=0: jobs.append(Job(size, seed, pool)) or jobs[-1]
        for job in jobs:
            job.close()


@pytest.mark.parametrize("seed", range(20))
def test_each_launch_starts_everywhere_or_nowhere_and_in_order(new_job, seed):
    job = new_job(2 + seed % 6, seed)
    faults = [
        {rank: job.rng.choice(["input", "prepare"]) for rank in job.ranks if job.rng.random() < 0.1}
        for _ in range(8)
    ]
    for number, fault in enumerate(faults):
        job.launch(number, fault)
    job.finish()
    assert list(job.started.values()) == [[n for n, f in enumerate(faults) if not f]] * len(
        job.ranks
    )
    for number, fault in enumerate(faults):
        reasons = {f"{place} on {rank}" for rank, place in fault.items()} or {"outputs"}
        assert {result.removeprefix("RuntimeError: ") for result in job.results(number)} <= reasons
    assert not job.reported_stuck
    assert not any(worker.network.inbox.messages for worker in job.workers)


@pytest.mark.parametrize("seed", range(20))
def test_a_loss_at_any_moment_leaves_no_survivor_waiting(new_job, seed, monkeypatch):
    monkeypatch.setattr(launches, "_LOSS_GRACE_SECONDS", 0.01)
    monkeypatch.setattr(launches, "_FAILURE_GRACE_SECONDS", 0.01)
    job = new_job(2 + seed % 4, seed)
    for number in range(4):
        job.launch(number)
    for _ in range(job.rng.randrange(10 * len(job.ranks))):
        time.sleep(0.001)
        if job.in_flight:
            job.in_flight.pop(job.rng.randrange(len(job.in_flight)))()
    job.kill(job.rng.choice(job.ranks))
    job.launch(4)
    job.finish()
    assert set(job.results(4)) == {"gone"}
    for results in zip(*map(job.results, range(5)), strict=True):
        assert set(results) <= {"outputs", "gone"}
        assert list(results) == sorted(results, reverse=True), "one ran after one had failed"


def test_a_worker_that_fails_alone_leaves_the_devices_stuck(new_job, monkeypatch):
    monkeypatch.setattr(launches, "_FAILURE_GRACE_SECONDS", 0.01)
    monkeypatch.setattr(launches, "LOSS_NOTICE_SECONDS", 0.01)
    job = new_job(3)
    job.launch(0, {1: "before"})
    job.launch(1)
    job.finish()
    assert set(job.results(0) + job.results(1)) == {"RuntimeError: before on 1"}
    assert (job.reported_stuck, list(job.started.values())) == ({0, 1, 2}, [[0]] * 3)


def test_the_job_goes_on_if_all_fail_alike(new_job):
    job = new_job(3)
    job.launch(0, dict.fromkeys(range(3), "before"))
    job.launch(1)
    job.finish()
    assert job.results(0) == [f"RuntimeError: before on {rank}" for rank in range(3)]
    assert (job.results(1), job.reported_stuck) == (["outputs"] * 3, set())


def test_one_workers_failed_callback_fails_the_results_everywhere(new_job):
    job = new_job(4)
    job.launch(0, {2: "after"}, has_callbacks=True)
    job.finish()
    assert (set(job.results(0)), job.reported_stuck) == ({"RuntimeError: after on 2"}, set())


def test_the_next_launch_starts_while_one_runs_but_no_third(new_job):
    job, ends, outcomes = new_job(2), [threading.Event() for _ in range(3)], []

    def run(launch, rank, number):
        def start():
            job.started[rank].append(number)
            return [types.SimpleNamespace(block_until_ready=lambda: ends[number].wait(60))]

        outcomes.append(launch.run_ahead(lambda: start)[-1].posted)

    def deliver_until(started):
        deadline = time.monotonic() + 60
        while list(job.started.values()) != [started] * 2 or job.in_flight:
            assert time.monotonic() < deadline, job.started
            job.in_flight.pop()() if job.in_flight else time.sleep(0.001)

    for number, rank in itertools.product(range(3), job.ranks):
        job._pool.submit(run, Launch(job.workers[rank], number, job.ranks, [0]), rank, number)
    deliver_until([0, 1])
    time.sleep(0.1)
    assert not job.in_flight, "a third launch has voted"
    ends[0].set()
    deliver_until([0, 1, 2])
    for end in ends:
        end.set()
    wait_until(lambda: len(outcomes) == 6)
    assert [outcome.result(60) for outcome in outcomes] == [None] * 6


@pytest.mark.parametrize(
    ("groups", "is_whole"),
    [
        *[(text, True) for text in ("{}", "{{0,1,2,3}}", "[1,4]<=[4]")],
        *[(text, False) for text in ("{{0,1},{2,3}}", "[2,2]<=[4]", "something new")],
        ("mesh['a'=4,'b'=1] {'a'}", True),
        ("mesh['a'=2,'b'=2], device_ids=([2,2]T(1,0)) {'b','a'}", True),
        ("mesh['a'=2,'b'=2] {'a'}", False),
        ("mesh['a'=4] {'a':(1)2}", False),
    ],
)
def test_which_collectives_are_among_all_the_devices(groups, is_whole):
    text = f"all-reduce(%a), replica_groups={{}}\nall-reduce(%b), replica_groups={groups}, x={{}}"
    assert replica_groups.are_all_whole(text) == is_whole
