"""Orbax, unmodified, with the workers reading and writing."""

import pathlib
import re

import pytest
from processes import TRAIN, peak_memory, reset_peak_memory

FORMATS = pathlib.Path(__file__).with_name("checkpoint_formats.py")
ON = {"ENABLE_PATHWAYS_PERSISTENCE": 1}

ROUND_TRIP = """
import orbax.checkpoint as ocp
from orbax.checkpoint import v1
def round_trip(name, **options):
    state, path = {"x": sharded(np.arange(8.0))}, os.path.abspath(name)
    checkpointer = ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**options))
    checkpointer.save(path, state)
    arguments = ocp.checkpoint_utils.construct_restore_args(state)
    assert checkpointer.restore(path, restore_args=arguments)["x"].tolist() == list(range(8))
def choose_googles():
    from orbax.checkpoint._src.serialization import cloud_pathways_array_handler as google
    handler = google.CloudPathwaysArrayHandler()
    ocp.type_handlers.register_type_handler(jax.Array, handler, override=True)
def save_with_v1():
    v1.save_pytree(os.path.abspath("v1"), [jnp.ones(2)])
def handler():
    return type(ocp.type_handlers.get_type_handler(jax.Array)).__name__
"""


def written_by_workers(folder):
    return sorted({path.parent.name for path in folder.rglob("ocdbt.process_worker0")})


def test_stock_orbax_reads_ours_and_we_read_theirs(launch, server, tmp_path):
    plain = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": 4}
    theirs = launch.script(FORMATS, "save", tmp_path / "theirs", fork=True, **plain)
    launch.script(
        FORMATS, "save", tmp_path / "ours", fork=True, target=server.target, **ON
    ).succeeds()
    theirs.succeeds()
    assert written_by_workers(tmp_path / "ours") == [
        *("cast", "default", "ocdbt1-zarr2", "ocdbt1-zarr3", "state")
    ]
    stock = launch.script(FORMATS, "check", tmp_path / "ours", fork=True, **plain)
    ours = launch.script(
        FORMATS, "check", tmp_path / "theirs", fork=True, target=server.target, **ON
    )
    assert stock.succeeds().stdout == ours.succeeds().stdout == "done\n"


@pytest.mark.parametrize(
    "start",
    [
        "jax.devices(); import pathwaysutils; pathwaysutils.initialize()",
        "import pathwaysutils; pathwaysutils.initialize()",
    ],
)
@pytest.mark.any_server
@pytest.mark.any_jax
def test_the_variable_is_enough_and_wins_over_pathwaysutils(launch, server, tmp_path, start):
    code = f"{start}\n{ROUND_TRIP}\nround_trip('v0'); save_with_v1()"
    launch.program(code, target=server.target, **ON).succeeds()
    assert written_by_workers(tmp_path) == ["state", "v0"]


def test_each_handler_that_a_program_can_choose(launch, gpu_like_server, tmp_path):
    code = """
import pathways_plugin
round_trip("through the client")
print(handler())
choose_googles()
round_trip("google", use_ocdbt=False)
print(handler())
ocp.pathways.register_type_handlers()
round_trip("colocated")
print(ocp.type_handlers.get_type_handler(jax.Array).dispatcher.name())
pathways_plugin.persistence.register(timeout=60)
round_trip("ours"); save_with_v1()
"""
    printed = launch.program(ROUND_TRIP + code, target=gpu_like_server.target).succeeds().stdout
    assert printed.split() == ["ArrayHandler", "CloudPathwaysArrayHandler", "colocated_python"]
    assert written_by_workers(tmp_path) == ["ours", "state"]


@pytest.mark.any_jax
def test_the_variable_yields_to_a_handler_that_was_registered_by_hand(launch, server):
    code = """
choose_googles()
round_trip("google", use_ocdbt=False)
assert handler() == "CloudPathwaysArrayHandler"
"""
    launch.program(ROUND_TRIP + code, target=server.target, **ON).succeeds()


@pytest.mark.any_server
@pytest.mark.any_jax
def test_what_still_passes_through_the_client_is_reported(launch, server, tmp_path):
    code = """
import pathways_plugin
jax.devices()
context = v1.Context()
context.pathways.checkpointing_impl = ocp.pathways.CheckpointingImpl.NO_DISPATCHER
with context:
    save_with_v1()
print("so far on the workers", file=sys.stderr)
own = ocp.type_handlers.ArrayHandler(enable_write_sharding_file=False)
ocp.type_handlers.register_type_handler(jax.Array, own, override=True)
round_trip("by hand")
pathways_plugin.persistence.register()
round_trip("as advised")
"""
    program = launch.program(ROUND_TRIP + code, target=server.target, **ON).succeeds()
    parts = program.stderr.split("so far on the workers")
    assert [part.count("arrays pass through the client") for part in parts] == [0, 1]
    assert written_by_workers(tmp_path) == ["as advised", "state"]
    assert not (tmp_path / "as advised" / "_sharding").exists()


