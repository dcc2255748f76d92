"""`pathways://` paths in a program, beside the same operations on a local path."""

import os
import pickle
import signal
import textwrap

import jax
import jax.numpy as jnp
import lab
import numpy as np
import orbax.checkpoint as ocp
import pytest
import safetensors.numpy
import sshd
import tensorstore
from etils import epath
from orbax.checkpoint import v1
from processes import ask, wait_until

from pathways_plugin.files import kvstore


@pytest.fixture
def there(remote, tmp_path):
    return epath.Path(f"pathways://{tmp_path}/there")


def split(values, devices):
    return jax.device_put(values, jax.NamedSharding(jax.sharding.Mesh(devices, "x"), jax.P("x")))


@pytest.mark.any_server
@pytest.mark.parametrize(
    "text", ["pathways://", "pathways:///", "pathways://a b", "pathways:///a/é"]
)
def test_a_path_keeps_its_text(remote, text):
    path = epath.Path(text)
    assert str(path) == os.fspath(path) == path.as_posix() == text
    assert (path / "x/y").parent.parent == path == pickle.loads(pickle.dumps(path))
    assert str((path / "x/y").relative_to(text)) == "x/y" and path in (path / "x").parents
    assert str((path / "x").with_name("z")) == f"{text.removesuffix('/')}/z"


@pytest.mark.any_server
def test_operations_are_as_on_a_local_path(there, tmp_path):
    large = np.random.default_rng(0).bytes(5 * 2**20)

    def middle(path):
        with path.open("rb") as file:
            return file.seek(-9, os.SEEK_END), file.read(), file.seek(2**15 - 1), file.read(2**21)

    def append(path):
        with path.open("a") as file:
            return file.write("é")

    steps = [
        lambda p: (p / "a/b").mkdir(),
        lambda p: (p / "a/[b]").mkdir(parents=True),
        lambda p: (p / "a").mkdir(),
        lambda p: (p / "a/f.txt").write_text("text"),
        lambda p: append(p / "a/f.txt"),
        lambda p: (p / "a/f.txt").read_text(),
        lambda p: (p / "a/empty").touch(),
        lambda p: (p / "big").write_bytes(large),
        lambda p: ((p / "big").read_bytes() == large, middle(p / "big"), (p / "big").stat().length),
        lambda p: [((p / n).exists(), (p / n).is_dir()) for n in ("a", "big", "no", "big/x")],
        lambda p: sorted(str(x.relative_to(p)) for x in (*p.iterdir(), *p.glob("*/*.txt"))),
        lambda p: sorted((top.name, sorted(a), sorted(b)) for top, a, b in (p / "a").walk()),
        lambda p: (p / "big").rename(p / "a/empty").name,
        lambda p: (p / "big").replace(p / "a/empty").name,
        lambda p: (p / "a/f.txt").copy(p / "copy").read_text(),
        lambda p: (p / "gone").read_bytes(),
        lambda p: (p / "gone/x").write_bytes(b""),
        lambda p: (p / "gone").unlink(),
        lambda p: ((p / "a").rmtree(), (p / "a").rmtree(missing_ok=True), (p / "a").exists()),
    ]

    def outcome(step, path):
        try:
            return step(path)
        except OSError as error:
            assert ("on the server" in str(error)) == (path is there)
            return type(error)

    here = epath.Path(tmp_path / "here")
    assert [outcome(step, there) for step in steps] == [outcome(step, here) for step in steps]


@pytest.mark.any_server
def test_tensorstore_sees_what_it_would_in_a_local_folder(there, tmp_path):
    def outcomes(spec):
        store, large = tensorstore.KvStore.open(spec).result(), bytes(range(256)) * 2**14
        absent = store.read("a/b").result()
        first = store.write("a/b", large, if_equal=absent.stamp.generation).result()
        refused = store.write("a/b", b"no", if_equal=absent.stamp.generation).result()
        store.write("a/c", b"").result()
        store.write("ab", b"x").result()
        reads = [absent, store.read("a/b").result(), store.read("a/c").result()]
        reads.append(store.read("a/b", if_not_equal=first.generation).result())
        keys = sorted(store.list().result())
        store.delete_range(tensorstore.KvStore.KeyRange("a/", "a0")).result()
        return refused.generation, [(r.state, r.value) for r in reads], keys, store.list().result()

    assert outcomes(kvstore.spec(f"{there}/")) == outcomes(f"file://{tmp_path}/here/")


@pytest.mark.parametrize("use_ocdbt", [True, False])
def test_a_manager_leaves_ordinary_checkpoints(there, remote, local, tmp_path, use_ocdbt):
    def tree(step, devices):
        arrays = {"w": split(np.arange(16.0) + step, devices), "numpy": np.arange(999) * step}
        return arrays | {"step": step, "name": "é"}

    handler = ocp.PyTreeCheckpointHandler(use_ocdbt=use_ocdbt)
    options = ocp.CheckpointManagerOptions(max_to_keep=2)
    with ocp.CheckpointManager(str(there), options=options, item_handlers=handler) as manager:
        for step in range(3):
            manager.save(step, args=ocp.args.PyTreeSave(tree(step, remote)))
    assert sorted(os.listdir(tmp_path / "there")) == ["1", "2"]
    for place, devices in ((there, remote[::-1]), (tmp_path / "there", local)):
        like = tree(2, devices)
        how = ocp.checkpoint_utils.construct_restore_args(like)
        with ocp.CheckpointManager(place) as manager:
            got = manager.restore(2, args=ocp.args.PyTreeRestore(like, restore_args=how))
        np.testing.assert_equal(jax.device_get(got), jax.device_get(like))
        assert got["w"].sharding == like["w"].sharding


