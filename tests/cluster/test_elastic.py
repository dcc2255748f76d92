import os
import signal
import time

import network
import pytest
from processes import REPOSITORY, wait_until

from pathways_plugin.compat.devices import launches_can_starve

pytestmark = pytest.mark.timeout(300)

ELASTIC = REPOSITORY / "examples/elastic.py"


def test_a_slice_goes_and_comes_back(launch):
    head = launch.head("--workers", 2, "--slices", 2, "--cpu-devices", 2)
    workers = [launch.worker(head, "--rank", rank) for rank in range(2)]
    client = launch.program(
        """
        from pathwaysutils.elastic import elastic
        from pathwaysutils.experimental.split_by_mesh_axis import split_by_mesh_axis
        def error_of(x):
            try: jax.block_until_ready(x)
            except jax.errors.JaxRuntimeError as error: return str(error).splitlines()[0]
        d, total = jax.devices(), jax.jit(lambda x: x.sum())
        spanning, kept = sharded(np.arange(8)), sharded(np.arange(4), d[2:])
        snapshot = jax.device_put(kept, kept.sharding.with_memory_kind("pinned_host"))
        key = jax.device_put(jax.random.key(3), d[3])
        from jax.experimental.layout import Format, Layout
        by_column = jax.device_put(np.eye(4), Format(Layout((1, 0)), kept.sharding))
        print(total(spanning), sorted(elastic.get_active_slice_indices())); input()

        print(error_of(total(spanning)))
        try: jax.jit(jnp.sin).lower(sharded(np.ones(2), d[2::-2])).compile().as_text()
        except jax.errors.JaxRuntimeError as error: assert "DATA_LOSS" in str(error)
        print(sorted(elastic.get_active_slice_indices()), total(kept), np.asarray(snapshot))
        print(np.asarray(split_by_mesh_axis(spanning, "x", 2)[1]), jax.random.key_data(key))
        assert (by_column * 2).tolist() == (np.eye(4) * 2).tolist()
        print(sorted(elastic.wait_for_slices(2, poll_interval=0.2)))
        print(total(sharded(np.arange(8))), total(sharded(kept, d[:2])), error_of(spanning)[:9])
        """,
        target=head.target,
    )
    assert client.read_line() == "28 [0, 1]"
    os.kill(workers[0].pid, signal.SIGTERM)
    wait_until(lambda: head.states()[0] == "absent")
    client.resume()
    error = client.read_line()
    assert error.startswith("DATA_LOSS: Slice 0 went down, with its arrays. Worker 0 (")
    assert f"pid {workers[0].pid}) is lost: it was told to stop." in error
    assert client.read_line() == "[1] 6 [0 1 2 3]"
    assert client.read_line() == "[4 5 6 7] [0 3]"
    launch.worker(head, "--rank", 0)
    assert client.succeeds().stdout == "[0, 1]\n28 6 DATA_LOSS\n"
    assert [(w["state"], w["losses"]) for w in head.status()["workers"]] == [
        ("ready", 1),
        ("ready", 0),
    ]
    assert "Slice 0 is down" in head.stderr


@pytest.mark.slow
def test_a_program_with_devices_of_its_own_is_elastic(launch):
    head = launch.server("--local-workers", 3, "--slices", 3)
    first = launch.program(
        "jax.devices(); print(); input()", target=head.target, PATHWAYS_DEVICES=1
    )
    first.read_line()
    code = """
        from pathwaysutils.elastic import elastic
        kept = jax.device_put(7, jax.devices()[0])
        print([device.slice_index for device in jax.devices()], x := sharded(np.arange(2))); input()
        try: x.sum().block_until_ready()
        except jax.errors.JaxRuntimeError as error: print(str(error)[:28])
        print(sorted(elastic.wait_for_slices(2, poll_interval=0.2)))
        print(kept + sharded(np.arange(2)).sum().item())
    """
    client = launch.program(code, target=head.target, PATHWAYS_DEVICES=2)
    assert client.read_line() == "[0, 1] [0 1]"
    os.kill(head.status()["workers"][2]["pid"], signal.SIGKILL)
    wait_until(lambda: head.status()["workers"][2]["losses"])
    client.resume()
    assert client.succeeds().stdout == "DATA_LOSS: Slice 1 went down\n[0, 1]\n8\n"


