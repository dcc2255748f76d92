"""What the client extensions add, other than callbacks."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from oracle import assert_same, split

NAMES = """
    def where(x):
        return "server" if x.device.client.runtime_type.startswith("proxy") else "client"
    name = jax.default_backend()
    with jax.default_device(name):
        print(name, where(jnp.zeros(2)), where(jax.device_put(1, jax.devices(name)[0])), end=" ")
    x = jax.device_put(jnp.arange(3), jax.devices("cpu")[0])
    y = jax.device_put(x + 1, jax.devices()[0])
    print(where(x), where(y), y * 2)
"""


def test_platforms_by_name_on_a_cpu_server(launch, server):
    alone = launch.program(NAMES, target=server.target)
    both = launch.program(NAMES, target=server.target, JAX_PLATFORMS="proxy,cpu")
    assert alone.succeeds().stdout == "cpu server server server server [2 4 6]\n"
    assert both.succeeds().stdout == "cpu client client client server [2 4 6]\n"


@pytest.mark.parametrize("platforms", ["proxy", "proxy,cpu"])
def test_platforms_by_name_on_another_kind_of_server(launch, gpu_like_server, platforms):
    program = launch.program(NAMES, target=gpu_like_server.target, JAX_PLATFORMS=platforms)
    assert program.succeeds().stdout == "gpu server server client server [2 4 6]\n"


def test_memory_stats_follow_every_earlier_call_and_count_shared_memory_once(launch, vacant_server):
    launch.program(
        """
        def in_use():
            return [device.memory_stats()["bytes_in_use"] for device in jax.devices()]
        rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "x"), jax.P("x"))
        x = jax.device_put(np.zeros(2000, np.float32), rows).block_until_ready()
        shards = [shard.data for shard in x.addressable_shards]
        alias = jax.make_array_from_single_device_arrays(x.shape, rows, shards)
        on_host = jax.device_put(x, rows.with_memory_kind("pinned_host"))
        assert in_use() == [4000, 4000], in_use()
        del x, alias, shards[0]
        assert in_use() == [0, 4000], in_use()
        assert jax.devices()[0].memory_stats()["bytes_limit"] > 2**28
        """,
        target=vacant_server.target,
    ).succeeds()


def test_memory_stats_are_the_platforms_own_where_it_has_them(launch, gpu_like_server):
    code = "print(jax.devices()[0].memory_stats()['pool_bytes'])"
    assert launch.program(code, target=gpu_like_server.target).succeeds().stdout == f"{2**30}\n"


def test_dlpack_copies_both_ways_even_as_the_first_call(launch, server):
    launch.program(
        """
        source = np.arange(6, dtype=np.float32).reshape(2, 3)
        x = jax.dlpack.from_dlpack(source)
        source[:] = 0
        assert x.device == jax.devices()[0]
        assert np.from_dlpack(x * 2).tolist() == [[0, 2, 4], [6, 8, 10]]
        moved = jnp.from_dlpack(x.astype(jnp.bfloat16), device=jax.devices()[2])
        assert (moved.device.id, moved.dtype, moved.sum()) == (2, jnp.bfloat16, 15)
        """,
        target=server.target,
    ).succeeds()


@pytest.mark.skipif(sys.version_info < (3, 12), reason="only C can offer it before 3.12")
def test_the_buffer_protocol(remote):
    assert bytes(jnp.arange(3, dtype=np.uint8)) == b"\0\1\2"
    for unfit in (jnp.ones(2, jnp.bfloat16), jax.device_put(np.ones(4), split(remote, "x"))):
        with pytest.raises(BufferError):
            memoryview(unfit)


def test_what_needs_a_pointer_says_why_and_what_to_use(remote, local):
    x = jnp.arange(3)
    with pytest.raises(NotImplementedError, match=r"server's process.*np.asarray"):
        x.unsafe_buffer_pointer()
    with pytest.raises(BufferError, match="has to copy"):
        x.__dlpack__(copy=False)
    assert not hasattr(x, "__cuda_array_interface__")
    assert jax.device_put(x, local[0]).unsafe_buffer_pointer() > 0


def test_sharded_copies_between_the_client_and_the_server(remote, local):
    values = np.arange(8)
    x = jax.device_put(jax.device_put(values, split(local, "x")), split(remote, "x")) + 1
    back = jax.device_put(x, split(local, "x")) + 1
    assert (x.devices(), back.devices()) == (set(remote), set(local))
    np.testing.assert_array_equal(back, values + 2)


def test_pallas_in_interpret_mode(remote, local):
    def kernel(x, out):
        out[...] = x[...] * 2

    values = np.arange(8, dtype=np.float32)
    call = pl.pallas_call(kernel, jax.ShapeDtypeStruct((8,), np.float32), interpret=True)
    assert_same(lambda devices: call(values), remote, local)


@pytest.mark.any_server
def test_dumping_ir(launch, server, tmp_path):
    launch.program("jnp.sin(1.0)", target=server.target, JAX_DUMP_IR_TO=tmp_path / "ir").succeeds()
    (dump,) = tmp_path.glob("ir/*jit_sin*")
    assert "stablehlo.sine" in dump.read_text()


# One of jaxlib's own kernels under a new name, so that no compiler is needed.
KERNELS = """
import jax
from jaxlib.cpu import _lapack
_lapack.initialize()
jax.ffi.register_ffi_target("my_root", _lapack.registrations()["lapack_spotrf_ffi"])
"""
CALL_KERNEL = """
    x = np.float32([[9]])
    call = jax.ffi.ffi_call("my_root", (jax.typeof(x), jax.typeof(np.int32(0))))
    print(call(x, uplo=np.uint8(ord("L")))[0])