@pytest.mark.filterwarnings("ignore")
def test_orbax_v1(there, remote, tmp_path):
    state = {"w": split(np.arange(8.0), remote), "name": "text"}
    policy = v1.training.preservation_policies.LatestN(1)
    with v1.training.Checkpointer(str(there), preservation_policy=policy) as checkpointer:
        for step in range(2):
            checkpointer.save_async(step, state).result()
        np.testing.assert_equal(jax.device_get(checkpointer.load()), jax.device_get(state))
    assert [path.name for path in (tmp_path / "there").glob("[0-9]*")] == ["1"]
    assert not list((tmp_path / "there").rglob("ocdbt.process_0"))


@pytest.mark.any_server
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("with_orbax", [True, False])
def test_flaxs_checkpoints(there, tmp_path, with_orbax):
    import flax
    from flax.training import checkpoints

    with flax.config.temp_flip_flag("use_orbax_checkpointing", with_orbax):
        assert checkpoints.restore_checkpoint(str(there), None) is None
        for step in range(3):
            checkpoints.save_checkpoint(str(there), {"w": jnp.full(2, step)}, step, keep=1)
        got = checkpoints.restore_checkpoint(str(there), {"w": jnp.zeros(2)})
    assert (got["w"].tolist(), os.listdir(tmp_path / "there")) == ([2, 2], ["checkpoint_2"])


@pytest.mark.any_server
def test_an_evaluator_gets_its_snapshot(there, tmp_path):
    with ocp.CheckpointManager(there) as manager:
        manager.save(0, args=ocp.args.StandardSave({"w": jnp.ones(2)}))
    with ocp.checkpoint_utils.wait_for_new_checkpoint(there, timeout=1) as step:
        snapshot = lab.contents(tmp_path / f"there/_SNAPSHOTS/{step}")
    assert snapshot == lab.contents(tmp_path / "there/0") != {}


def test_profiles_and_colocated_functions_take_them(there, remote, tmp_path):
    from jax.experimental.colocated_python import colocated_python

    with jax.profiler.trace(str(there)):
        jnp.ones(2).block_until_ready()
    assert list(tmp_path.glob("there/plugins/profile/*/client-*.xplane.pb"))
    (there / "n").write_text("7")

    @colocated_python
    def add(x):
        return x + int((there / "n").read_text()) + int(epath.Path(text).read_text())

    text = f"{there}/n"
    assert add(jax.device_put(0, remote[0])) == 14


def test_safetensors_are_read_where_they_are(there, remote, tmp_path):
    stored = {"odd": np.arange(3, dtype="i1"), "w": np.arange(32, dtype="f").reshape(4, 8)}
    stored |= {
        "one": np.array(2, "f"),
        "none": np.zeros((0, 2), "f"),
        "b": np.ones(4, jnp.bfloat16),
    }
    lab.write(tmp_path, {"there/m.safetensors": safetensors.numpy.save(stored)})
    columns = jax.NamedSharding(jax.sharding.Mesh(remote, "x"), jax.P(None, "x"))
    wanted = {name: jax.ShapeDtypeStruct(a.shape, a.dtype) for name, a in stored.items()}
    wanted["w"] = jax.ShapeDtypeStruct((4, 8), jnp.bfloat16, sharding=columns)
    context = v1.Context()
    context.checkpoint_layout = v1.options.CheckpointLayout.SAFETENSORS
    with context:
        got = v1.load(there, wanted)
        np.testing.assert_equal(v1.load(there)["w"], stored["w"])
        with pytest.raises(ValueError, match="Shape mismatch"):
            v1.load(there, {"w": jax.ShapeDtypeStruct((8, 4), "f")})
    assert (got["w"].sharding, got["w"].dtype) == (columns, jnp.bfloat16)
    assert {n: a.tolist() for n, a in got.items()} == {n: a.tolist() for n, a in stored.items()}