@pytest.mark.slow
def test_colocated_objects_never_start_afresh_unnoticed(launch):
    head = launch.server("--local-workers", 2, "--slices", 2, "--allow-python")
    client = launch.program(
        """
        from jax.experimental.colocated_python import colocated_python_class
        @colocated_python_class
        class Counter:
            count = 0
            def add(self, x): self.count += 1; return x + self.count
            def peek(self, x): return x + self.count
        zero = lambda index: jax.device_put(0, jax.devices()[index])
        import random; random.seed(0)
        old = [Counter(), Counter()]
        print([int(old[i].add(zero(i))) for i in (0, 0, 1, 1)]); input()
        for i in (0, 1):
            for method in (old[i].add, old[i].peek):
                try: print(int(method(zero(i))))
                except jax.errors.JaxRuntimeError as error: print(str(error).splitlines()[0])
        jax.clear_caches(); random.seed(0)
        print(int(Counter().add(zero(0))))
        """,
        target=head.target,
    )
    assert client.read_line() == "[1, 2, 1, 2]"
    os.kill(head.status()["workers"][0]["pid"], signal.SIGKILL)
    wait_until(lambda: head.status()["workers"][0]["losses"])
    wait_until(lambda: head.states() == ["ready"] * 2, 60)
    client.resume()
    *errors, fresh = client.succeeds().stdout.splitlines()
    assert [error.partition(" went")[0] for error in errors] == [
        "DATA_LOSS: Colocated Python's state on worker 0",
        *(f"DATA_LOSS: This colocated object's state on worker {rank}" for rank in (0, 1, 1)),
    ]
    assert all("Worker 0 (" in error and "is lost" in error for error in errors[:2])
    assert all("re-formed as a slice came back" in error for error in errors[2:])
    assert fresh == "1"


@pytest.mark.slow
def test_globals_and_a_trace_that_a_hand_over_takes_are_errors_with_the_cause(launch, tmp_path):
    (tmp_path / "loader.py").write_text("import itertools\nbatches = itertools.count()")
    head = launch.head("--workers", 1, "--allow-python")
    workers = [launch.worker(head, PYTHONPATH=tmp_path) for _ in range(2)]
    code = """
        import loader
        from jax.experimental.colocated_python import colocated_python
        x = jax.device_put(0, jax.devices()[0])
        batch = colocated_python(lambda x: x + next(loader.batches))
        skip = colocated_python(lambda x: x + next(loader.batches))
        print(batch(x), batch(x), skip(x), skip(x))
        jax.profiler.start_trace("trace"); print(); input()
        batch(x), skip(x)  # Nobody reads these.
        for call in (lambda: int(batch(x)), jax.profiler.stop_trace):
            try: print(call())
            except jax.errors.JaxRuntimeError as error: print(str(error).splitlines()[0])
        skip(x)
        print(batch(x))
    """
    client = launch.program(code, target=head.target)
    assert (client.read_line(), client.read_line()) == ("0 1 2 3", "")
    wait_until(lambda: head.status()["spares"])
    (leaving,) = [worker for worker in workers if worker.pid == head.status()["workers"][0]["pid"]]
    leaving.popen.terminate()
    leaving.fails()
    client.resume()
    *errors, afresh = client.succeeds().stdout.splitlines()
    cause = "went with its device process: worker 0 was told to stop, and a spare replaced it."
    assert [error.startswith("DATA_LOSS") and cause in error for error in errors] == [True] * 2
    assert afresh == "1"
    assert list(tmp_path.glob("trace/**/client-*.xplane.pb"))


@pytest.mark.slow
def test_forming_a_new_job_spares_callbacks_that_use_the_devices_and_outlives_dead_clients(launch):
    head = launch.server("--local-workers", 2, "--slices", 2)
    ahead = launch.program(
        """
        x = jnp.ones((300, 300)); print()
        while True: x = jax.lax.fori_loop(0, 50, lambda i, x: jnp.tanh(x @ x), x)
        """,
        target=head.target,
    )
    calling = launch.program(
        """
        def nested(x):
            print(); input()
            return np.asarray(jnp.arange(3).sum() + int(x))
        print(jax.pure_callback(nested, jax.typeof(np.int32(0)), jnp.int32(1)))
        """,
        target=head.target,
    )
    for client in (ahead, calling):
        client.read_line()
    os.kill(head.status()["workers"][1]["pid"], signal.SIGKILL)
    wait_until(lambda: head.states()[0] == "regrouping")
    os.kill(ahead.pid, signal.SIGKILL)
    calling.resume()
    assert calling.succeeds().stdout == "4\n"
    wait_until(lambda: head.states() == ["ready"] * 2, 60)
    assert [worker["losses"] for worker in head.status()["workers"]] == [0, 1]


