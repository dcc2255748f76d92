"""Orbax on the workers does what it does on plain JAX: the same files, values and errors."""

import json
import os
import re
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from oracle import describe, split
from orbax.checkpoint import v1

from pathways_plugin import persistence

VALUES = np.random.default_rng(0).random((8, 1024), np.float32)
FORMATS = {
    "ocdbt": {"use_ocdbt": True, "use_zarr3": False},
    "zarr2": {"use_ocdbt": False, "use_zarr3": False},
    "zarr3": {"use_ocdbt": False, "use_zarr3": True},
}

# When one shard fails, Orbax closes its event loop under the reads of the others.
pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")


@pytest.fixture
def same(remote, local, tmp_path):
    """Runs `program(devices, path)` on plain JAX and on the workers, and gives the outcome."""
    persistence.register()

    def outcome(program, devices, name):
        try:
            with jax.default_device(devices[0]):
                return jax.tree.map(describe, program(devices, tmp_path / name))
        except Exception as error:
            return [(type(e), steady(str(e))) for e in (error, error.__cause__) if e]

    def compare(program):
        plain, ours = outcome(program, local, "run1"), outcome(program, remote, "run2")
        assert ours == plain
        return plain

    return compare


def steady(message):
    """Without what differs between two runs, and TensorStore's trace of where it was."""
    message = re.split(r" \[(?:source locations|tensorstore_spec|os_error_code)", message)[0]
    return re.sub(r"run[12]|process_\w+|[0-9a-f]{32}", "", message)


def checkpointer(**options):
    return ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**options))


def restore(path, like, **options):
    arguments = ocp.checkpoint_utils.construct_restore_args(like)
    return checkpointer(**options).restore(path, restore_args=arguments)


def state_on(devices):
    return {"x": jax.device_put(VALUES, split(devices, "x"))}


@pytest.mark.parametrize("form", FORMATS)
def test_unusual_keys(same, form):
    def program(devices, path):
        names = ["end/", "mlp/~/linear_0", "a b", "é☃", "a%2Fb", "?#*", "..a", "a\nb"]
        state = [{name: jnp.full(4, number)} for number, name in enumerate(names)]
        checkpointer(**FORMATS[form]).save(path, {"top/": jnp.ones(2), "rest": state})
        like = {"top/": jnp.ones(2), "rest": state}
        return restore(path, like), restore(path, jax.tree.map(np.asarray, like))

    assert len(same(program)[0]["rest"]) == 8


@pytest.mark.parametrize("form", ["ocdbt", "zarr2"])
@pytest.mark.parametrize("key", ["", "a//b", "a/../b", "a" * 300], ids=lambda key: key[:8])
def test_keys_that_a_file_system_may_refuse(same, form, key):
    def program(devices, path):
        checkpointer(**FORMATS[form]).save(path, {key: jnp.arange(4)})
        return restore(path, {key: jnp.arange(4)})

    same(program)


@pytest.mark.parametrize("form", ["ocdbt", "zarr2"])
@pytest.mark.parametrize("spelling", ["{name}", "{path}/", "{path.parent}/./a b/../{name}"])
def test_unusual_paths(same, tmp_path, monkeypatch, form, spelling):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a b").mkdir()

    def program(devices, path):
        path = spelling.format(path=path, name=path.name)
        checkpointer(**FORMATS[form]).save(path, state_on(devices))
        return restore(path, state_on(devices))

    assert isinstance(same(program), dict) or spelling == "{name}"


def test_the_same_chunks_and_side_files(same):
    def program(devices, path):
        places = {"whole": split(devices), "part": split(devices, "y", shape=(2, 2))}
        state = {name: jax.device_put(VALUES, place) for name, place in places.items()}
        checkpointer(use_ocdbt=False).save(path, state | state_on(devices))
        files = sorted(str(file.relative_to(path)) for file in path.rglob("*"))
        texts = ["_METADATA", "_sharding", "array_metadatas/process_0", "whole/.zarray"]
        return files, [json.loads((path / name).read_text()) for name in texts]

    assert "whole/3.0" in same(program)[0]


def largest_file(path):
    return max(filter(os.path.isfile, path.rglob("*")), key=os.path.getsize)


def array_metadata(path):
    return next(file for file in (path / "x").iterdir() if file.name in (".zarray", "zarr.json"))


DAMAGE = {
    "no chunk": lambda path: largest_file(path).unlink(),
    "short chunk": lambda path: os.truncate(largest_file(path), 100),
    "no array": lambda path: shutil.rmtree(path / "x"),
    "no metadata": lambda path: array_metadata(path).unlink(),
    "bad metadata": lambda path: array_metadata(path).write_text("{"),
}


