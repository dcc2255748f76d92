"""A real GPU behind an embedded server and the default one, against plain JAX on the same GPU."""

import importlib.metadata
import shutil

import differential
import pytest
from processes import REPOSITORY, wait_until

HAS_CUDA = shutil.which("nvidia-smi") and any(
    "cuda" in plugin.name for plugin in importlib.metadata.entry_points(group="jax_plugins")
)
pytestmark = pytest.mark.skipif(not HAS_CUDA, reason="needs an NVIDIA GPU and jax[cuda]")

ON_GPU = {
    "CUDA_VISIBLE_DEVICES": "0",
    "ENABLE_PATHWAYS_PERSISTENCE": "1",
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    "XLA_FLAGS": "--xla_gpu_deterministic_ops=true",  # Or the autotuner picks by the clock.
}

PROGRAMS = {
    "devices": """
        (device,) = jax.devices()
        print(device, device.platform, device.device_kind, device.compute_capability)
        print(jax.devices("gpu") == [device], jax.default_backend(), jax.devices("cpu"))
        x = jnp.ones(2**20).block_until_ready()
        print(device.memory_stats()["bytes_in_use"] >= x.nbytes)
        print(jax.device_put(x, jax.devices("cpu")[0]).sum(), np.from_dlpack(np.asarray(x)).sum())
    """,
    "vendor libraries": """
        x = jax.random.normal(jax.random.key(0), (64, 64))
        square = x @ x.T + jnp.eye(64)
        for f in (jnp.linalg.cholesky, jnp.linalg.inv, jnp.linalg.eigvalsh, jnp.fft.fft2):
            print(np.abs(f(square)).sum())
        print(jnp.linalg.svd(x)[1], jnp.linalg.qr(x)[1].sum(), np.abs(jnp.linalg.eigvals(x)).max())
        print(jax.lax.conv(x[None, None], x[None, None, :3, :3], (1, 1), "SAME").sum())
    """,
    "cudnn attention": """
        q = jax.random.normal(jax.random.key(0), (2, 128, 4, 64), jnp.bfloat16)
        attend = lambda q: jax.nn.dot_product_attention(q, q, q, implementation="cudnn").sum()
        print(jax.jit(attend)(q))
    """,
    "pallas": """
        from jax.experimental import pallas as pl
        from jax.experimental.pallas import triton
        def double(x, out):
            out[...] = x[...] * 2
        x = jnp.arange(128.0)
        print(pl.pallas_call(double, jax.typeof(x), compiler_params=triton.CompilerParams())(x))
    """,
    "callbacks": """
        @jax.jit
        def f(x):
            jax.debug.print("{}", x, ordered=True)
            return jax.pure_callback(np.sin, jax.typeof(x), x) + 1
        for i in range(3):
            result = np.asarray(f(jnp.arange(3.0) + i))
            jax.effects_barrier()
            print(result)
    """,
    "callbacks with no results": """
        seen = []
        note = lambda x: seen.append(int(x))
        step = jax.jit(lambda x: (jax.debug.callback(note, x, ordered=True), x + 1)[1])
        x = jnp.int32(0)
        for _ in range(100): x = step(x)
        print(x, seen)
    """,
    "many reads": """
        make = jax.jit(lambda x: [jnp.full(4**n, x + n, jnp.bfloat16) for n in range(13)])
        together, ahead, behind = map(make, range(3))
        jax.copy_to_host_async(behind)
        print(jax.device_get(together), [np.asarray(x) for x in (*ahead, *behind)])
    """,
    "memory kinds and dtypes": """
        host = jax.sharding.make_single_device_sharding(jax.devices()[0], memory_kind="pinned_host")
        for dtype in (jnp.bfloat16, jnp.float8_e4m3fn, jnp.int4, jnp.complex64, bool):
            x = jax.device_put(jnp.arange(7).astype(dtype), host)
            print(x, x.sharding.memory_kind, jax.device_put(x, host.with_memory_kind("device")))
        print(jax.jit(lambda x: x + 1, out_shardings=host)(jnp.ones(2)).sharding.memory_kind)
        large = np.arange(2**25, dtype=np.int32)
        print((np.asarray(jax.device_put(large) + 1) == large + 1).all())
    """,
    "checkpoints": """
        import tempfile, orbax.checkpoint as ocp
        state = {"x": jax.random.normal(jax.random.key(0), (512, 512), jnp.bfloat16)}
        state["y"] = jax.device_put(state["x"], state["x"].sharding.with_memory_kind("pinned_host"))
        like = jax.tree.map(ocp.utils.to_shape_dtype_struct, state)
        with tempfile.TemporaryDirectory() as folder, ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(folder + "/c", state)
            jax.jit(jnp.negative, donate_argnums=0)(state["x"])
            host = state["y"].sharding
            negate = lambda y: -jax.device_put(y, jax.memory.Space.Device)
            print(jax.jit(negate, out_shardings=host, donate_argnums=0)(state["y"]))
            checkpointer.wait_until_finished()
            print(checkpointer.restore(folder + "/c", like))
    """,
    "layouts": """
        from jax.experimental.layout import Format, Layout
        values = np.arange(12.0).reshape(3, 4)
        gpu = jax.sharding.make_single_device_sharding(jax.devices()[0])
        x = jax.device_put(jax.device_put(values, gpu), Format(Layout((1, 0)), gpu))
        for kind in "device", "pinned_host":
            moved = jax.device_put(x, gpu.with_memory_kind(kind), may_alias=False)
            print(moved, jax.device_put(moved, gpu) + 1)
    """,
    "colocated python": """
        from jax.experimental import colocated_python as cp
        (cpu,) = cp.colocated_cpu_devices(jax.devices())
        loaded = cp.colocated_python(lambda x: x + 1)(jax.device_put(jnp.arange(3), cpu))
        print(cpu.platform, jax.device_put(loaded, jax.devices()[0]) * 2)
    """,
    "profile": """
        import gzip, pathlib, tempfile
        with tempfile.TemporaryDirectory() as folder:
            with jax.profiler.trace(folder):
                jnp.sin(jnp.ones(1024)).block_until_ready()
            (file,) = pathlib.Path(folder).rglob("*.trace.json.gz")
            assert b"/device:GPU:0" in gzip.decompress(file.read_bytes())
        print("it has the GPU's kernels")
    """,
    "out of memory": """
        try:
            jnp.ones((2**20, 2**18)).block_until_ready()
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            print("RESOURCE_EXHAUSTED" in str(error))
        print(jnp.ones(3))
    """,
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program(launch, name):
    plain = launch.program(PROGRAMS[name], JAX_PLATFORMS="cuda,cpu", **ON_GPU)
    embedded = launch.program(PROGRAMS[name], **ON_GPU)
    server = launch.server("--allow-python", **ON_GPU)
    served = launch.program(PROGRAMS[name], target=server.target, **ON_GPU)
    expected = plain.succeeds().stdout
    for ours in (embedded, served):
        assert ours.succeeds().stdout == expected != ""
        assert "using 1 gpu device" in ours.stderr


@pytest.mark.timeout(300)
@pytest.mark.parametrize("setting", ["embedded", "giving way"])
def test_random_operations(launch, setting):
    assert "effect" in differential.compare(launch, setting, 0, 3, 80, "cuda", **ON_GPU)


def test_room_is_found_by_trying_the_allocation(launch):
    """Half of the pool is free, in pieces of 1 GiB."""
    code = """
        from pathways_plugin.compat.devices import can_allocate
        (gpu,) = jax.devices()
        count = gpu.memory_stats()["bytes_limit"] // 2**30 - 1
        kept = [jnp.zeros(2**28).block_until_ready() for _ in range(count)][::2]
        print(count > 8, can_allocate(gpu, (2**29, 2**29, 0)), can_allocate(gpu, (2**32,)))
    """
    pool = {"CUDA_VISIBLE_DEVICES": "0", "XLA_PYTHON_CLIENT_MEM_FRACTION": 0.2}
    assert (
        launch.program(code, JAX_PLATFORMS="cuda", **pool).succeeds().stdout == "True True False\n"
    )


def test_a_server_whose_gpu_does_not_open_stops(launch):
    server = launch.pathways("serve", "--listen", "unix:s", CUDA_VISIBLE_DEVICES="99")
    assert "CUDA_ERROR" in server.fails().stderr.splitlines()[-1]
    assert "--platform cpu" in server.stderr


def test_a_near_end_gives_the_gpus_own_layouts(launch):
    code = """
        (device,) = jax.devices()
        for dtype in (bool, jnp.int4, jnp.bfloat16, jnp.float8_e4m3fn, "float32", "complex64"):
            for shape in (), (3,), (2, 1, 3, 4):
                print(device.client.get_default_layout(np.dtype(dtype), shape, device))
    """
    plain = launch.program(code, JAX_PLATFORMS="cuda", **ON_GPU)
    server = launch.server("--platform", "cuda", "--tls-self-signed", "localhost", **ON_GPU)
    assert launch.program(code, target=server.target).succeeds().stdout == plain.succeeds().stdout


def test_the_training_example(launch):
    example = REPOSITORY / "examples" / "train.py"
    plain = launch.script(example, JAX_PLATFORMS="cuda", **ON_GPU)
    server = launch.server("--platform", "cuda", **ON_GPU)
    ours = launch.script(example, target=server.target)  # This client sees no GPU.
    assert ours.succeeds().stdout == plain.succeeds().stdout
    assert "NVIDIA" in ours.stdout


def test_a_worker_keeps_its_arrays_and_programs_through_anothers_loss(launch):
    """Both use the one GPU, so no program spans them: NCCL would refuse."""
    head = launch.head("--workers", 2, "--slices", 2, "--platform", "cuda")
    workers = [launch.worker(head, "--rank", rank, **ON_GPU) for rank in range(2)]
    client = launch.program(
        """
        first, second = jax.devices()
        double = jax.jit(lambda x: x * 2)
        lost = double(jax.device_put(np.arange(3), first))
        kept = double(jax.device_put(lost, second))
        pinned = jax.device_put(kept, kept.sharding.with_memory_kind("pinned_host"))
        large = np.arange(2**23, dtype=np.int32)
        assert (jax.device_get(double(jax.device_put(large, second))) == large * 2).all()
        print(first.platform, jax.block_until_ready([kept, pinned])[0]); input()
        try: print(double(lost))
        except jax.errors.JaxRuntimeError as error: print(str(error)[:9])
        print(double(kept), pinned); input()
        print(double(jax.device_put(kept, first)))
        """,
        target=head.target,
    )
    assert client.read_line() == "gpu [0 4 8]"
    workers[0].popen.kill()
    wait_until(lambda: head.states()[0] == "absent")
    client.resume()
    assert [client.read_line(), client.read_line()] == ["DATA_LOSS", "[ 0  8 16] [0 4 8]"]
    launch.worker(head, "--rank", 0, **ON_GPU)
    wait_until(lambda: head.states() == ["ready"] * 2, 60)
    client.resume()
    assert client.succeeds().stdout == "[ 0  8 16]\n"


def test_clients_that_take_turns_get_plain_jaxs_results(launch):
    code = """
        step = jax.jit(lambda x: jnp.tanh(x @ x), donate_argnums=0)
        x = step(jax.random.normal(jax.random.key(0), (1024, 1024)))
        print(); input()
        for _ in range(2000): x = step(x)
        print(x.sum(), x[0, :4])
    """
    server = launch.server("--platform", "cuda", **ON_GPU)
    clients = [launch.program(code, target=server.target, PATHWAYS_SHARE=n) for n in (1, 4)]
    clients.append(launch.program(code, JAX_PLATFORMS="cuda", **ON_GPU))
    for client in clients:
        client.read_line()
    for client in clients:
        client.resume()
    assert len({client.succeeds().stdout for client in clients}) == 1
