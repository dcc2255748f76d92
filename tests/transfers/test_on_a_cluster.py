"""Large arrays pass through a head in pieces or, on one machine, straight to and from workers."""

import os
import re
import signal

import pytest
from processes import peak_memory, wait_until

FROM_AFAR = """
        from pathways_plugin.transfers import shared_memory
        shared_memory.challenge = str
"""
# `interrupt` runs in the middle of the next transfer on one of our streams.
HALF_WAY = (
    FROM_AFAR
    + """
        import threading
        from pathways_plugin.rpc import client as rpc
        def half_way(method, interrupt):
            original, moved = getattr(rpc.Stream, method), [0]
            def counted(self, *data):
                result = original(self, *data)
                if threading.current_thread() is not threading.main_thread():
                    return result  # The monitor's heartbeat uses a stream too.
                moved[0] += len(data[0] if method == "send" else result or "")
                if moved[0] > 2**23:
                    setattr(rpc.Stream, method, original)
                    interrupt()
                return result
            setattr(rpc.Stream, method, counted)
        def error_of(action):
            try: action()
            except jax.errors.JaxRuntimeError as error: return str(error).splitlines()[0]
        d, values = jax.devices(), np.arange(2**26, dtype=np.int32)
"""
)


@pytest.mark.slow
def test_the_head_holds_little_of_them(launch):
    head = launch.server("--local-workers", 2, "--max-transfer-size", "8MiB")
    client = launch.program(
        FROM_AFAR
        + """
        int(sharded(np.arange(2)).sum()); print(); input()
        values = np.arange(2**26, dtype=np.int32)
        print(np.array_equal(jax.device_get(sharded(values)), values))
        everywhere = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "x"), jax.P())
        x = jax.device_put(values, everywhere)
        print([np.array_equal(shard.data, values) for shard in x.addressable_shards])
        """,
        target=head.target,
    )
    client.read_line()
    before = peak_memory(head.pid)
    client.resume()
    assert client.succeeds().stdout == "True\n[True, True]\n"
    assert peak_memory(head.pid) - before < 64 * 2**20  # Of 256 MiB.


def test_they_arrive_as_in_plain_jax(launch, cluster):
    code = """
        import hashlib
        mesh = jax.sharding.Mesh(np.array(jax.devices())[[[2, 0], [1, 3]]], ("a", "b"))
        values = np.random.default_rng(0).integers(0, 7, (4102, 4098), np.uint8)
        for data, spec, kind in [
            (values, jax.P("a", "b"), "device"),
            (values[::-1].T.astype(jnp.bfloat16), jax.P(None, "b"), "pinned_host"),
            (values.astype(jnp.int4), jax.P(), "device"),
            (values > 3, jax.P("a"), "device"),
        ]:
            x = jax.device_put(data, jax.NamedSharding(mesh, spec, memory_kind=kind))
            for part in (x, x.addressable_shards[1].data):
                read = np.asarray(part)
                print(read.dtype, read.shape, hashlib.sha256(read.tobytes()).hexdigest())
        x = sharded(np.ones(2**23, np.int32))
        x.copy_to_host_async()
        read, y = jax.device_get(x), jax.jit(jnp.negative, donate_argnums=0)(x + 0)
        print(read.sum(), np.asarray(y).sum())
    """
    plain = launch.program(code, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES=4)
    expected, passed = plain.succeeds().stdout, []
    for where in ("", FROM_AFAR):
        before = len(cluster.stderr)
        assert launch.program(where + code, target=cluster.target).succeeds().stdout == expected
        passed.append(sum(map(int, re.findall(r"received (\d+)", cluster.stderr[before:]))))
    assert passed[0] < 2**22 < 2**26 < passed[1]  # The bytes that went through the head.


@pytest.mark.slow
def test_chunks_serve_where_workers_may_not_read_the_client(launch):
    setup = """
        from pathways_plugin.transfers.staging import StagedBytes
        copy = StagedBytes.copy_from
        StagedBytes.copy_from = lambda self, pid, at: copy(self, pid, at * (self.ranks == (0,)))
    """
    code = """
        values = np.arange(2**23, dtype=np.int32)
        print([np.array_equal(sharded(values), values) for _ in range(2)])
    """
    head = launch.server("--local-workers", 2, setup=setup)
    assert launch.program(code, target=head.target).succeeds().stdout == "[True, True]\n"


@pytest.mark.slow
def test_a_worker_that_dies_as_its_memory_is_read_is_a_loss(launch):
    code = """
        from pathways_plugin.transfers import shared_memory
        x = sharded(np.arange(2**23, dtype=np.int32)); float(jnp.ones(()))
        def read(pid, *rest, original=shared_memory.read):
            shared_memory.read = original
            os.kill(pid, 9)
            while os.path.exists(f"/proc/{pid}/exe"): time.sleep(0.01)
            original(pid, *rest)
        shared_memory.read = read
        try: np.asarray(x)
        except jax.errors.JaxRuntimeError as error: print(str(error)[:9])
        print(jax.device_put(7, jax.devices()[1]))
    """
    head = launch.server("--local-workers", 2, "--slices", 2)
    assert launch.program(code, target=head.target).succeeds().stdout == "DATA_LOSS\n7\n"


