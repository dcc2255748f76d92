"""What only a cluster has. `pytest --cluster` runs the other suites on one."""

import gzip
import json
import os
import re

import network
import pytest
from processes import REPOSITORY, TRAIN


def test_devices_have_plain_names_and_carry_their_host_and_slice(launch, cluster):
    code = """
        print([str(d) for d in jax.devices()], jax.process_count(), jax.local_device_count())
        print([(d.id, d.slice_index, d.virtual_task_index) for d in jax.devices()])
    """
    plain = launch.program(code, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES=4)
    names, places = launch.program(code, target=cluster.target).succeeds().stdout.splitlines()
    assert names == plain.read_line()
    assert places == "[(0, 0, 0), (1, 0, 0), (2, 1, 1), (3, 1, 1)]"


def bytes_received(head):
    """From clients and workers alike, less the small frames."""
    return sum(map(int, re.findall(r"^received (\d+)", head.stderr, re.M)))


def test_any_device_put_goes_from_worker_to_worker(launch, cluster):
    client = launch.program(
        """
        import itertools
        from pathways_plugin.transfers import shared_memory
        shared_memory.challenge = str  # As if on another machine.
        d, values = jax.devices(), np.arange(2**20, dtype=np.int32).reshape(1024, 1024)
        def on(ids, *spec):
            mesh = jax.sharding.Mesh(np.array(d)[np.array(ids)], ("a", "b"))
            return jax.NamedSharding(mesh, jax.P(*spec))
        places = [
            on([[0]]), on([[3]]), on([[0, 1]], "b"), on([[3], [2]], None, "a"), on([[2, 0]]),
            on([[3, 1], [0, 2]], "a", "b"), on([[0, 1], [2, 3]], "b"),
        ]
        print(); input()
        jax.device_put(values, on([[0, 1], [2, 3]])).block_until_ready()
        print(); input()
        sources = [jax.device_put(values, place).block_until_ready() for place in places]
        print(); input()
        moved = jax.block_until_ready([jax.device_put(x, to) for x in sources for to in places])
        print(); input()
        for x, to in zip(moved, itertools.cycle(places)):
            assert x.sharding == to
            assert all((np.asarray(s.data) == values[s.index]).all() for s in x.addressable_shards)
        """,
        target=cluster.target,
    )
    readings = []
    for _ in range(4):
        client.read_line()
        readings.append(bytes_received(cluster) / 2**20)
        client.resume()
    assert 3.5 < readings[1] - readings[0] < 4.5  # A replicated array is uploaded once.
    assert readings[3] - readings[2] < 1  # Of more than 150 MiB.
    client.succeeds()


def test_a_part_that_cannot_start_hangs_nobody(launch, cluster):
    client = launch.program(
        """
        d = jax.devices()
        total, x = jax.jit(lambda x: x.sum()), sharded(np.arange(4.0))
        huge = jax.jit(lambda x: jnp.full((2**23, 2**23), x).cumsum(0)[x.astype(int)[0], :1])
        pieces = [s.data for s in x.addressable_shards]
        pieces[3] = huge(pieces[3])
        half_lost = jax.make_array_from_single_device_arrays(x.shape, x.sharding, pieces)
        for shard in total(half_lost).addressable_shards:
            try: print(float(shard.data))
            except jax.errors.JaxRuntimeError as error: print("memory" in str(error))
        print(float(total(x)))
        """,
        target=cluster.target,
    )
    assert client.succeeds().stdout.split() == ["True"] * 4 + ["6.0"]


@pytest.mark.any_jax
def test_a_worker_that_cannot_compile_or_launch_fails_the_program_alone(launch, tmp_path):
    (tmp_path / "faulty.py").write_text(
        """
import os
from pathways_plugin.runtime.machine import Machine
from pathways_plugin.runtime.program import Program
def fail_on_one(owner, name, is_doomed):
    original = getattr(owner, name)
    def patched(self, first, *rest):
        if os.environ.get("FAULTY") and is_doomed(self, first): raise RuntimeError(f"no {name}")
        return original(self, first, *rest)
    setattr(owner, name, patched)
fail_on_one(Machine, "compile", lambda self, source: b"cursed" in source.module)
fail_on_one(Program, "launch", lambda self, arguments: "doomed" in self.signature.name)
"""
    )
    head = launch.head("--workers", 2)
    for faulty in ("", "1"):
        launch.worker(head, "--preload", "faulty", PYTHONPATH=tmp_path, FAULTY=faulty)
    client = launch.program(
        """
        def cursed(x): return x.sum()
        def doomed(x): return x.sum()
        x = sharded(np.arange(4))
        for function in (cursed, doomed):
            try: [int(s.data) for s in jax.jit(function)(x).addressable_shards]
            except jax.errors.JaxRuntimeError as error: print(str(error).splitlines()[0])
        print(x.sum())
        """,
        target=head.target,
    )
    compiling, launching, total = client.succeeds().stdout.splitlines()
    assert ("no compile" in compiling, "no launch" in launching, total) == (True, True, "6")