@pytest.mark.slow
@pytest.mark.skipif(not network.is_available(), reason="needs root and iproute2")
def test_workers_that_cannot_reach_each_other_say_so(launch):
    lan = network.Lan(launch, 2)
    head = launch.head("--workers", 2, "--tls-from-token", listen=f"{lan.HUB}:29000", under=lan.hub)
    for host in lan.hosts:
        launch.worker(head, "--address", "127.0.0.1", under=host)
    client = launch.program("print(sharded(np.arange(2)).sum())", target=head.target, under=lan.hub)
    assert "cannot reach worker" in client.fails().stderr


@pytest.mark.slow
def test_a_frozen_worker_is_replaced_and_a_busy_one_is_not(launch):
    flags = ["--local-workers", 4, "--slices", 2, "--worker-timeout", 3, "--allow-python"]
    head = launch.server(*flags)
    client = launch.program(
        """
        import ctypes
        from jax.experimental import colocated_python
        from pathwaysutils.elastic.manager import Manager
        @colocated_python.colocated_python
        def hold_the_gil(x):
            ctypes.PyDLL(None).sleep(5)
            return x
        print(hold_the_gil(sharded(np.arange(4))).sum())
        attempts = []
        @Manager().elastic_retry(poll_interval=0.2)
        def work():
            attempts.append(sharded(np.arange(4)))
            print("attempt", len(attempts))
            while len(attempts) == 1: int(attempts[0].sum())
            return attempts[-1].sum()
        print(work())
        """,
        target=head.target,
    )
    assert [client.read_line(), client.read_line()] == ["6", "attempt 1"]
    os.kill(head.status()["workers"][3]["pid"], signal.SIGSTOP)
    assert client.succeeds().stdout == "attempt 2\n6\n"
    assert [worker["losses"] for worker in head.status()["workers"]] == [0, 0, 0, 1]


@pytest.mark.slow
def test_the_example_shrinks_grows_and_ends_with_undisturbed_losses(launch):
    def losses(lines):
        return {
            int(line.split()[1]): float(line.split()[3])
            for line in lines
            if line.startswith("step")
        }

    head = launch.head("--workers", 3, "--slices", 3)
    workers = [launch.worker(head, "--rank", rank) for rank in range(3)]
    calm = launch.script(ELASTIC, "--steps", 200, "--pause", 0, target=head.target).succeeds()
    run, lines = launch.script(ELASTIC, "--steps", 200, target=head.target), []

    def read_until(text):
        while not lines or text not in lines[-1]:
            lines.append(run.read_line())

    read_until("step 12 ")
    os.kill(workers[0].pid, signal.SIGKILL)
    read_until("from step 10 on slices [1, 2]")
    read_until("step 20 ")
    launch.worker(head, "--rank", 0)
    read_until("on slices [0, 1, 2]")
    lines += run.succeeds().stdout.splitlines()
    assert losses(lines) == pytest.approx(losses(calm.stdout.splitlines()), rel=1e-4)


@pytest.mark.slow
@pytest.mark.skipif(not network.is_available(), reason="needs root and iproute2")
def test_a_short_run_of_the_chaos_script(launch):
    chaos = launch.script(
        REPOSITORY / "tests/chaos.py", "--faults", 6, "--mib", 4, JAX_PLATFORMS=""
    )
    while "faults, all recovered" not in chaos.read_line():
        pass
    chaos.succeeds()


