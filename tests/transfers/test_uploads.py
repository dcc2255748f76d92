"""Uploads on our transfer streams, beside jaxlib's own."""

import concurrent.futures

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracle import assert_same, split
from processes import peak_memory, reset_peak_memory

from pathways_plugin.common.errors import StatusError
from pathways_plugin.transfers import client as transfers

REPEATS = 36  # Enough for small uploads to move to a transfer stream.


@pytest.fixture
def sent(monkeypatch):
    """The number of bytes in each upload that took a transfer stream."""
    sizes, upload = [], transfers.TransferStream.upload

    def counted(self, parts, run_program):
        sizes.append(sum(part.nbytes for part in parts))
        return upload(self, parts, run_program)

    monkeypatch.setattr(transfers.TransferStream, "upload", counted)
    return sizes


@pytest.mark.parametrize("rows", [4, 2**15])
@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16, jnp.int4, np.bool_, np.complex64])
def test_every_placement_matches_plain_jax_and_replicas_go_once(remote, local, sent, rows, dtype):
    values = (np.arange(rows * 16).reshape(16, rows).T[::-1] % 7).astype(dtype)

    def program(devices):
        places = [devices[1], split(devices[::-1], "x"), split(devices, memory_kind="pinned_host")]
        places.append(split(devices, None, "y", shape=(2, 2)))
        repeats = range(REPEATS if rows == 4 else 1)
        return [[jax.device_put(values, place) for _ in repeats][-1] for place in places]

    assert_same(program, remote, local)
    assert len(sent) >= 4
    assert set(sent) == {values.nbytes}


def test_weak_types_and_commitment_are_kept(remote, local, sent):
    def program(devices):
        for _ in range(REPEATS):
            arrays = [jax.device_put(1.5), jax.device_put(np.int8(2), devices[0])]
            arrays.append(jax.jit(jnp.negative)(np.int16([1, 2])))
        return [(x, x.weak_type, x.committed) for x in arrays]

    assert_same(program, remote, local)
    assert sent


def test_replicas_that_differ_stay_different(remote, local):
    def program(devices):
        aval, shards = jax.core.ShapedArray((2,), np.float32), [np.float32([i]) for i in range(4)]
        sharding = split(devices, "x", shape=(2, 2))
        for _ in range(REPEATS):
            x = jax._src.interpreters.pxla.batched_device_put(aval, sharding, shards, devices)
        return [shard.data for shard in x.addressable_shards]

    assert_same(program, remote, local)


@pytest.mark.parametrize("size", [8, 2**19])
def test_threads_that_refill_their_buffers_each_get_their_own_values(remote, size):
    def fill_and_send(start):
        buffer = np.empty(size, np.int32)
        arrays = [buffer.fill(start + i) or jax.device_put(buffer) for i in range(REPEATS)]
        return [np.unique(x).item() for x in arrays]

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        results = list(pool.map(fill_and_send, range(0, 4 * REPEATS, REPEATS)))
    assert np.ravel(results).tolist() == list(range(4 * REPEATS))


def test_chunks_follow_an_address_that_cannot_be_read(launch, server):
    launch.program(
        """
        from pathways_plugin.transfers import wire_format
        class Wrong:
            def pack(address): Wrong.is_used = True; return bytes(8)
        wire_format.ADDRESS, values = Wrong, np.arange(2**20, dtype=np.int32)
        assert (np.asarray(sharded(values)) == values).all() and Wrong.is_used
        """,
        target=server.target,
    ).succeeds()


@pytest.mark.parametrize("wrong", [b"C" + bytes(9), b"A" + bytes(9), b"?"])
def test_a_message_that_fits_no_upload_fails_only_its_array(remote, monkeypatch, wrong):
    def upload(self, parts, run_program):
        self.is_reusable, result = False, run_program()
        self._call.send(wrong)
        with pytest.raises(StatusError, match="INVALID_ARGUMENT"):
            self.next_answer()
        return result

    for _ in range(REPEATS):
        jax.device_put(values := np.int32([1, 2]), remote[0])
    with monkeypatch.context() as patch:
        patch.setattr(transfers.TransferStream, "upload", upload)
        with pytest.raises(jax.errors.JaxRuntimeError, match="cut short"):
            np.asarray(jax.device_put(values, remote[0]))
    assert jax.device_put(values, remote[0]).tolist() == [1, 2]


def test_the_transfer_guard_still_applies(remote):
    negate = jax.jit(jnp.negative)
    for _ in range(REPEATS):
        negate(np.ones(5))
    with jax.transfer_guard("disallow"), pytest.raises(jax.errors.JaxRuntimeError, match="Disall"):
        negate(np.ones(5))


@pytest.mark.parametrize("speed", [0, 1])  # jaxlib's own upload, and ours.
def test_replicas_share_one_copy_in_host_memory(launch, vacant_server, speed):
    code = """
        everywhere = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "x"), jax.P())
        jax.device_put(np.arange(4), everywhere).block_until_ready()
        print(); input()
        values = np.arange(2**24, dtype=np.int32)
        x = jax.device_put(values, everywhere).block_until_ready()
        print(); input()
        x = jax.jit(lambda x: x + 1, donate_argnums=0)(x)
        assert all((np.asarray(shard.data) == values + 1).all() for shard in x.addressable_shards)
    """
    program = launch.program(code, target=vacant_server.target, PATHWAYS_SPEED_PATCHES=speed)
    program.read_line()
    process = vacant_server.device_processes()[-1]
    before = reset_peak_memory(process.pid)
    program.resume()
    program.read_line()
    assert 60 < (peak_memory(process.pid) - before) / 2**20 < 100  # 64 MiB, on two devices.
    program.resume()
    program.succeeds()


def test_sockets_serve_where_the_processes_may_not_read_each_other(launch, server):
    launch.program(
        """
        from pathways_plugin.transfers import shared_memory
        shared_memory.challenge = lambda: f"{os.getpid()}:8:nothing"
        shared_memory._libc = None
        values = np.arange(2**22, dtype=np.int32)
        assert (np.asarray(jax.device_put(values) + 1) == values + 1).all()
        # More than one window of small ones, with nothing read in between.
        total = sum(jax.device_put(values[i : i + 2**13]) for i in range(400))
        assert int(total[0]) == sum(range(400))
        """,
        target=server.target,
    ).succeeds()
