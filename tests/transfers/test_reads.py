"""Reads on a transfer stream: one at a time, together, ahead, and in the background."""

import concurrent.futures
import os
import signal
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracle import split
from processes import wait_until

from pathways_plugin.client.patches import fetching
from pathways_plugin.compat import proxy


@pytest.fixture
def requests(monkeypatch):
    """For each of this process's requests, the number of arrays that it named."""
    counts = []

    def fetch(group, arrays, *rest, original=fetching.fetch):
        counts.append(len(arrays))
        return original(group, arrays, *rest)

    monkeypatch.setattr(fetching, "fetch", fetch)
    return counts


def in_background(tree):
    jax.copy_to_host_async(tree)
    wait_until(lambda: all(x._npy_value is not None for x in tree if x.size))
    return list(map(np.asarray, tree))


@pytest.mark.parametrize("read", [jax.device_get, in_background, lambda xs: [*map(np.asarray, xs)]])
def test_every_tiling_and_size_gives_its_values_read_only(remote, read):
    mesh, rng = (
        jax.sharding.Mesh(np.reshape(remote[::-1], (2, 2)), ("x", "y")),
        np.random.default_rng(0),
    )
    specs = (), ("x",), (None, "y"), ("y", "x"), (("x", "y"),)
    places = [remote[1], *(jax.NamedSharding(mesh, jax.P(*spec)) for spec in specs)]
    kinds = (0, bool), (4, jnp.int4), (8, jnp.bfloat16), (2**10, np.int32), (2**18, np.int32)
    values = [rng.integers(0, 7, (rows, 6)).astype(t) for rows, t in kinds for _ in places]
    tree = jax.device_put(values, places * len(kinds))
    for result, expected in zip(read(tree), values, strict=True):
        np.testing.assert_array_equal(result, expected, strict=True)
        assert not result.flags.writeable


def test_a_failed_or_deleted_leaf_fails_alone(remote):
    source = jnp.arange(3)
    good, alias = [jnp.full(2, i) for i in range(4)], jax.device_put(source, remote[0])
    source.delete()
    for bad, text in ((jnp.ones((2**23, 2**23))[0, :2], "RESOURCE_EXHAUSTED"), (alias, "deleted")):
        for tree in ([bad, *good], [*good, bad]):
            jax.copy_to_host_async(tree)
            with pytest.raises(RuntimeError, match=text):
                jax.device_get(tree)
    assert np.array(jax.device_get(good))[:, 0].tolist() == [0, 1, 2, 3]


def test_read_ahead_follows_what_the_program_reads(remote, requests):
    step = jax.jit(lambda x: [x + i for i in range(50)])
    for reads, most_requests in ((1, 1), (10, 1), (1, 1)):
        for i in range(3):
            requests.clear()
            assert [int(x) for x in step(i)[20 : 20 + reads]] == list(range(20 + i, 20 + i + reads))
        assert (len(requests), requests[0] > 1) == (most_requests, reads > 1)


@pytest.mark.parametrize("end", [lambda x: x.delete(), jax.jit(jnp.negative, donate_argnums=0)])
def test_what_was_read_ahead_dies_with_its_alias(remote, requests, end):
    first, second, source = jax.jit(lambda x: [x + 1, x + 2, x + 3])(np.arange(2))
    alias = jax.device_put(source, remote[0]).block_until_ready()
    assert (first.tolist(), second.tolist(), max(requests) > 2) == ([1, 2], [2, 3], True)
    end(source)
    with pytest.raises(RuntimeError, match="deleted"):
        np.asarray(alias)


@pytest.mark.any_server
def test_a_finished_array_never_waits_for_an_unfinished_one(launch, gpu_like_server):
    code = """
        import threading
        go, ready = threading.Event(), [jnp.full(n, 7) for n in (1, 2, 3, 2**18)]
        wait = lambda x: (go.wait(), x)[1]
        late = jax.jit(lambda x: jax.pure_callback(wait, x, x))(ready[0])
        jax.copy_to_host_async([late, *ready])
        print([int(np.asarray(x)[0]) for x in ready]); go.set(); print(late)
    """
    program = launch.program(code, target=gpu_like_server.target)
    assert program.succeeds().stdout == "[7, 7, 7, 7]\n[7]\n"


def test_another_thread_may_delete_what_is_being_fetched(remote):
    spread = jax.jit(lambda x: [x + i for i in range(20)])
    for i in range(100):
        arrays = spread(i)
        jax.copy_to_host_async(arrays[10:])
        deleter = threading.Thread(target=lambda rest=arrays[3:]: [x.delete() for x in rest])
        deleter.start()
        assert list(map(int, arrays[:3])) == [i, i + 1, i + 2]
        deleter.join()