@pytest.mark.parametrize(
    ("form", "damage"),
    [(f, d) for f in FORMATS for d in DAMAGE if f != "ocdbt" or "chunk" in d],
)
def test_a_damaged_checkpoint(same, form, damage):
    def program(devices, path):
        state = {"x": jax.device_put(VALUES, devices[1])}
        checkpointer(**FORMATS[form]).save(path, state)
        DAMAGE[damage](path)
        return restore(path, state)

    assert same(program)[0][0] in (Exception, FileNotFoundError, ValueError)


def test_a_failed_read_names_its_shard(same):
    def program(devices, path):
        checkpointer(use_ocdbt=False).save(path, state_on(devices))
        (path / "x" / "2.0").unlink()
        return restore(path, state_on(devices))

    assert "slice(4, 6, 1)" in same(program)[0][1]


@pytest.mark.parametrize(
    "wanted",
    [
        {"global_shape": (16, 1024)},
        {"global_shape": (8,)},
        {"global_shape": (8,), "strict": False},
        {"global_shape": (6, 1024), "strict": False},
        {"dtype": "no such type"},
        {"dtype": np.dtype("S4")},
    ],
    ids=str,
)
def test_a_restore_that_does_not_fit(same, wanted):
    def program(devices, path):
        checkpointer().save(path, state_on(devices))
        arguments = {"x": ocp.ArrayRestoreArgs(sharding=split(devices, "x"), **wanted)}
        return checkpointer().restore(path, restore_args=arguments)

    assert issubclass(same(program)[0][0], Exception)


def test_numpy_numbers_in_the_arguments(same):
    def program(devices, path):
        checkpointer().save(path, state_on(devices), ocdbt_target_data_file_size=np.int64(4096))
        wanted = {"global_shape": tuple(np.array([16, 8])), "strict": np.False_}
        arguments = {"x": ocp.ArrayRestoreArgs(sharding=split(devices, "x"), **wanted)}
        return checkpointer().restore(path, restore_args=arguments)

    assert same(program)["x"][1] == (16, 8)


def deleted():
    (array := jnp.ones(4)).delete()
    return array


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (deleted, {}),
        (lambda: jnp.ones(0), {}),
        (lambda: jnp.ones(4), {"chunk_byte_size": 1}),
        (lambda: jnp.ones(4), {"dtype": np.dtype("S4")}),
        (lambda: jnp.ones(4, jnp.complex64), {"dtype": np.dtype(bool)}),
    ],
    ids=range(5),
)
def test_a_save_that_cannot_be_done(same, make, options):
    def program(devices, path):
        checkpointer().save(path, {"x": make()}, save_args={"x": ocp.SaveArgs(**options)})

    assert issubclass(same(program)[0][0], Exception)


@pytest.mark.parametrize("form", ["ocdbt", "zarr2"])
@pytest.mark.parametrize("shards", [0.9, 1.5])
@pytest.mark.parametrize("limit", ["write_concurrent_bytes", "read_concurrent_bytes"])
def test_a_limit_has_to_hold_one_shard(same, form, limit, shards):
    def program(devices, path):
        context = v1.Context()
        context.array.saving.use_ocdbt = form == "ocdbt"
        setattr(context.memory, limit, int(shards * VALUES.nbytes / 4))
        state = state_on(devices)
        if shards > 1:  # Too large as a whole, but Orbax counts each replica's part of it.
            state["copies"] = jax.device_put(VALUES, split(devices))
        with context:
            v1.save(path, state)
            return v1.load(path, dict.fromkeys(state, state["x"]))

    assert isinstance(same(program), dict) == (shards > 1)


class Recorder(v1.options.SerializationStatusCallback):
    def __init__(self):
        self.events = []

    def key_priority(self, path):
        kinds = v1.options.TransferPriority
        chosen = {"d": kinds.SYNCHRONOUS, "c": kinds.ASYNCHRONOUS_PRIORITIZED}
        return chosen.get(path[-1].key, kinds.ASYNCHRONOUS_DEPRIORITIZED)

    def on_transfer_end(self, path):
        self.events.append(f"copied {path[-1].key}")

    def on_write_end(self, path):
        self.events.append(f"wrote {path[-1].key}")


@pytest.mark.parametrize("copy_on_device", [False, True])
def test_the_device_to_host_limit_orders_copies_and_writes(same, copy_on_device):
    def program(devices, path):
        context, recorder = v1.Context(), Recorder()
        context.memory.transfer_concurrent_bytes = int(2.5 * VALUES.nbytes)
        context.memory.serialization_status_callback = recorder
        context.memory.copy_device_arrays_for_async_transfer = copy_on_device
        make = lambda: {name: state_on(devices)["x"] + ord(name) for name in "abcd"}  # noqa: E731
        with context:
            saving = v1.save_async(path, state := make())
            for name in "abcd" if copy_on_device else "d":
                state[name].delete()
            saving.result()
        return recorder.events, v1.load(path, make())

    events, _ = same(program)
    assert events.index("wrote c") < events.index("copied b")
