"""A save that goes wrong finalises nothing, and a restore never makes values up."""

import os
import random
import signal
import subprocess
import time

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from jax.experimental.layout import Format, Layout
from oracle import describe, split
from pathwaysutils.elastic import elastic
from processes import wait_until

from pathways_plugin import persistence

VALUES = np.random.default_rng(0).random((8, 1024), np.float32)
ON = {"ENABLE_PATHWAYS_PERSISTENCE": 1}


@pytest.fixture(autouse=True)
def on_the_workers(remote):
    persistence.register()


def restore(path, like, **options):
    arguments = ocp.checkpoint_utils.construct_restore_args(like)
    return ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**options)).restore(
        path, restore_args=arguments
    )


def test_an_asynchronous_save_has_the_values_as_of_the_call(remote, tmp_path):
    step = jax.jit(lambda state: jax.tree.map(lambda x: x + 1, state), donate_argnums=0)
    state = step({"x": jax.device_put(np.zeros((4, 2**20), np.int32), split(remote, "x"))})
    with ocp.CheckpointManager(tmp_path) as manager:
        for number in (1, 21, 41):
            manager.save(number, args=ocp.args.StandardSave(state))
            for _ in range(20):
                state = step(state)
        for number in (1, 21, 41):
            manager.wait_until_finished()
            restored = manager.restore(number, args=ocp.args.StandardRestore(state))
            assert np.unique(restored["x"]).tolist() == [number]


def test_local_arrays_beside_remote_ones_and_a_layout(remote, local, tmp_path):
    state = {
        "here": jax.device_put(VALUES, split(local, "x")),
        "there": jax.device_put(VALUES, split(remote, "x")),
        "local key": jax.device_put(jax.random.key(1), local[0]),
        "remote key": jax.device_put(jax.random.key(1), remote[0]),
    }
    ocp.PyTreeCheckpointer().save(tmp_path / "c", state)
    arguments = ocp.checkpoint_utils.construct_restore_args(state)
    transposed = Format(Layout((1, 0)), state["there"].sharding)
    arguments["there"] = ocp.ArrayRestoreArgs(sharding=transposed)
    restored = ocp.PyTreeCheckpointer().restore(tmp_path / "c", restore_args=arguments)
    for name in ("here", "there"):
        assert describe(restored[name]) == describe(state[name])
    assert restored["there"].format.layout.major_to_minor == (1, 0)
    assert restored["local key"] == state["local key"]
    assert restored["remote key"] == state["remote key"]


@pytest.mark.parametrize("damage", [os.unlink, lambda path: os.truncate(path, 100)])
@pytest.mark.parametrize("use_compression", [False, True])
@pytest.mark.parametrize("use_zarr3", [False, True])
@pytest.mark.parametrize("use_ocdbt", [False, True])
def test_a_lost_chunk_is_an_error(remote, tmp_path, use_ocdbt, use_zarr3, use_compression, damage):
    options = {"use_ocdbt": use_ocdbt, "use_zarr3": use_zarr3, "use_compression": use_compression}
    state = {"x": jax.device_put(VALUES, split(remote, "x"))}
    ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**options)).save(tmp_path / "c", state)
    damage(max(filter(os.path.isfile, tmp_path.rglob("*")), key=os.path.getsize))
    with pytest.raises(Exception, match="error while reading array index") as error:
        restore(tmp_path / "c", state, **options)
    assert not elastic.is_error_due_to_slice_down(error.value)
    assert "Cannot restore 'x' in" in error.value.__cause__.__notes__[0]


