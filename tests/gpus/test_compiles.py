"""What we set on a compile and read from its result, with XLA's real compiler for GPUs.

It needs JAX's CUDA plugin, but no GPU and no driver. `.ci/gpus` installs that and runs these.
"""

import os
import subprocess
import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax._src import compiler
from jax._src.lib import _jax
from jax.experimental import topologies
from jax.experimental.layout import Format, Layout

from pathways_plugin.compat import devices, executables, gpu_flags, permutes
from pathways_plugin.protocol import messages, programs

pytestmark = pytest.mark.skipif(not gpu_flags._has_gpu_plugin(), reason="needs JAX's CUDA plugin")

# An H100's published figures, as XLA's GpuTargetConfigProto.
H100 = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "threads_per_warp": 32,
    **{f"threads_per_{unit}_limit": n for unit, n in (("block", 1024), ("core", 2048))},
    **{f"registers_per_{unit}_limit": 2**16 for unit in ("block", "core")},
    **{f"block_dim_limit_{a}": 2**n - 1 for a, n in (("x", 31), ("y", 16), ("z", 16))},
    "shared_memory_per_block": 48 * 2**10,
    "shared_memory_per_block_optin": 227 * 2**10,
    "shared_memory_per_core": 228 * 2**10,
    "l2_cache_size": 50 * 2**20,
    "device_memory_size": 80 * 2**30,
    "memory_bandwidth": 3350 * 10**9,
    "cuda_compute_capability": "{ major: 9 }",
}
RING = [(0, 1), (1, 2), (2, 3), (3, 0)]


@pytest.fixture(scope="module")
def mesh():
    """Two hosts with two GPUs each."""
    info = " ".join(f"{name}: {value}" for name, value in H100.items())
    target = f'platform_name: "CUDA" dnn_version_info {{ major: 9 }} gpu_device_info {{ {info} }}'
    found = topologies.get_topology_desc(platform="cuda", topology="1x2x2", target_config=target)
    return jax.sharding.Mesh(np.array(found.devices), "x")


class Unloaded:
    """An executable that is on no GPU, with stand-ins for what only a loaded one has."""

    fingerprint = None

    def __init__(self, executable):
        self._executable = executable

    def __getattr__(self, name):
        return getattr(self._executable, name)

    def size_of_generated_code_in_bytes(self):
        return 0

    def local_devices(self):
        memory, cpu = types.SimpleNamespace(kind="device"), jax.devices("cpu")[0]
        client = types.SimpleNamespace(  # A GPU's default layouts are a CPU's.
            get_default_layout=lambda dtype, shape, _: cpu.client.get_default_layout(
                dtype, shape, cpu
            )
        )
        return [types.SimpleNamespace(default_memory=lambda: memory, client=client)]


@pytest.fixture
def through_server(monkeypatch):
    """Compiles a lowered program with the steps that a server takes between client and XLA."""

    def run(lowered, **client_options):
        found = []

        def compile_and_load(backend, module, gpus, options, *_):
            sent = messages.CompileOptions.FromString(options.SerializeAsString())
            data = programs.for_this_server(sent, devices.default_compile_options())
            executable = backend.compile(module, gpus, executables._options(data, list(gpus)))
            found.append(executables.Compiled(Unloaded(executable), tuple(range(len(gpus)))))
            return executable

        monkeypatch.setattr(compiler, "backend_compile_and_load", compile_and_load)
        text = lowered.compile(client_options).as_text()
        return found[0], text

    return run


def rows(mesh, dtype="float32", spec=P("x")):  # noqa: B008
    return jax.ShapeDtypeStruct((256, 256), dtype, sharding=jax.NamedSharding(mesh, spec))


def on_each(mesh, body):
    specs = {"in_specs": P("x"), "out_specs": P("x"), "check_vma": False}
    return jax.jit(jax.shard_map(body, mesh=mesh, **specs)).lower(rows(mesh))


def ragged(a):
    starts, sizes = jnp.arange(4) * 16, jnp.full(4, 16)
    return lax.ragged_all_to_all(a, a * 0, starts, sizes, starts, sizes, axis_name="x")


def send_and_receive(a):
    token = lax.psend(a, "x", RING[:1])
    return lax.precv(token, jax.ShapeDtypeStruct(a.shape, a.dtype), "x", RING[:1])


COLLECTIVES = {
    "all-reduce": lambda a: lax.psum(a, "x"),
    "all-gather": lambda a: lax.all_gather(a, "x"),
    "reduce-scatter": lambda a: lax.psum_scatter(a, "x", tiled=True),
    "all-to-all": lambda a: lax.all_to_all(a, "x", 0, 0, tiled=True),
    "collective-permute": lambda a: lax.ppermute(a, "x", RING),
    "collective-broadcast": lambda a: lax.pbroadcast(a, "x", 0),
    "ragged-all-to-all": ragged,
    "recv": send_and_receive,
}


@pytest.mark.filterwarnings("ignore:jax.lax.p(send|recv) is deprecated")
@pytest.mark.parametrize("name", COLLECTIVES)
def test_every_collective_is_found(mesh, through_server, name):
    """The sine can overlap it, so the compiler makes it asynchronous."""
    body = COLLECTIVES[name]
    compiled, text = through_server(on_each(mesh, lambda a: (body(a), jnp.sin(a).sum(0))))
    assert f" {name}" in text
    assert compiled.has_collectives


def test_one_in_a_loop_is_found(mesh, through_server):
    def loop(a):
        return lax.while_loop(lambda a: a[0, 0] < 9, lambda a: lax.ppermute(a, "x", RING) + 1, a)

    assert through_server(on_each(mesh, loop))[0].has_collectives


