"""Executors and spilling, with real devices and no sockets. numpy is the oracle."""

import concurrent.futures
import contextlib
import dataclasses
import queue
import random
import threading
import typing

import numpy as np
import pytest
from processes import wait_until
from simulated_cluster import RANK_OF, SIZE, Cluster, add_one, machines_of, spec

from pathways_plugin.cluster import messages
from pathways_plugin.cluster.head.sequencer import Work
from pathways_plugin.cluster.head.workers import when_ready
from pathways_plugin.common.errors import Code, StatusError
from pathways_plugin.runtime.machine import Machine

PLACES = [(0,), (1,), (2,), (3,), (0, 1), (2, 3), (1, 2), (3, 0), (0, 1, 2, 3)]
VALUES = np.arange(SIZE, dtype=np.float32)


@pytest.fixture(scope="module")
def machines(local):
    return machines_of(local)


@pytest.fixture
def simulate(machines):
    with contextlib.ExitStack() as stack:
        yield lambda seed=0: stack.enter_context(contextlib.closing(Cluster(machines, seed)))


class Held(typing.NamedTuple):
    array: object
    spec: object
    values: np.ndarray
    ranks: set  # Of every worker that it has come through.


def random_work(cluster, rng, held, programs):
    to, source = spec(rng.choice(PLACES), rng.random() < 0.6), rng.choice(held or [None])
    ranks = {RANK_OF[device] for device in to.devices}
    kind = rng.choice(["put", "reshard", "reshard", "execute", "free"]) if source else "put"
    if kind == "put":
        values = VALUES * rng.randrange(1000)
        held.append(Held(cluster.put(values, to), to, values, ranks))
    elif kind == "free":
        held.pop(rng.randrange(len(held)))
    elif kind == "reshard":
        array = cluster.driver.reshard(source.array, source.spec, to)
        held.append(Held(array, to, source.values, source.ranks | ranks))
    else:
        to = spec((device := rng.choice(list(programs)),))
        moved = cluster.driver.reshard(source.array, source.spec, to)
        (array,) = programs[device].launch([moved], False, False)
        held.append(Held(array, to, source.values + 1, source.ranks | {RANK_OF[device]}))


def busy(cluster, seed):
    rng, held = random.Random(seed), []
    programs = {d: cluster.driver.compile(add_one(cluster.machines[0], d), None) for d in (0, 3)}

    def work(count):
        for _ in range(count):
            random_work(cluster, rng, held, programs)

    return held, work


@pytest.mark.parametrize("seed", range(6))
def test_any_order_of_messages_gives_numpys_results_and_frees_everything(simulate, seed):
    held, work = busy(cluster := simulate(seed), seed)
    work(40)
    assert [cluster.read(h.array, h.spec) for h in held] == [h.values.tolist() for h in held]
    del held, work
    cluster.driver.close()
    executors = [process.executor for process in cluster.processes.values()]
    wait_until(lambda: not any(e.sessions or e.programs for e in executors))
    assert not any(e.network.inbox.messages for e in executors)


@pytest.mark.parametrize("seed", range(6))
def test_spilling_keeps_arrays_and_programs_with_work_under_way(simulate, seed):
    held, work = busy(cluster := simulate(seed), seed)
    for _ in range(3):
        work(12)
        cluster.spill()
        cluster.open()
    work(12)
    assert [cluster.read(h.array, h.spec) for h in held] == [h.values.tolist() for h in held]
    wait_until(lambda: not any(file.seek(0, 2) for file in cluster.spill_files))


@pytest.mark.parametrize("seed", range(10))
def test_a_loss_fails_only_what_needed_the_lost_worker(simulate, seed):
    held, work = busy(cluster := simulate(seed), seed)
    work(30)
    cluster.spill(lose := seed % 2)
    cluster.open()
    for one in held:
        try:
            assert cluster.read(one.array, one.spec) == one.values.tolist()
            assert lose not in one.array.ranks
        except StatusError as error:
            assert (error.code, lose in one.ranks) == (Code.DATA_LOSS, True)
    held.clear()
    work(15)  # The replacement is sent the programs again.
    assert [cluster.read(h.array, h.spec) for h in held] == [h.values.tolist() for h in held]


def test_shared_buffers_are_spilled_once_and_large_ones_come_back_whole(simulate):
    values = np.arange(2**22, dtype=VALUES.dtype)
    large = dataclasses.replace(spec((0,)), shape=values.shape, shard_shape=values.shape)
    array = (cluster := simulate()).put(values, large)
    views = [cluster.driver.rearrange(large, [(array, large, 0)]) for _ in range(3)]
    cluster.spill()
    assert values.nbytes < cluster.spill_files[0].seek(0, 2) < 1.01 * values.nbytes
    cluster.open()
    for view in (array, *views):
        cluster.driver.fetch(
            [(view, large)], 1, [0], (got := queue.Queue()).put, lambda error: None
        )
        assert b"".join(map(bytes, got.get(timeout=60)[0][0].chunks())) == values.tobytes()