@pytest.mark.parametrize("devices", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_survivors_keep_their_processes_through_a_loss(launch, devices):
    head = launch.head("--workers", 3, "--slices", 3, "--cpu-devices", devices)
    workers = [launch.worker(head, "--rank", rank) for rank in range(3)]
    client = launch.program(
        """
        spin = jax.jit(lambda x: jax.lax.while_loop(lambda x: x.sum() > 0, jnp.abs, x))
        left = [d for d in jax.devices() if d.slice_index]
        kept, x = sharded(np.arange(12), left), sharded(np.ones(12))
        running = spin(x); time.sleep(1); print()
        try: running.block_until_ready()
        except jax.errors.JaxRuntimeError as error: print(str(error)[:9])
        print(kept.sum()); input()
        """,
        target=head.target,
    )
    client.read_line()
    before = [worker.children() for worker in workers[1:]]
    os.kill(workers[0].pid, signal.SIGKILL)
    assert [client.read_line(), client.read_line()] == ["DATA_LOSS", "66"]
    if devices == 1 and not launches_can_starve("cpu"):
        assert [worker.children() for worker in workers[1:]] == before


@pytest.mark.slow
@pytest.mark.parametrize("devices", [None, 2])
def test_training_goes_through_warned_losses_with_a_spare(launch, devices):
    count = int(os.environ.get("WARNED_LOSSES", 2))
    code = """
        step = jax.jit(lambda w: (w - 0.1 * jnp.sin(w) * jnp.cos(w).mean(), (w * w).mean()))
        w = sharded(np.linspace(0, 3, 2**20, dtype=np.float32))
        for line in sys.stdin:
            for _ in range(300): w, loss = step(w)
            print(float(loss))
    """
    head = launch.head("--workers", 2)
    workers = [launch.worker(head) for _ in range(3)]
    client = launch.program(code, target=head.target, PATHWAYS_DEVICES=devices)
    plain = launch.program(code, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES=2)

    def expect_the_same():
        plain.resume()
        assert float(client.read_line()) == pytest.approx(float(plain.read_line()), rel=1e-5)

    client.resume()
    expect_the_same()
    for turn in range(count):
        wait_until(lambda: head.status()["spares"], 60)
        pid = head.status()["workers"][turn % 2]["pid"]
        client.resume()
        os.kill(pid, signal.SIGTERM)
        next(worker for worker in workers if worker.pid == pid).fails()
        workers.append(launch.worker(head))
        expect_the_same()
    client.resume()
    expect_the_same()
    assert [worker["losses"] for worker in head.status()["workers"]] == [0, 0]

    wait_until(lambda: head.status()["spares"], 60)
    spare, lost = head.status()["spares"][0]["pid"], head.status()["workers"][1]["pid"]
    os.kill(lost, signal.SIGKILL)
    wait_until(lambda: head.status()["workers"][1]["pid"] == spare)


@pytest.mark.slow
def test_launches_that_run_ahead_as_on_an_accelerator(launch, tmp_path):
    (tmp_path / "ahead.py").write_text(
        "from pathways_plugin.cluster.worker import launches\n"
        "launches.may_run_ahead = lambda program: True\n"
        "launches.VotedLaunch.can_be_left_behind = lambda self: False"
    )
    head = launch.head("--workers", 2, "--slices", 2, "--preload", "ahead")
    workers = [launch.worker(head, "--rank", rank, PYTHONPATH=tmp_path) for rank in range(2)]
    client = launch.program(
        """
        step = jax.jit(lambda x: (x * 3 + x.sum()) % 1009, donate_argnums=0)
        x, kept = sharded(expected := np.arange(8)), jax.device_put(7, jax.devices()[1])
        try:
            for turn in range(10**6):
                for _ in range(50): x, expected = step(x), (expected * 3 + expected.sum()) % 1009
                assert x.tolist() == expected.tolist()
                if turn == 5: print()
        except jax.errors.JaxRuntimeError as error: print(str(error)[:9], kept + 1)
        """,
        target=head.target,
    )
    client.read_line()
    os.kill(workers[0].pid, signal.SIGKILL)
    assert client.succeeds().stdout == "DATA_LOSS 8\n"


@pytest.mark.slow
def test_the_example_waits_quietly_while_every_slice_is_down(launch):
    head = launch.head("--workers", 2, "--slices", 2)
    workers = [launch.worker(head) for _ in range(2)]
    run = launch.script(ELASTIC, "--steps", 1000, target=head.target)
    while "step 6 " not in run.read_line():
        pass
    for worker in workers:
        os.kill(worker.pid, signal.SIGKILL)
    wait_until(lambda: "Elastic event detected" in run.stderr)
    time.sleep(4)
    assert run.stderr.count("Elastic event detected") <= 2, run.stderr[-3000:]
    launch.worker(head)
    assert "Every slice was lost at once" in run.fails().stderr