def test_vendor_libraries_need_no_ordering(mesh, through_server):
    lowered = on_each(mesh, lambda a: (a.T @ a, lax.top_k(a, 4)[0], jnp.sort(a.ravel())))
    compiled, text = through_server(lowered, xla_gpu_enable_triton_gemm=False)
    assert "custom_call_target" in text
    assert not compiled.has_collectives


def test_a_sharded_training_step_is_described(mesh, through_server):
    def step(weights, count, x):
        loss, gradient = jax.value_and_grad(lambda w: jnp.tanh(x @ w).sum())(weights)
        return weights - gradient, count + 1, loss

    weights, everywhere = rows(mesh, jnp.bfloat16), jax.NamedSharding(mesh, P())
    count = jax.ShapeDtypeStruct((), "int32", sharding=everywhere)
    outputs = weights.sharding, everywhere, everywhere
    lowered = jax.jit(step, donate_argnums=0, out_shardings=outputs).lower(weights, count, weights)
    compiled, _ = through_server(lowered)
    signature, shard = compiled.signature, (jnp.bfloat16, (64, 256))
    assert compiled.has_collectives
    assert compiled.can_serialize
    assert (signature.name, signature.donated) == ("jit_step", (0,))
    assert signature.parameters == ((*shard, ""), (np.int32, (), ""), (*shard, ""))
    assert [(o.dtype, o.shape, o.shard_shape, o.memory_kind) for o in signature.outputs] == [
        (jnp.bfloat16, (256, 256), (64, 256), "device"),
        (np.int32, (), (), "device"),
        (jnp.bfloat16, (), (), "device"),
    ]
    tilings = map(messages.OpSharding.FromString, signature.parameter_shardings)
    assert [list(t.tile_assignment_dimensions) for t in tilings] == [[4, 1], [], [4, 1]]
    assert signature.output_shardings[0] == signature.parameter_shardings[0]
    memory = signature.memory_stats
    assert memory["alias_size_in_bytes"] == 64 * 256 * 2 < memory["output_size_in_bytes"]
    assert memory["temp_size_in_bytes"] >= 256 * 256 * 2  # The gathered weights.
    assert messages.ExecutableMetadata.FromString(programs.metadata(signature).SerializeToString())


def test_layouts_are_read(mesh, through_server):
    x = rows(mesh)
    outputs = Format(Layout((1, 0)), x.sharding), x.sharding
    compiled, _ = through_server(jax.jit(lambda a: (a + 1, a * 2), out_shardings=outputs).lower(x))
    by_column, by_row = compiled.signature.output_layouts
    assert by_column != by_row == compiled.signature.parameter_layouts[0]
    assert [output.layout for output in compiled.signature.outputs] == ["{0,1}", ""]
    assert not compiled.has_collectives


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float8_e4m3fn, jnp.int64])
def test_a_copy_between_workers_takes_no_temporary_memory(mesh, dtype):
    gpus, shard = list(mesh.devices), (np.dtype(dtype), (1024, 1024))
    options = permutes.options(devices.default_compile_options(), len(gpus))

    def compile(module):
        listed, parsed = _jax.DeviceList(tuple(gpus)), executables._options(options, gpus)
        executable = gpus[0].client.compile(executables.parse(module), listed, parsed)
        return executables.Compiled(Unloaded(executable), tuple(range(len(gpus))))

    copy, zeros = compile(permutes.permute(*shard, RING[:2])), compile(permutes.zeros(*shard))
    assert (copy.has_collectives, zeros.has_collectives) == (True, False)
    assert copy.signature.parameters == ((*shard, ""),)
    for signature in (copy.signature, zeros.signature):
        assert [(o.dtype, o.shard_shape) for o in signature.outputs] == [shard]
        assert not signature.outputs[0].layout
        assert signature.memory_stats["temp_size_in_bytes"] == 0


def test_the_compiler_gets_our_settings(mesh, through_server, tmp_path):
    """It dumps those that differ from its defaults."""
    through_server(on_each(mesh, jnp.cos), xla_dump_to=str(tmp_path), xla_gpu_shard_autotuning=True)
    (dump,) = tmp_path.glob("*.debug_options")
    assert "xla_gpu_shard_autotuning: false" in dump.read_text()
    assert "xla_gpu_executable_terminate_timeout_seconds: 100000000" in dump.read_text()


def test_a_client_may_set_the_timer():
    options = _jax.CompileOptions()
    options.env_option_overrides = [(timer := "xla_gpu_executable_terminate_timeout_seconds", 5)]
    gpu_flags.add_to(options)
    assert dict(options.env_option_overrides)[timer] == 5


OPEN_PLUGIN = """
import os, sys
from pathways_plugin.compat import devices, gpu_flags
with gpu_flags.while_opening(sys.argv[1]):
    print(os.environ["XLA_FLAGS"])
print(os.environ["XLA_FLAGS"], hash(tuple(devices.default_compile_options())), sep="\\n")
"""


def test_flags_for_the_plugin_are_valid_and_leave_cached_programs_alone(tmp_path):
    def run(code, *arguments, flags):
        command = [sys.executable, "-c", code, *arguments]
        environment = {**os.environ, "XLA_FLAGS": str(flags)}
        return subprocess.check_output(command, env=environment, text=True, timeout=60).splitlines()

    (file := tmp_path / "flags").write_text("--xla_gpu_executable_terminate_timeout=7\n")
    during, *after = run(OPEN_PLUGIN, "cuda,cpu", flags=file)
    assert after == run(OPEN_PLUGIN, "cpu", flags=file)[1:]
    assert during.count("=100000000") == 2
    assert during.endswith("timeout=7")
    run("import jax; jax.jit(abs)(1)", flags=during)  # XLA aborts on a flag that it does not know.