"""


def test_an_ffi_target_needs_preloading_and_the_error_says_so(launch, server):
    missing = launch.program(CALL_KERNEL, target=server.target).fails().stderr
    assert "my_root" in missing
    assert "pathways serve --preload MODULE" in missing


@pytest.mark.parametrize("embedded", [False, True])
def test_a_preloaded_ffi_target_runs(launch, tmp_path, embedded):
    (tmp_path / "my_kernels.py").write_text(KERNELS)
    settings = {"PATHWAYS_PRELOAD": "my_kernels"}
    if not embedded:
        settings = {"target": launch.server("--preload", "my_kernels", PYTHONPATH=tmp_path).target}
    assert launch.program(CALL_KERNEL, **settings).succeeds().stdout == "[[3.]]\n"


@pytest.mark.parametrize("first", ["pathwaysutils.initialize()", "jax.devices()"])
def test_with_pathwaysutils_and_forked_data_loaders(launch, first):
    program = launch.program(
        f"""
        import multiprocessing, pathwaysutils, warnings
        warnings.simplefilter("ignore")  # Python and JAX warn of any fork, on any backend.
        {first}
        pathwaysutils.initialize()
        show = jax.jit(lambda x: jax.debug.print("{{}}", x))
        show(np.int32([0, 1])[::-1])
        with multiprocessing.get_context("fork").Pool(2) as loaders:
            for batch in loaders.imap(np.arange, [1, 2]):
                show(batch)
        print(jax.devices("cpu") == jax.devices(), bool(jax.devices()[0].memory_stats()))
        """,
    ).succeeds()
    assert program.stdout == "[1 0]\n[0]\n[0 1]\nTrue True\n"
    assert len(program.stderr.splitlines()) == 1, program.stderr


@pytest.mark.any_server
def test_xlas_own_warnings_show_unless_the_server_may_vanish(launch, server):
    """Its client logs a warning for each failed reply."""
    code = "jax.jit(jnp.sin, compiler_options={'nonsense': 1})(1.0)"
    embedded, hidden = launch.program(code), launch.program(code, target=server.target)
    asked_for = launch.program(code, target=server.target, TF_CPP_MIN_LOG_LEVEL=0)
    shown = ["rpc_helper.cc" in each.fails().stderr for each in (embedded, hidden, asked_for)]
    assert shown == [True, False, True]
