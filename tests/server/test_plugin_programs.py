"""What Orbax and pathwaysutils send to Google's server, from their own code where it still runs."""

import base64
import datetime
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorstore
from jax._src.lib import xla_client
from oracle import describe, split
from pathwaysutils import reshard
from pathwaysutils.experimental import reshard as old_reshard
from pathwaysutils.experimental.concatenate_by_mesh_axis import concatenate_by_mesh_axis
from pathwaysutils.experimental.split_by_mesh_axis import split_by_mesh_axis
from pathwaysutils.persistence import helper
from pathwaysutils.plugin_executable import PluginExecutable

MINUTE = datetime.timedelta(minutes=1)
VALUES = np.arange(32, dtype=np.float32).reshape(4, 8)


def run(program, *arguments, outputs=()):
    text = program if isinstance(program, str) else json.dumps(program)
    avals = [jax.core.ShapedArray(x.shape, x.dtype) for x in outputs]
    results, done = PluginExecutable(text).call(arguments, [x.sharding for x in outputs], avals)
    done.result()
    return results


def write_request(folder, x):
    return helper.get_write_request(str(folder), "x", x, MINUTE, return_dict=True)


def read_request(folder, x):
    devices = x.sharding._device_assignment
    return helper.get_read_request(
        str(folder), "x", x.dtype, x.shape, x.sharding, devices, MINUTE, return_dict=True
    )


def test_bulk_writes_are_zarr_and_come_back_on_other_devices(remote, tmp_path):
    arrays = [
        jax.device_put(VALUES, split(remote, None, "y", shape=(2, 2))),
        jax.device_put(jnp.bfloat16(0), split(remote)),
    ]
    done = helper.write_arrays(str(tmp_path), ["a", "b"], arrays, MINUTE)
    jax.jit(jnp.negative, donate_argnums=0)(arrays[0])
    done.result()
    assert sorted(p.name for p in (tmp_path / "a").iterdir()) == [".zarray", "0.0", "0.1"]
    stored = tensorstore.open({"driver": "zarr", "kvstore": f"file://{tmp_path}/a"}).result()
    assert np.array_equal(stored, VALUES)
    places = [split(remote[:1:-1], "x"), split(remote[:1:-1])]
    dtypes = [np.dtype(np.int32), arrays[1].dtype]
    (a, b), done = helper.read_arrays(
        str(tmp_path), ["a", "b"], dtypes, [(4, 8), ()], places, remote[:1:-1], MINUTE
    )
    done.result()
    assert describe(a) == describe(jax.device_put(VALUES.astype(np.int32), places[0]))
    assert describe(b) == describe(jax.device_put(jnp.bfloat16(0), places[1]))


@pytest.mark.parametrize("spelling", ["as sent", "camelCase", "snake_case", "0.0.7"])
def test_single_requests_in_every_spelling(remote, tmp_path, spelling):
    x = jax.device_put(VALUES, split(remote, "x"))
    write, read = write_request(tmp_path, x), read_request(tmp_path, x)
    if spelling == "0.0.7":
        shape = xla_client.Shape.array_shape(x.dtype, x.shape).to_serialized_proto()
        del read["persistenceReadRequest"]["shape"]
        read["persistenceReadRequest"]["b64_shape_proto_string"] = base64.b64encode(shape).decode()
    write, read = json.dumps(write), json.dumps(read)
    renames = {
        "camelCase": {"b64_name": "b64Name", "device_ids": "deviceIds", ": 60": ': "60"'},
        "snake_case": {"eWriteRequest": "e_write_request", "eReadRequest": "e_read_request"},
    }
    for old, new in renames.get(spelling, {}).items():
        write, read = write.replace(old, new), read.replace(old, new)
    run(write, x)
    assert describe(run(read, outputs=[x])[0]) == describe(x)


