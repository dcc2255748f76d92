"""Saves a tree in each of Orbax's ways (`save FOLDER`), or restores and checks it (`check FOLDER`).

It knows nothing of the plugin, and runs on plain JAX too.
"""

import pathlib
import sys

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from orbax.checkpoint import v1

jax.config.update("jax_enable_x64", True)
DTYPES = """bool int4 int8 int16 int32 int64 uint8 uint16 uint32 uint64 float8_e4m3fn float8_e5m2
    float8_e4m3fnuz bfloat16 float16 float32 float64 complex64 complex128""".split()  # noqa: SIM905
FORMATS = {f"ocdbt{o}-zarr{z}": (bool(o), z == 3) for o in (0, 1) for z in (2, 3)}
VALUES = np.arange(64).reshape(8, 8) % 7


def tree(devices):
    """The same values whatever the order of the devices."""
    grid = Mesh(np.reshape(devices, (2, 2)), ("x", "y"))
    first = "x" if devices[0].id == 0 else "y"
    places = {
        "tiled": NamedSharding(grid, P("x", "y")),
        "partly replicated": NamedSharding(grid, P(None, first)),
        "replicated": NamedSharding(grid, P()),
        "pinned": NamedSharding(grid, P(first), memory_kind="pinned_host"),
        "subset": NamedSharding(Mesh(devices[1:3], "x"), P("x")),
        "explicit": NamedSharding(jax.make_mesh((4,), "x", devices=devices), P("x")),
        "single": devices[3],
    }
    keys = jax.random.split(jax.random.key(1), 4)
    return {
        **{name: jax.device_put(np.float32(VALUES), place) for name, place in places.items()},
        **{name: jax.device_put(VALUES.astype(name), places["tiled"]) for name in DTYPES},
        "zeros": jax.device_put(np.zeros((4, 4)), places["tiled"]),
        "scalar": jax.device_put(np.int32(7), places["replicated"]),
        "keys": jax.device_put(keys, NamedSharding(grid, P("x"))),
        "rbg": jax.device_put(jax.random.key(2, impl="rbg"), places["replicated"]),
        "untyped key": jax.device_put(jax.random.PRNGKey(3), devices[3]),
        "on the host": np.arange(3),
    }


def assert_same(got, expected):
    assert got.keys() == expected.keys()
    for name, value in expected.items():
        assert (got[name].dtype, got[name].shape) == (value.dtype, value.shape), name
        if isinstance(value, jax.Array):
            assert got[name].sharding.is_equivalent_to(value.sharding, value.ndim), name
        is_key = jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)
        a, b = (np.asarray(jax.random.key_data(x) if is_key else x) for x in (got[name], value))
        assert a.tobytes() == b.tobytes(), name


def checkpointer(name):
    use_ocdbt, use_zarr3 = FORMATS[name]
    return ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_ocdbt=use_ocdbt, use_zarr3=use_zarr3))


def key_checkpointer():
    return ocp.Checkpointer(ocp.CompositeCheckpointHandler())


def save(folder):
    state = tree(jax.devices())
    for name in FORMATS:
        checkpointer(name).save(folder / name, state)
    v1.save_pytree(folder / "v1", state)
    with ocp.CheckpointManager(folder / "manager") as manager:
        manager.save(1, args=ocp.args.StandardSave(state))
    narrow = {"x": ocp.SaveArgs(dtype=np.dtype(jnp.bfloat16), chunk_byte_size=16)}
    ocp.PyTreeCheckpointer().save(folder / "cast", {"x": state["tiled"] / 3}, save_args=narrow)
    keys = ocp.args.Composite(
        typed=ocp.args.JaxRandomKeySave(jax.random.key(5)),
        untyped=ocp.args.JaxRandomKeySave(jax.random.PRNGKey(5)),
        numpy=ocp.args.NumpyRandomKeySave(np.random.RandomState(5).get_state()),
    )
    key_checkpointer().save(folder / "keys", keys)


def check(folder):
    as_saved, elsewhere = tree(jax.devices()), tree(jax.devices()[::-1])
    for name in FORMATS:
        arguments = ocp.checkpoint_utils.construct_restore_args(elsewhere)
        assert_same(checkpointer(name).restore(folder / name, restore_args=arguments), elsewhere)
    assert_same(v1.load_pytree(folder / "v1", elsewhere), elsewhere)
    with ocp.CheckpointManager(folder / "manager") as manager:
        assert_same(manager.restore(1, args=ocp.args.StandardRestore(elsewhere)), elsewhere)
    with_no_target = ocp.PyTreeCheckpointer().restore(folder / "ocdbt1-zarr2")
    plain = ("tiled", "single", "subset", "bfloat16", "rbg")
    assert_same({k: with_no_target[k] for k in plain}, {k: as_saved[k] for k in plain})

    def cast(**options):
        arguments = {"x": ocp.ArrayRestoreArgs(sharding=elsewhere["tiled"].sharding, **options)}
        return ocp.PyTreeCheckpointer().restore(folder / "cast", restore_args=arguments)["x"]

    thirds = np.asarray(as_saved["tiled"] / 3).astype(jnp.bfloat16)
    assert (cast().dtype, cast(dtype=np.float32).dtype) == (jnp.bfloat16, np.float32)
    assert np.array_equal(cast(dtype=np.float32), thirds)
    padded = cast(global_shape=(20, 6), strict=False)
    assert np.array_equal(padded, np.pad(thirds[:, :6], [(0, 12), (0, 0)]))

    wanted = {"typed": ocp.args.JaxRandomKeyRestore(), "untyped": ocp.args.JaxRandomKeyRestore()}
    wanted = ocp.args.Composite(**wanted, numpy=ocp.args.NumpyRandomKeyRestore())
    keys = key_checkpointer().restore(folder / "keys", wanted)
    assert keys.typed == jax.random.key(5)
    assert np.array_equal(keys.untyped, jax.random.PRNGKey(5))
    assert np.array_equal(keys.numpy[1], np.random.RandomState(5).get_state()[1])


if __name__ == "__main__":
    for step, place in zip(sys.argv[1::2], sys.argv[2::2], strict=True):
        {"save": save, "check": check}[step](pathlib.Path(place))
    print("done")
