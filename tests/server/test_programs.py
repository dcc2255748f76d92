import concurrent.futures

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify, serialize_executable
from jax.experimental.layout import Format, Layout
from oracle import assert_same, split

from pathways_plugin.protocol import handshake

MATRIX = np.random.default_rng(0).normal(size=(4, 4)).astype(np.float32)


def test_devices_are_what_the_ecosystem_expects(remote, local, server):
    host_of = {device["id"]: device["worker"] for device in server.status()["devices"]}
    assert [device.id for device in remote] == [0, 1, 2, 3]
    assert list(map(str, remote)) == list(map(str, local))
    for device in remote:
        assert f",logical_task={host_of[device.id]}" in repr(device)
        assert (device.slice_index, device.virtual_task_index) == (0, host_of[device.id])
        assert device.colocation_id == device.id
        assert [m.kind for m in device.addressable_memories()] == [
            m.kind for m in local[0].addressable_memories()
        ]
    assert (jax.process_count(), jax.local_devices()) == (1, remote)
    assert remote[0].client.supports_executable_serialization is False
    assert handshake.attribute_map({"coords": []}).attributes["coords"].HasField("int64_list_value")


@pytest.mark.parametrize(
    "code",
    [
        "jnp.linalg.svd(m), jnp.linalg.inv(m), jnp.linalg.eig(m)[0]",
        "jax.jit(lambda s: s @ m, compiler_options={})(sparse.BCSR.fromdense(m))",
    ],
    ids=["lapack", "sparse"],
)
def test_kernels_that_jax_sets_up_while_lowering(launch, code):
    """On a server of its own, which no earlier program has prepared."""
    program = f"""
        from jax.experimental import sparse
        m = jnp.array({MATRIX.tolist()})
        print({code})
    """
    ours, plain = launch.program(program), launch.program(program, JAX_PLATFORMS="cpu")
    assert ours.succeeds().stdout == plain.succeeds().stdout


def test_operations_that_an_older_stablehlo_would_round_differently(remote, local):
    functions = jax.lax.exp2, jnp.log2, jax.lax.asin, jax.lax.digamma, jax.lax.erfc
    values = np.linspace(0.01, 0.99, 400, dtype=np.float32)
    assert_same(lambda devices: [function(values) for function in functions], remote, local)


def test_a_server_with_another_jaxlib_gets_the_portable_program(launch):
    server = launch.server(
        setup="import pathways_plugin.compat.devices as d; d.JAXLIB_VERSION = '9'"
    )
    program = launch.program("print(jax.lax.erfc(0.0), jnp.exp2(0.0))", target=server.target)
    assert program.succeeds().stdout == "1.0 1.0\n"


def test_random_numbers_refs_and_checks(remote, local):
    def program(devices):
        ref = jax.new_ref(jnp.zeros(3))
        jax.jit(lambda ref: jax.ref.addupdate(ref, 1, 2.0))(ref)
        error, _ = checkify.checkify(jax.jit(jnp.log), checkify.float_checks)(-1.0)
        return jax.random.normal(jax.random.key(1), (5,)), ref[...], error.get()

    assert_same(program, remote, local)


def test_shard_map_pmap_and_shardings_that_the_compiler_chose(remote, local):
    def program(devices):
        rows = split(devices, "x")
        total = jax.shard_map(
            lambda x: jax.lax.psum(x, "x"), mesh=rows.mesh, in_specs=rows.spec, out_specs=jax.P()
        )
        x = jax.device_put(np.round(MATRIX * 64), rows)  # A cluster adds them in another order.
        mapped = jax.pmap(lambda x: x - jax.lax.pmax(x, "i"), "i", devices=devices)(MATRIX)
        return total(x), jax.jit(lambda x: (x.T * 2, x[:0], x.sum()))(x), mapped

    assert_same(program, remote, local)


def test_tokens_as_arguments_and_results(remote):
    @jax.jit
    def step(token, x):
        return jax.lax.after_all(token), x + 1

    token, x = jax.lax.create_token(), jax.device_put(np.arange(4), split(remote, "x"))
    for _ in range(3):
        token, x = step(token, x)
    token.block_until_ready()
    assert x.tolist() == [3, 4, 5, 6]


def test_layouts(remote, local):
    def program(devices):
        by_column = Format(Layout(major_to_minor=(1, 0)), split(devices[:2], "x"))
        x = jax.device_put(MATRIX, by_column)
        y = jax.jit(lambda x: x * 2, out_shardings=by_column)(x)
        moved = [  # Plain JAX 0.10 scrambles such a copy.
            jax.device_put(x if devices is remote else MATRIX, split(d, *spec)) * 2
            for d in (devices[2:], devices[1:3])
            for spec in (["x"], [None, "x"])
        ]
        return (
            x,
            y,
            y + 1,
            moved,
            [a.format.layout.major_to_minor for a in (x, y, jnp.asarray(MATRIX))],
        )

    assert_same(program, remote, local)