@pytest.mark.slow
def test_a_checkpoint_does_not_keep_a_cleared_backend_alive(launch, tmp_path):
    code = """
import jax.extend, psutil
for name in ("first", "second"):
    round_trip(name)
    servers = psutil.Process().children(recursive=True)
    jax.extend.backend.clear_backends()
    assert servers and not psutil.wait_procs(servers, timeout=20)[1]
"""
    launch.program(ROUND_TRIP + code, **ON).succeeds()
    assert written_by_workers(tmp_path) == ["first", "second"]


@pytest.mark.any_jax
def test_a_bad_value_of_the_variable_is_named(launch):
    program = launch.program("jax.devices()", ENABLE_PATHWAYS_PERSISTENCE="yes").fails()
    assert "ENABLE_PATHWAYS_PERSISTENCE is 'yes'. Set it to 1 or 0" in program.stderr


@pytest.mark.slow
def test_the_training_example_resumes_with_the_same_losses(
    launch, server, plain_training, tmp_path
):
    settings = {"target": server.target, **ON}
    first = launch.script(TRAIN, "--checkpoints", "run", "--epochs", 4, **settings).succeeds()
    rest = launch.script(TRAIN, "--checkpoints", "run", "--profile", "trace", **settings).succeeds()
    before, after, whole = (
        re.findall("epoch.*", output) for output in (first.stdout, rest.stdout, plain_training)
    )
    assert before + after == whole
    assert len(after) == 6
    assert written_by_workers(tmp_path / "run") == ["default"]
    assert len(list(tmp_path.glob("trace/plugins/profile/*/*.xplane.pb"))) == 2


LIMITED = """
from orbax.checkpoint import v1
context = v1.Context()
context.memory.write_concurrent_bytes = context.memory.read_concurrent_bytes = 20 * 2**20
context.array.loading.enable_padding_and_truncation = True
state = [jax.random.bits(jax.random.key(i), 2**22).block_until_ready() for i in range(24)]
with context:
    print("ready"); input()
    v1.save(os.path.abspath("c"), state)
    print("saved"); input()
    # Each reads a whole chunk for a few values, so nearly all the memory is the reading's.
    starts = v1.load(os.path.abspath("c"), [jnp.zeros(4, jnp.uint32)] * 24)
    print("restored"); input()
assert all(np.array_equal(start, whole[:4]) for start, whole in zip(starts, state))
"""


@pytest.mark.slow
def test_orbaxs_limits_bound_the_workers_memory(launch):
    server = launch.server(MALLOC_MMAP_THRESHOLD_=2**20)  # So that freed memory is given back.
    program = launch.program(LIMITED, target=server.target, **ON)
    assert program.read_line() == "ready"
    (worker,) = server.device_processes()
    for stage in ("saved", "restored"):
        before = reset_peak_memory(worker.pid)
        program.resume()
        assert program.read_line() == stage
        assert peak_memory(worker.pid) - before < 160 * 2**20, stage  # The state is 384 MiB.
    program.resume()
    program.succeeds()


def test_orbaxs_features_that_it_turns_off_for_pathways(launch, server):
    code = """
        import json, signal, socket, struct
        from orbax.checkpoint import CheckpointManager, CheckpointManagerOptions, args, v1
        with socket.create_server(("127.0.0.1", 0)) as free:
            address = f"127.0.0.1:{free.getsockname()[1]}"
        jax.distributed.initialize(address, 1, 0, coordinator_bind_address=address)

        values = np.arange(12, dtype="<i4").reshape(4, 3)
        header = json.dumps({"t": {"dtype": "I32", "shape": [4, 3], "data_offsets": [0, 48]}})
        with open("m.safetensors", "wb") as file:
            file.write(struct.pack("<Q", len(header)) + header.encode() + values.tobytes())
        context = v1.Context()
        context.checkpoint_layout = v1.options.CheckpointLayout.SAFETENSORS
        with context:  # The first load comes before JAX has started.
            assert np.array_equal(v1.load(os.path.abspath("m.safetensors"))["t"], values)
            like = sharded(np.zeros((4, 3), np.float32))
            state = v1.load(os.path.abspath("m.safetensors"), {"t": like})
        assert np.array_equal(state["t"], values)
        assert (state["t"].sharding, state["t"].dtype) == (like.sharding, like.dtype)

        options = CheckpointManagerOptions(save_interval_steps=10**6)
        with CheckpointManager(os.path.abspath("run"), options=options) as manager:
            assert manager.save(0, args=args.StandardSave(state))
            assert not manager.save(1, args=args.StandardSave(state))
            os.kill(os.getpid(), signal.SIGTERM)
            for step in range(2, 1000):
                if manager.save(step, args=args.StandardSave(state)):
                    break
                time.sleep(0.02)
            manager.wait_until_finished()
            assert manager.all_steps() == [0, step]
    """
    assert "pass through" not in launch.program(code, target=server.target).succeeds().stderr
