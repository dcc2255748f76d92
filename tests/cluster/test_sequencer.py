"""The sequencer, with no thread and no sockets, under seeded schedules of work and losses."""

import random

import pytest

from pathways_plugin.cluster import messages, wire_format
from pathways_plugin.cluster.head.sequencer import Sequencer, Work
from pathways_plugin.common.errors import Code, StatusError

RANKS = (0, 1, 2, 3)
LOST = StatusError(Code.DATA_LOSS, "gone")


class Process:
    """What one device process has been sent."""

    def __init__(self):
        self.frames, self.heard = [], []
        self._reader = wire_format.FrameReader(self.heard.extend)

    def send(self, frame):
        self.frames.append(frame)
        self._reader.feed(b"".join(frame))


def opened(sequencer, ranks=RANKS, job=1):
    processes = {rank: Process() for rank in ranks}
    sequencer.open(job, processes)
    return processes


def step(sequencer, ranks):
    number = next(sequencer.ids)
    message = messages.Execute(1, 0, [], [number], number, False)
    sequencer.submit(Work([(ranks, message)], ranks, sequencer.epoch, (ranks, 1, [number])))
    return number


@pytest.mark.parametrize("seed", range(40))
def test_any_schedule_keeps_the_invariants(seed):
    rng, sequencer = random.Random(seed), Sequencer()
    jobs, up, is_open = [opened(sequencer)], set(RANKS), True
    steps, calls, losses = {}, [], []  # A step's ranks, and how many losses came before it.

    def some_ranks():
        return tuple(sorted(rng.sample(sorted(up), rng.randint(1, len(up)))))

    for _ in range(150):
        action = rng.choices(["step", "ask", "drain", "lose", "reopen"], [10, 3, 4, 1, 2])[0]
        if action == "step":
            ranks = some_ranks()
            steps[step(sequencer, ranks)] = ranks, len(losses)
        elif action == "ask":
            calls.append(sequencer.ask([(some_ranks(), messages.Wait(1, []))], sequencer.epoch))
        elif action == "drain":
            sequencer.drain()
        elif action == "lose" and len(up) > 1:
            losses.append(rng.choice(sorted(up)))
            up.remove(losses[-1])
            sequencer.lose((losses[-1],), LOST)
            if is_open:
                sequencer.spill(tuple(up))
            is_open = False
        elif action == "reopen" and not is_open:
            up |= {rank for rank in RANKS if rng.random() < 0.7}
            jobs.append(opened(sequencer, sorted(up), len(jobs) + 1))
            is_open = True
    if not is_open:
        jobs.append(opened(sequencer, sorted(up), len(jobs) + 1))
    sequencer.drain()

    got, failed = {number: set() for number in steps}, {number: set() for number in steps}
    for job in jobs:
        for rank, process in job.items():
            assert process.heard[0] == messages.JobOpened()
            told_lost, has_spilled, numbers = set(), False, []
            for message in process.heard[1:]:
                assert not has_spilled or isinstance(message, messages.Lost)
                match message:
                    case messages.Execute(launch=number):
                        assert told_lost.isdisjoint(steps[number][0])
                        got[number].add(rank)
                        numbers.append(number)
                    case messages.Fail(results=[number]):
                        failed[number].add(rank)
                    case messages.Wait():
                        sequencer.take_answer(rank, messages.Answer(message.call, rank))
                    case messages.Lost(ranks):
                        told_lost.update(ranks)
                    case messages.Spill():
                        has_spilled = True
            assert numbers == sorted(numbers)
    for number, (ranks, losses_before) in steps.items():
        survivors = set(ranks) - set(losses[losses_before:])
        assert got[number] == set(ranks) or (not got[number] and survivors <= failed[number])
        assert got[number] or survivors != set(ranks), "work that lost nothing was not sent"
    for call in calls:
        if error := call.exception(timeout=0):
            assert error.code == Code.DATA_LOSS
        else:
            assert all(rank == answer for rank, answer in call.result().items())


def test_a_batch_is_pickled_once_for_all_its_workers():
    processes = opened(sequencer := Sequencer())
    for _ in range(3):
        step(sequencer, RANKS)
    sequencer.drain()
    assert [len(process.heard) for process in processes.values()] == [4] * 4
    assert len({id(frame) for process in processes.values() for frame in process.frames}) == 1


def test_workers_with_work_of_their_own_each_get_one_batch_in_order():
    processes = opened(sequencer := Sequencer())
    sequencer.drain()
    for number in range(3):
        for rank in RANKS:
            step(sequencer, (rank,))
        sequencer.submit(Work([(RANKS[:2], messages.Free(1, number))]))
    sequencer.drain()
    assert [len(process.frames) for process in processes.values()] == [2] * 4
    assert list(map(type, processes[1].heard[1:])) == [messages.Execute, messages.Free] * 3
    assert list(map(type, processes[2].heard[1:])) == [messages.Execute] * 3


def test_what_is_older_than_a_loss_stays_lost_once_the_worker_is_back():
    opened(sequencer := Sequencer())
    before = sequencer.epoch
    sequencer.lose((1,), LOST)
    assert sequencer.loss((1,), sequencer.epoch).message == "gone"
    opened(sequencer, job=2)
    assert sequencer.loss((0, 1), before).message == "gone"
    assert sequencer.loss((0, 2), before) is sequencer.loss((1,), sequencer.epoch) is None


def test_a_process_that_ends_fails_only_the_calls_that_it_was_sent():
    opened(sequencer := Sequencer())
    sent = sequencer.ask([((0,), messages.Wait(1, []))], 0)
    sequencer.spill(RANKS)
    held = sequencer.ask([((0,), messages.Wait(1, []))], 0)
    sequencer.drain()
    sequencer.process_ended(0, 1, "Worker 0")
    assert "Worker 0 stopped" in str(sent.exception(timeout=0))
    assert not held.done()


def test_a_program_with_callbacks_delays_the_spill_and_gets_its_work_through(monkeypatch):
    monkeypatch.setattr("pathways_plugin.common.threads.call_later", lambda *arguments: None)
    process = opened(sequencer := Sequencer())[0]
    with sequencer.delaying_spill():
        sequencer.spill(RANKS)
        step(sequencer, RANKS)
    step(sequencer, RANKS)
    sequencer.drain()
    assert list(map(type, process.heard)) == [messages.JobOpened, messages.Execute, messages.Spill]