@pytest.mark.filterwarnings("ignore:Some donated buffers")
def test_donated_arguments_that_xla_cannot_use_end_as_in_plain_jax(remote, local):
    def program(devices):
        x, y = jax.device_put((MATRIX, MATRIX[:, 0]), split(devices, "x"))
        arguments = y + 1, x + 1, y + 2, y + 3
        result = jax.jit(lambda *terms: sum(terms), donate_argnums=(0, 1, 3))(*arguments)
        return result, [argument.is_deleted() for argument in arguments]

    assert_same(program, remote, local)


def test_what_a_compiled_program_says_about_itself(remote, local):
    def program(devices):
        lowered = jax.jit(lambda x: x @ x).lower(jax.device_put(MATRIX, split(devices, "x")))
        compiled = lowered.compile()
        memory = compiled.memory_analysis()
        assert "all-gather" in compiled.as_text()
        (module,) = compiled.runtime_executable().hlo_modules()
        costs = lowered.cost_analysis(), compiled.cost_analysis()
        return costs, module.name, memory.argument_size_in_bytes, memory.temp_size_in_bytes

    assert_same(program, remote, local)


def test_the_clients_compiler_options_are_used(remote, tmp_path):
    jax.jit(jnp.sin, compiler_options={"xla_dump_to": str(tmp_path)})(1.0).block_until_ready()
    assert list(tmp_path.glob("*jit_sin*"))


def test_a_compile_error_has_xlas_message_and_the_session_goes_on(remote):
    with pytest.raises(jax.errors.JaxRuntimeError, match="No such compile option: 'nonsense'"):
        jax.jit(jnp.sin, compiler_options={"nonsense": 1})(1.0)
    assert jnp.add(1, 2) == 3


@pytest.mark.parametrize("count", [1, 4])
def test_running_out_of_memory_has_xlas_message_and_the_session_goes_on(remote, count):
    rows = split(remote[:count], "x")
    huge = jax.jit(lambda x: jnp.full((2**24, 2**23), x), out_shardings=rows)
    for _ in range(2):  # The client waits for the first call's reply, and not for later ones.
        with pytest.raises(jax.errors.JaxRuntimeError, match=r"RESOURCE_EXHAUSTED.*Out of memory"):
            huge(1.0).block_until_ready()
    assert jnp.add(1, 2) == 3


def test_donating_a_buffer_twice_is_an_error_on_any_number_of_devices(remote):
    add = jax.jit(lambda x, y: x + y, donate_argnums=0)
    for devices in (remote[:1], remote):
        x = jax.device_put(MATRIX, split(devices, "x")) + 1
        with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=r"donat|deleted"):
            add(x, x).block_until_ready()


@pytest.mark.any_server
def test_the_client_lets_go_of_each_calls_traceback(launch, server):
    """It holds one Python object for each until the server says otherwise."""
    launch.program(
        """
        step, x = jax.jit(lambda x: x + 1), sharded(np.arange(4))
        counts = []
        for _ in range(2):
            for _ in range(2000):
                x = step(x)
            x.block_until_ready(), x.copy().delete(), x.tolist(), step(x).block_until_ready()
            counts.append(sys.getallocatedblocks())
        assert counts[1] - counts[0] < 1000, counts
        """,
        target=server.target,
    ).succeeds()


def test_threads_of_one_client(remote):
    step = jax.jit(lambda x: x + x.sum() * 0 + 1, donate_argnums=0)

    def count(start):
        x = jax.device_put(np.full(4, start, np.float32), split(remote, "x"))
        for _ in range(100):
            x = step(x)
        return x.tolist()

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert list(pool.map(count, range(4))) == [[start + 100] * 4 for start in range(4)]


@pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="older clients cannot send it")
def test_a_program_that_plain_jax_serialised(remote, local):
    compiled = jax.jit(lambda x: x * 2).lower(jax.device_put(MATRIX, local[0])).compile()
    loaded = serialize_executable.deserialize_and_load(
        *serialize_executable.serialize(compiled), remote[0].client, remote[:1]
    )
    result = loaded(jax.device_put(MATRIX, remote[0]))
    assert result.devices() == {remote[0]}
    np.testing.assert_array_equal(result, MATRIX * 2)


def test_a_rerun_compiles_nothing_even_after_a_restart_or_a_moved_line(launch, tmp_path):
    code = "jax.jit(lambda x: jax.debug.print('{}', jnp.linalg.inv(x).sum()))(np.eye(2)); input()"

    def misses(blank_lines, **settings):
        before = server.status()["compilations"]["misses"]
        program = launch.program("\n" * blank_lines + code, target=server.target, **settings)
        assert program.read_line() == "2.0"
        after = server.status()["compilations"]["misses"]
        program.resume()
        program.succeeds()
        return after - before

    server = launch.server(XDG_CACHE_HOME=tmp_path / "cache")
    assert (misses(0), misses(1)) == (1, 0)
    assert (tmp_path / "cache/pathways/programs").stat().st_mode & 0o777 == 0o700
    server = launch.server("--cache-dir", tmp_path / "cache/pathways/programs")
    assert (misses(2), misses(2, JAX_COMPILATION_CACHE_INCLUDE_METADATA_IN_KEY=1)) == (0, 1)


def test_an_exported_function_matches_plain_jax(remote, local):
    def program(devices):
        any_length = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), np.float32)
        return jax.export.export(jax.jit(jnp.cumsum))(any_length).call(jnp.arange(3.0))

    assert_same(program, remote, local)