@pytest.mark.any_server
def test_a_path_that_os_path_has_spoilt_is_refused(remote, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    saver = ocp.Checkpointer(ocp.StandardCheckpointHandler())
    with pytest.raises(ValueError, match="is on this machine"):
        saver.save(os.path.abspath("pathways://run"), {"x": jnp.ones(2)})


@pytest.mark.any_server
@pytest.mark.slow
def test_users_have_their_own_folder_and_the_storage_roots(launch, tmp_path):
    (root := tmp_path / "root").mkdir()
    server = lab.start(launch, tmp_path, "--storage-root", root)
    admin = lab.Laptop(launch, server, tmp_path)
    ann, bob = admin.add_user(launch, tmp_path), admin.add_user(launch, tmp_path)
    code = """
        from etils import epath
        first = epath.Path("pathways://run")  # Before JAX has loaded the plugin.
        import re, orbax.checkpoint as ocp
        saver = ocp.Checkpointer(ocp.StandardCheckpointHandler())
        for place in (first, *{places!r}):
            try: saver.save(place, {{"x": jnp.ones(2)}}); print(saver.restore(place)["x"])
            except Exception as error:
                print("refused" if re.search("storage-root|other users", str(error)) else error)
    """
    places = [
        f"pathways://{root}/a",
        f"pathways://{tmp_path}/b",
        f"pathways://../{bob.name}/c",
        f"{bob.home}/d",
    ]
    settings = {
        "target": server.target,
        "PATHWAYS_TOKEN": ann.token,
        "ENABLE_PATHWAYS_PERSISTENCE": 1,
    }
    program = launch.program(code.format(places=places), fork=False, **settings).succeeds()
    assert program.stdout.splitlines() == ["[1. 1.]"] * 2 + ["refused"] * 3
    assert (ann.home / "run").is_dir()


SAVER = """
    import sys, jax, jax.numpy as jnp, orbax.checkpoint as ocp
    options = ocp.CheckpointManagerOptions(max_to_keep=1, async_options=ocp.AsyncOptions({timeout}))
    manager = ocp.CheckpointManager("pathways://run", options=options)
    def state(step):
        return [jax.random.bits(jax.random.key(step + 100 * n), [2**22]) for n in range({count})]
    if (step := manager.latest_step()) is not None:
        got = manager.restore(step, args=ocp.args.StandardRestore(expected := state(step)))
        print(step, all(jnp.array_equal(a, b) for a, b in zip(got, expected)))
        del got, expected
    for step in map(int, sys.argv[1:]):
        manager.wait_until_finished()
        manager.save(step, args=ocp.args.StandardSave(state(step)))
        print("saving", step)
    manager.close()
"""


def saver(box, *steps, timeout=600, count=8):
    (box.laptop / "saver.py").write_text(
        textwrap.dedent(SAVER).format(timeout=timeout, count=count)
    )
    return box.python("saver.py", *steps)


@pytest.mark.any_server
@pytest.mark.slow
def test_a_large_checkpoint_stays_off_the_link(box):
    saver(box, 1, count=32).succeeds()
    assert saver(box, count=32).succeeds().stdout == "1 True\n"
    assert sum(file.stat().st_size for file in (box.home / "run/1").rglob("*")) > 2**29
    assert box.network.bytes_sent() + box.network.bytes_received() < 2**20


@pytest.mark.any_server
@pytest.mark.slow
@pytest.mark.parametrize("victim", ["laptop", "server", "link"])
def test_a_kill_during_a_save_leaves_the_last_checkpoint_whole(box, victim):
    program = saver(box, 1, 2)
    wait_until(lambda: list(box.home.glob("run/2.*/*/ocdbt.process_worker0")), 120)
    if victim == "link":
        box.network.cut_or_mend()
    servers = sshd.own_servers(box.sshd)[:1] * (victim == "server")
    processes = [p for server in servers for p in (*ask(server, "children", True), server)]
    for process in processes or (*program.children(), program.popen):
        process.kill()
    assert program.wait() != 0
    if victim == "link":
        box.network.cut_or_mend()
    assert saver(box, 2).succeeds().stdout == "1 True\nsaving 2\n"
    assert saver(box).succeeds().stdout == "2 True\n"


@pytest.mark.any_server
@pytest.mark.slow
@pytest.mark.parametrize("is_asleep", [True, False])
def test_a_save_outlasts_a_pause_that_is_longer_than_orbaxs_deadline(box, is_asleep):
    program = saver(box, 1, timeout=15, count=1)
    assert program.read_line() == "saving 1"
    box.network.cut_or_mend()
    sleepers = (*program.children(), program.popen) * is_asleep
    for process in sleepers:
        process.send_signal(signal.SIGSTOP)
    with pytest.raises(AssertionError, match="still waiting"):
        wait_until((box.home / "run/1").exists, 20)
    for process in sleepers:
        process.send_signal(signal.SIGCONT)
    box.network.cut_or_mend()
    program.succeeds()
    assert saver(box, count=1).succeeds().stdout == "1 True\n"


@pytest.mark.any_server
@pytest.mark.slow
def test_a_worker_that_lacks_the_heads_folder_says_so(launch, tmp_path):
    if launch.command("unshare", "-m", "true").wait():
        pytest.skip("needs root, for a mount namespace")
    (disk := tmp_path / "disk").mkdir()
    head = launch.head("--workers", 1)
    launch.worker(
        head, under=["unshare", "-m", "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', disk]
    )
    head.wait_until_ready()
    code = f"""
        import orbax.checkpoint as ocp
        ocp.Checkpointer(ocp.StandardCheckpointHandler()).save("pathways://{disk}/a", [jnp.ones(2)])
    """
    assert "cannot find it" in launch.program(code, target=head.target).fails().stderr
    assert not (disk / "a").exists()