@pytest.mark.any_server
def test_a_program_may_end_with_copies_under_way(launch, server):
    code = """
        import atexit, queue, threading
        last = queue.Queue()
        reader = threading.Thread(target=lambda: print(np.asarray(last.get())[0]), daemon=True)
        reader.start()
        atexit.register(lambda: (jax.copy_to_host_async(xs), last.put(xs[-1]), reader.join()))
        xs = [jax.copy_to_host_async(jnp.full(2**16, i)) for i in range(200)]
    """
    program = launch.program(code, target=server.target).succeeds()
    assert (program.stdout, program.stderr.count("\n")) == ("199\n", 1)


def test_an_array_that_cannot_be_read_does_not_harm_its_neighbours(remote):
    mesh = jax.sharding.Mesh(remote[:2], "x", axis_types=(jax.sharding.AxisType.Explicit,))
    with jax.set_mesh(mesh):
        a, partial = jax.device_put(np.ones((2, 4)), jax.P(None, "x")), jax.P(unreduced={"x"})
        step = jax.jit(
            lambda a: (jnp.matmul(a, a.T, out_sharding=partial), a.sum(), a.max(), a.min())
        )
        _, *metrics = step(a)
        assert list(map(float, metrics)) == [8, 1, 1]


@pytest.mark.parametrize("size", [1, 2**15, 2**15 + 1, 2**18 + 1, 2**20 + 1, 2**27])
def test_a_read_and_a_background_copy_give_the_same_read_only_array(remote, size):
    values = np.random.default_rng(0).integers(0, 256, size, np.uint8)
    ours, theirs = jax.device_put((values, values), split(remote[:2]))
    theirs.copy_to_host_async()
    for result in map(np.asarray, (ours, theirs)):
        assert np.array_equal(result, values)
        assert not result.flags.writeable


def test_threads_each_get_their_own_answers(remote):
    def read_many(start):
        return [int(jax.device_put(np.int32(start + i))) for i in range(50)]

    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        results = list(pool.map(read_many, range(0, 300, 50)))
    assert np.ravel(results).tolist() == list(range(300))


def test_a_failed_array_raises_and_the_next_read_is_right(remote):
    with pytest.raises(jax.errors.JaxRuntimeError, match="RESOURCE_EXHAUSTED: Out of memory"):
        float(jnp.ones((2**23, 2**23))[0, 0])
    assert int(jnp.add(1, 2)) == 3


def test_ctrl_c_ends_a_read_and_its_answer_is_not_taken_for_the_next(launch, vacant_server):
    code = """
        slow = jax.jit(lambda n: jax.lax.fori_loop(0, n, lambda i, x: jnp.sin(x) + 1, 1.0) * 0 + 5)
        int(slow(0))
        late = slow(10**8)
        try:
            print("reading"); int(late)
        except KeyboardInterrupt:
            print(int(jnp.float32(3) + 4), int(late))
    """
    program = launch.program(code, target=vacant_server.target)
    assert program.read_line() == "reading"
    os.kill(program.pid, signal.SIGINT)
    assert program.succeeds().stdout == "7 5\n"


@pytest.mark.any_server
def test_a_fork_gets_an_error_and_leaves_its_parent_unharmed(launch, server):
    program = launch.program(
        """
        read, unread, split = jnp.add(1, 2), jnp.add(3, 4), sharded(np.arange(8))
        step = jax.jit(lambda x: (jax.debug.callback(id, x, ordered=True), x + 1)[1])
        lowered = jax.jit(jnp.negative).lower(read)
        compiled, device = lowered.compile(), jax.devices()[0]
        int(read), step(read), step(read), compiled(read), compiled(read)
        calls = [
            lambda: int(unread), lambda: jnp.add(read, read), lambda: jnp.zeros(5),
            lambda: step(read), lambda: compiled(read), lambda: jax.jit(jnp.sin)(np.ones(7)),
            lambda: jax.device_put(np.ones(3)), lambda: jax.device_put(split, device),
            lambda: jax.device_get([split, unread]), lambda: jax.block_until_ready([split, read]),
            lambda: split.addressable_shards, lambda: split.format,
            lambda: unread.block_until_ready(), lambda: unread.is_ready(), device.memory_stats,
            lambda: lowered.compile(), lambda: compiled.as_text(), lambda: jax.random.key(0),
        ]
        if os.fork() == 0:
            print(int(read))
            for call in (*calls, unread.copy_to_host_async):
                try: print(call())
                except RuntimeError as error: print(error)
            sys.exit()
        print(os.wait()[1], int(unread), step(read))
        """,
        target=server.target,
    )
    first, *errors, last = program.succeeds().stdout.splitlines()
    assert (first, last) == ("3", "0 7 4")
    assert errors == [proxy.IN_A_FORK] * 19


@pytest.mark.slow
def test_a_fork_may_drop_arrays_at_any_moment(launch, server):
    """One of jaxlib's threads often holds the lock that freeing an array takes."""
    code = """
        for _ in range(100):
            arrays = [jnp.add(i, 1) for i in range(20)][::2]
            if os.fork() == 0:
                del arrays
                os._exit(0)
            assert os.wait()[1] == 0
    """
    launch.program(code, target=server.target).succeeds()