@pytest.mark.slow
def test_transfers_outlast_a_device_process_that_gives_way_in_their_middle(launch):
    code = """
        from pathways_plugin.rpc import client as rpc
        from pathways_plugin.transfers import shared_memory, wire_format
        def pause_before(owner, name, is_due):
            def paused(*arguments, original=getattr(owner, name)):
                if is_due(*arguments):
                    setattr(owner, name, original); print("half way"); input()
                return original(*arguments)
            setattr(owner, name, paused)
        values, _ = np.arange(2**20, dtype=np.int32), jax.devices()
        pause_before(rpc.Stream, "send", lambda _, data: data[:1] == wire_format.ADDRESSES)
        x = jax.device_put(values).block_until_ready()
        pause_before(shared_memory, "read", lambda pid, address, into: len(into) == values.nbytes)
        print(np.array_equal(x, values))
    """
    server = launch.server("--cpu-devices", 1, "--idle-timeout", 1)
    client = launch.program(code, target=server.target, PATHWAYS_DEVICES=1)
    for _ in range(2):
        assert client.read_line() == "half way"
        launch.program("jax.devices()", target=server.target, PATHWAYS_DEVICES=1).succeeds()
        client.resume()
    assert client.succeeds().stdout == "True\n"


def test_an_upload_that_is_refused_or_interrupted_leaves_the_session_sound(launch):
    head = launch.server("--local-workers", 1, "--session-memory", "48MiB")
    client = launch.program(
        HALF_WAY
        + """
        put = lambda: jax.device_put(values[:2**23]).block_until_ready()
        x = put()
        print(error_of(put))
        del x
        half_way("send", lambda: os.kill(os.getpid(), 2))
        try: put()
        except KeyboardInterrupt: pass
        print(np.asarray(put())[-1]); input()
        """,
        target=head.target,
    )
    assert "--session-memory" in client.read_line()
    assert client.read_line() == str(2**23 - 1)
    wait_until(lambda: head.status()["sessions"][0]["bytes"] < 2**20)


@pytest.mark.slow
def test_a_loss_half_way_fails_only_the_transfers_of_its_slice(launch):
    head = launch.server("--local-workers", 2, "--slices", 2)
    client = launch.program(
        HALF_WAY
        + """
        def lose_slice_0(): print("half way"); input()
        for device in d:
            half_way("send", lose_slice_0)
            print(error_of(jax.device_put(values, device).block_until_ready))
            x = jax.device_put(values, device)
            half_way("receive", lose_slice_0)
            print(error_of(lambda: np.testing.assert_array_equal(np.asarray(x), values)))
        """,
        target=head.target,
    )

    def lose_slice_0():
        before = head.status()["workers"][0]
        os.kill(before["pid"], signal.SIGKILL)
        wait_until(lambda: head.status()["workers"][0]["losses"] > before["losses"])

    outcomes = []
    for _ in range(4):
        assert client.read_line() == "half way"
        lose_slice_0()
        wait_until(lambda: head.states() == ["ready"] * 2, 90)
        client.resume()
        outcomes.append(client.read_line()[:18])
    assert outcomes == ["DATA_LOSS: Slice 0"] * 2 + ["None"] * 2


@pytest.mark.slow
def test_an_upload_that_begins_before_its_slice_is_back_is_lost(launch):
    head = launch.head("--workers", 2, "--slices", 2, "--worker-timeout", 60)
    workers = [launch.worker(head, "--rank", rank) for rank in range(2)]
    client = launch.program(
        HALF_WAY
        + """
        print(); input()
        half_way("send", lambda: (print("half way"), input()))
        print(error_of(jax.device_put(values, d[0]).block_until_ready)[:18])
        """,
        target=head.target,
    )
    client.read_line()
    os.kill(workers[0].pid, signal.SIGKILL)
    wait_until(lambda: head.states() == ["absent", "ready"], 60)
    os.kill(workers[1].pid, signal.SIGSTOP)  # So that the head holds back what is sent next.
    launch.worker(head, "--rank", 0)
    wait_until(lambda: (states := head.states())[0] != "absent" and states[1] == "regrouping")
    client.resume()
    assert client.read_line() == "half way"
    os.kill(workers[1].pid, signal.SIGCONT)
    wait_until(lambda: head.states() == ["ready"] * 2, 60)
    client.resume()
    assert client.succeeds().stdout == "DATA_LOSS: Slice 0\n"


@pytest.mark.slow
def test_a_loss_half_way_through_jaxlibs_download_spares_the_session(launch):
    kill_at_the_tenth_piece = """
        import itertools, os
        from pathways_plugin.transfers.staging import StagedBytes
        from pathways_plugin.cluster.head.hosts import Hosts
        def pieces(self, original=StagedBytes.chunks):
            yield from itertools.islice(rest := original(self), 10)
            os.kill(hosts[0].report()[0]["pid"], 9)
            yield from rest
        def start(self, *arguments, original=Hosts.__init__):
            original(self, *arguments); hosts.append(self)
        hosts, StagedBytes.chunks, Hosts.__init__ = [], pieces, start
    """
    head = launch.server("--local-workers", 2, "--slices", 2, setup=kill_at_the_tenth_piece)
    code = """
        print(error_of(jax.device_put(values, d[0])._single_device_array_to_np_array_did_copy)[:18])
        print(np.asarray(jax.device_put(7, d[1])))
    """
    client = launch.program(HALF_WAY + code, target=head.target)
    assert client.succeeds().stdout == "DATA_LOSS: Slice 0\n7\n"