def test_the_pipelines_stages_overlap_in_its_profile(launch, cluster, tmp_path):
    pipeline = launch.script(
        REPOSITORY / "examples/pipeline.py", "--profile", "p", target=cluster.target
    )
    assert "same results: True" in pipeline.succeeds().stdout
    (file,) = tmp_path.rglob("*.trace.json.gz")
    assert sorted(p.name.split("-")[0] for p in file.parent.glob("*.pb")) == [
        "client",
        "worker0",
        "worker1",
    ]
    events = json.loads(gzip.decompress(file.read_bytes()))["traceEvents"]
    loops = [e for e in events if e["name"].startswith("while") and "dur" in e]
    assert any(
        a["pid"] != b["pid"] and a["ts"] < b["ts"] < a["ts"] + a["dur"]
        for a in loops
        for b in loops
    )


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_four_clients_on_overlapping_devices_never_deadlock(launch):
    """SOAK_SECONDS=300 is the full run."""
    head = launch.server("--local-workers", 3, "--cpu-devices", 2)
    code = f"""
        random, total = np.random.default_rng(SEED), jax.jit(lambda x: (x + x.sum()) % 1009)
        sets = [[jax.devices()[i] for i in random.permutation(6)[:n]] for n in (2, 3, 4, 6, 2, 3)]
        expected, end = np.arange(12), time.time() + {os.environ.get("SOAK_SECONDS", 15)}
        x = sharded(expected)
        while time.time() < end:
            for _ in range(5):
                x = sharded(x, sets[random.integers(6)])
                for _ in range(random.integers(1, 8)):
                    x, expected = total(x), (expected + expected.sum()) % 1009
            print(x.tolist() == expected.tolist())
        print("done")
    """
    clients = [launch.program(code.replace("SEED", str(i)), target=head.target) for i in range(4)]
    for client in clients:
        lines = list(iter(client.read_line, "done"))
        assert set(lines) == {"True"}
        print(len(lines), "rounds")
    assert [worker["losses"] for worker in head.status()["workers"]] == [0] * 3


def losses(output):
    return [float(line.split()[-1].rstrip("%")) for line in output.splitlines()[1:]]


@pytest.mark.slow
@pytest.mark.parametrize("where", ["namespaces", "four workers", "ray"])
def test_the_training_example_has_plain_jaxs_losses(launch, plain_training, where):
    if where != "four workers" and not network.is_available():
        pytest.skip("needs root and iproute2")
    if where == "namespaces":
        lan = network.Lan(launch, 2)
        head = launch.head(
            "--workers", 2, "--tls-self-signed", listen=f"{lan.HUB}:29000", under=lan.hub
        )
        head.target = f"grpcs://{head.address}"
        for host in lan.hosts:
            launch.worker(head, "--cpu-devices", 2, under=host)
        ours = launch.script(TRAIN, target=head.target, under=lan.hub)
    elif where == "four workers":
        ours = launch.script(TRAIN, target=launch.server("--local-workers", 4).target)
    else:
        pytest.importorskip("ray")
        ours = launch.program(
            ON_RAY, under=network.Lan(launch, 0).hub, JAX_PLATFORMS="", **RAY_SETTINGS
        )
    assert losses(ours.succeeds().stdout) == pytest.approx(losses(plain_training), rel=1e-3)
    assert "IFRT proxy" not in ours.stderr


RAY_SETTINGS = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": 0,
    "RAY_USAGE_STATS_ENABLED": 0,
    "RAY_AUTH_MODE": "disabled",
    "PYTHONPATH": REPOSITORY / "tests",
}
ON_RAY = f"""
import psutil, ray, runpy, pathways_plugin.ray
from processes import ask, is_gone, wait_until
ray.init(num_cpus=2, include_dashboard=False, log_to_driver=False, object_store_memory=10**8)
def ours(word):
    return [p for p in psutil.Process().children(True) if word in ask(p, "cmdline")]
with pathways_plugin.ray.start(2, serve_flags=["--cpu-devices", "2"]) as cluster:
    cluster.use()
    runpy.run_path({str(TRAIN)!r}, run_name="__main__")
    workers = ours("--rank")
    workers[0].kill()
    while True:  # Until it has been started again.
        try:
            if set(ours("--rank")) - set(workers) and sharded(np.arange(4)).sum() == 6: break
        except jax.errors.JaxRuntimeError: pass
        time.sleep(0.2)
    device_process = "pathways_plugin.cluster.worker.fork_server"
    everyone = ours("--rank") + ours("serve") + ours(device_process)
wait_until(lambda: all(map(is_gone, everyone)))
"""