def test_answers_are_gathered_along_a_tree(simulate, monkeypatch):
    monkeypatch.setattr(messages, "FAN_IN", 1)
    array = (cluster := simulate()).put(VALUES, whole := spec((0, 2), True))
    assert when_ready([array]).result(60) == {0: None}
    waiting = when_ready([cluster.driver.copy(array, whole, whole, False)])
    cluster.spill()
    assert waiting.result(60) == {0: None}
    cluster.open()
    failure = messages.Fail(array.session, [array.id], StatusError(Code.UNKNOWN, "on 1"))
    cluster.sequencer.submit(Work([((1,), failure)]))
    assert when_ready([array]).exception(60).message == "on 1"


def test_the_spill_file_outlasts_a_job_that_never_opens(simulate, monkeypatch):
    array = (cluster := simulate()).put(VALUES, whole := spec((0, 2), True))
    cluster.spill()
    with monkeypatch.context() as patch:
        patch.setattr(cluster.sequencer, "open", lambda job, processes: None)
        cluster.open()
    cluster.open()
    assert cluster.read(array, whole) == VALUES.tolist()


@pytest.mark.parametrize("lost", [None, 1])
def test_an_upload_goes_on_in_the_next_job_unless_its_worker_was_lost(simulate, lost):
    staged = (cluster := simulate()).driver.staging.allocate((2,), VALUES.nbytes)
    data, half = VALUES.view(np.uint8).data, VALUES.nbytes // 2
    staged.write(0, data[:half], lambda: None)
    staged.wait()
    cluster.spill(lost)
    cluster.open()
    staged.write(half, data[half:], lambda: None)
    if lost:
        with pytest.raises(StatusError, match="gone"):
            cluster.driver.put(spec((2,)), [staged])
    else:
        assert cluster.read(cluster.driver.put(spec((2,)), [staged]), spec((2,))) == VALUES.tolist()


@pytest.fixture
def stall_compiles(monkeypatch):
    """From when it is called, until the event that it gives is set."""
    started, release, original = threading.Event(), threading.Event(), Machine.compile

    def compile_slowly(*arguments):
        started.set()
        release.wait()
        return original(*arguments)

    yield lambda: monkeypatch.setattr(Machine, "compile", compile_slowly) or (started, release)
    release.set()


def test_work_that_never_ends_is_spilled_as_an_error(simulate, stall_compiles, monkeypatch):
    cluster = simulate()
    program = cluster.driver.compile(add_one(cluster.machines[0], 0), None)
    cluster.spill()
    cluster.open()  # So that the program is compiled again as it is launched.
    stall_compiles()
    monkeypatch.setattr(messages, "SPILL_SECONDS", 0.5)
    kept = cluster.put(VALUES, spec((0,)))
    assert cluster.read(kept, spec((0,))) == VALUES.tolist()
    (stalled,) = program.launch([kept], False, False)
    stalled_process = cluster.processes[0]
    cluster.spill()
    cluster.open()
    assert [message.lost.ranks for message in stalled_process.told_head] == [(0,)]
    assert cluster.read(kept, spec((0,))) == VALUES.tolist()
    with pytest.raises(StatusError, match="DATA_LOSS: This was still running on worker 0"):
        cluster.read(stalled, spec((0,)))


def test_a_program_that_is_freed_while_it_compiles_is_not_kept(simulate, stall_compiles):
    cluster, (started, release) = simulate(), stall_compiles()
    source = add_one(cluster.machines[0], 0)
    compiled = cluster.sequencer.ask([((0,), messages.Compile(999, source, 0))], 0)
    assert started.wait(60)
    cluster.sequencer.send_urgent(messages.Free(0, 999))
    # Other messages are handled meanwhile.
    cluster.sequencer.ask([((0,), messages.Wait(1, []))], 0).result(60)
    release.set()
    assert compiled.result(60)[0][0].signature.devices == (0,)
    assert not cluster.processes[0].executor.programs


def test_a_query_waits_for_its_own_reply(simulate):
    process = (cluster := simulate()).processes[1]
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        queries = [messages.RunCompilerHook(1, name, b"") for name in "ab"]
        good, bad = (pool.submit(process.executor.ask_head, query) for query in queries)
        wait_until(lambda: len(process.told_head) == 2)
        for query, outcome in [(queries[1], StatusError(Code.UNKNOWN, "no")), (queries[0], b"yes")]:
            cluster.sequencer.send_urgent(messages.Reply(query.number, outcome), (1,))
        assert (good.result(60), bad.exception(60).message) == (b"yes", "no")
