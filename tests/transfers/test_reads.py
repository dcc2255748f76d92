"""Our one-trip reads, beside jaxlib's own."""

import concurrent.futures
import os
import signal

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracle import split


@pytest.mark.parametrize("size", [1, 2**18 - 9, 2**18 + 1, 2**20 + 1, 2**27])
def test_both_paths_give_the_same_read_only_array(remote, size):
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
        read, unread = jnp.add(1, 2), jnp.add(3, 4)
        int(read)
        if os.fork() == 0:
            try: print(int(read)); int(unread)
            except RuntimeError as error: print(error)
            os._exit(0)
        os.wait()
        print(int(unread))
        """,
        target=server.target,
    )
    first, error, last = program.succeeds().stdout.splitlines()
    assert (first, last) == ("3", "7")
    assert error.startswith("A forked process cannot read arrays")