@pytest.mark.parametrize(
    ("field", "value", "error"),
    [
        ("b64_location", None, r"Request\.b64_location is missing"),
        ("b64_location", "not base64!", r"Request\.b64_location is malformed"),
        ("b64_location", helper.string_to_base64("here"), "b64_location: 'here' is not an absol"),
        ("b64_name", 3, r"Request\.b64_name must be text, not 3"),
        ("b64_name", helper.string_to_base64("../x"), "leads out of its checkpoint's folder"),
        ("b64_hlo_sharding_string", "////", r"Request\.b64_hlo_sharding_string is malformed"),
        ("shape", [4, -8], r"Request\.shape: No array can have the shape"),
        ("shape", [6, 8], r"b64_hlo_sharding_string: \[4, 1\] tiles do not divide \[6, 8\]"),
        ("shape", [8, 8], r"takes the shape \[8, 8\] .* but got float32\[4, 8\]"),
        ("devices", {"device_ids": [0, 1, 2, 9]}, r"Request\.devices\.device_ids: Expected dist"),
        ("timeout", {"seconds": -1}, r"Request\.timeout cannot be -1 seconds"),
        ("timeout", {"nanos": 1}, "ABORTED: Could not save 'x' .* within the timeout of 1e-09 s"),
    ],
)
def test_an_error_names_the_field(remote, tmp_path, field, value, error):
    x = jax.device_put(VALUES, split(remote, "x"))
    request = write_request(tmp_path, x)
    request["persistenceWriteRequest"][field] = value
    with pytest.raises(jax.errors.JaxRuntimeError, match=error):
        run(request, x)


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ('{"danceRequest": {}}', "UNIMPLEMENTED: .* no plugin program 'danceRequest', only persi"),
        ("{profileRequest: {}}", r"profileRequest\.traceLocation is missing"),
        ('{"reshardRequest": []}', "reshardRequest must be an object"),
        ('{"bulk_persistence_read_request": {"read_requests": [{}]}}', r"requests\[0\]\.shape is"),
        ("{}", "must be an object with one key"),
        ("[" * 10**5, "is not JSON"),
    ],
    ids=range(6),
)
def test_a_program_that_makes_no_sense(remote, text, error):
    with pytest.raises(jax.errors.JaxRuntimeError, match=error):
        run(text)


def test_a_missing_array_does_not_read_as_a_lost_slice(remote, tmp_path):
    x = jax.device_put(VALUES, split(remote))
    with pytest.raises(jax.errors.JaxRuntimeError, match="FAILED_PRECONDITION: Cannot re") as error:
        run(read_request(tmp_path, x), outputs=[x])
    assert "NOT_FOUND" not in str(error.value)


@pytest.mark.parametrize("donate", [False, True])
@pytest.mark.parametrize("move", [reshard.reshard, old_reshard.reshard])
def test_resharding(remote, move, donate):
    source = jax.device_put(VALUES, split(remote[:2], "x"))
    target = split(remote[::-1], "y", "x", shape=(2, 2), memory_kind="pinned_host")
    moved = move({"x": source}, target, donate=donate)["x"]
    assert describe(moved) == describe(jax.device_put(VALUES, target))
    assert source.is_deleted() == donate


def test_a_resharding_plan_can_be_used_again(remote):
    for scale in (1, 2, 3):
        source = jax.device_put(VALUES * scale, split(remote, "x"))
        moved = old_reshard.reshard(source, split(remote[1:3]), cache_resharding_plans=True)
        assert np.array_equal(moved, VALUES * scale)


def test_splitting_and_joining_along_a_mesh_axis(remote):
    whole = jax.device_put(VALUES, split(remote, "x", "y", shape=(2, 2)))
    halves = split_by_mesh_axis(whole, "x")
    assert [half.tolist() for half in halves] == [VALUES[:2].tolist(), VALUES[2:].tolist()]
    assert describe(concatenate_by_mesh_axis(halves, "x")) == describe(whole)