def test_a_folder_that_is_not_shared_is_refused(remote, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    state, ways_out = {"x": jnp.ones(4)}, "do not share .* shared folder.* object store.* unset"
    with pytest.raises(jax.errors.JaxRuntimeError, match=ways_out):
        ocp.PyTreeCheckpointer().save("/proc/self/cwd/new", state)  # Each process has its own.
    assert not any(p.is_file() and p.name != "_CHECKPOINT_METADATA" for p in tmp_path.rglob("*"))
    ocp.PyTreeCheckpointer().save(tmp_path / "old", state)
    with pytest.raises(jax.errors.JaxRuntimeError, match=ways_out):
        restore("/proc/self/cwd/old", state)


@pytest.mark.parametrize("timeout", [0, -1, "1h", True, float("nan")])
def test_a_bad_timeout_is_refused(timeout):
    with pytest.raises(ValueError, match=f"timeout is {timeout!r}"):
        persistence.register(timeout)


SAVES = """
import orbax.checkpoint as ocp
def attempt(action):
    try:
        action()
        print("ok")
    except Exception as error:
        print(repr(error))
def save(folder, step, size=4):
    with ocp.CheckpointManager(os.path.abspath(folder)) as manager:
        manager.save(step, args=ocp.args.StandardSave([jax.random.bits(jax.random.key(0), size)]))
def newest(folder):
    with ocp.CheckpointManager(os.path.abspath(folder)) as manager:
        like = [jax.random.bits(jax.random.key(0), 4)]
        assert (manager.restore(None, args=ocp.args.StandardRestore(like))[0] == like[0]).all()
        print(manager.all_steps())
"""


def test_storage_roots_confine_checkpoints_profiles_and_dumps(launch, tmp_path):
    for name in ("a", "b", "ab"):
        (tmp_path / name).mkdir()
    (tmp_path / "a" / "link").symlink_to(tmp_path / "ab")
    code = """
from pathwaysutils.plugin_executable import PluginExecutable
dump = lambda to: jax.jit(jnp.sin, compiler_options={"xla_dump_to": to})(1.0)
def trace(to):
    PluginExecutable("{profileRequest: {traceLocation: '%s'}}" % to).call()[1].result()
attempt(lambda: save("a/run", 1) or save("b", 1) or dump("a/dump"))
for place in ("ab", "a/../ab", "a/link"):
    attempt(lambda: save(place, 1))
    attempt(lambda: dump(place))
    attempt(lambda: trace(os.getcwd() + "/" + place))
os.rename("b/1/default/ocdbt.process_worker0", "moved")
os.symlink(os.path.abspath("moved"), "b/1/default/ocdbt.process_worker0")
attempt(lambda: newest("b"))
"""
    server = launch.server("--storage-root", "a", "--storage-root", tmp_path / "b")
    allowed, *refused = (
        launch.program(SAVES + code, target=server.target, **ON).succeeds().stdout.splitlines()
    )
    assert (allowed, len(refused)) == ("ok", 10)
    assert all("is outside this server's --storage-root" in line for line in refused), refused
    assert list((tmp_path / "a" / "dump").iterdir())
    assert not [p for p in (tmp_path / "ab").rglob("*") if p.is_file() and p.name[0] != "_"]


def test_a_missing_permission_finalises_nothing(launch, tmp_path):
    loses_its_rights = """
        import ctypes, signal
        ctypes.CDLL(None).capset((ctypes.c_int * 2)(0x20080522, 0), (ctypes.c_int * 6)())  # Root's.
        signal.signal(signal.SIGUSR1, lambda *_: os.umask(0o222))
    """
    server = launch.server("--single-process", setup=loses_its_rights)
    code = f"save('run', 1); os.kill({server.pid}, {int(signal.SIGUSR1)})\n"
    code += f"while 'Umask:\\t0222' not in open('/proc/{server.pid}/status').read(): pass\n"
    code += "attempt(lambda: save('run', 2)); newest('run')"
    program = launch.program(SAVES + code, target=server.target, **ON)
    error, steps = program.succeeds().stdout.splitlines()
    assert error.startswith("ValueError('PERMISSION_DENIED: ")
    assert steps == "[1]"
    subprocess.run(["chmod", "-R", "u+w", tmp_path], check=True)


@pytest.mark.slow
def test_a_full_disk_finalises_nothing(launch, tmp_path):
    (tmp_path / "disk").mkdir()
    code = """
import ctypes
assert ctypes.CDLL(None).mount(b"none", b"disk", b"tmpfs", 0, b"size=1m") == 0
save("disk", 1); attempt(lambda: save("disk", 2, 2**20)); newest("disk")
"""
    namespace = ["unshare", "--map-root-user", "--mount"]
    if subprocess.run([*namespace, "true"]).returncode:
        pytest.skip("needs a mount namespace")
    program = launch.program(SAVES + code, under=namespace, **ON)
    error, steps = program.succeeds().stdout.splitlines()
    assert error.startswith("ValueError('RESOURCE_EXHAUSTED: ")
    assert steps == "[1]"


SAVE_LOOP = """
import orbax.checkpoint as ocp
make = jax.jit(lambda step: [jax.random.bits(jax.random.key(step + i), 2**20) for i in range(4)])
state = lambda step: [sharded(x) for x in make(step)]
options = ocp.CheckpointManagerOptions(max_to_keep=3)
manager = ocp.CheckpointManager(os.path.abspath("run"), options=options)
step = manager.latest_step() or 0
if step:
    restored = manager.restore(step, args=ocp.args.StandardRestore(state(0)))
    assert all(np.array_equal(a, b) for a, b in zip(restored, state(step), strict=True))
print(step)
while True:
    manager.save(step := step + 1, args=ocp.args.StandardSave(state(step)))
    manager.wait_until_finished()
    print(step)
"""


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_kills_of_either_side_leave_the_newest_checkpoint_whole(launch):
    randomness, server, finalised = random.Random(0), launch.server("--cpu-devices", 4), 0
    for kill in range(7):
        program = launch.program(SAVE_LOOP, target=server.target, **ON)
        assert int(program.read_line()) >= finalised  # It has checked that one's bits.
        finalised = int(program.read_line())
        time.sleep(randomness.uniform(0, 0.5))
        os.kill((server if kill % 2 else program).pid, signal.SIGKILL)
        finalised = max([finalised, *map(int, program.fails().stdout.split())])
        if kill % 2:
            assert "UNAVAILABLE" in program.stderr
            server = launch.server("--cpu-devices", 4)
        wait_until(lambda server=server: not server.status()["sessions"])
