"""A colocated function sees its program's settings, process state and modules."""

import concurrent.futures
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.colocated_python import colocated_python, colocated_python_class
from oracle import assert_same, split
from pathwaysutils.elastic import elastic
from processes import wait_until

SETTINGS = [
    "jax_default_prng_impl",
    "jax_enable_x64",
    "jax_numpy_dtype_promotion",
    "jax_default_matmul_precision",
    "jax_transfer_guard_device_to_device",
    "jax_tracer_error_num_traceback_frames",  # A flag, which has no context manager.
]


def test_settings_are_those_at_each_call(remote, local):
    def program(devices):
        calls, names = [], SETTINGS

        @colocated_python
        def report(x):
            def look():
                return [jax.config.values[name] for name in names], jax.random.uniform(
                    jax.random.key(0)
                ).item()

            calls.append(None)
            with concurrent.futures.ThreadPoolExecutor() as pool:
                text = repr((len(calls), look(), pool.submit(look).result()))
            return jax.device_put(np.array(text, np.dtypes.StringDType()), x.sharding)

        x = jax.device_put(np.float32(1), devices[1])
        seen = [report(x)]
        with jax.enable_x64(), jax.numpy_dtype_promotion("strict"):
            seen.append(report(x))
        with jax.default_matmul_precision("bfloat16"), jax.transfer_guard_device_to_device("log"):
            seen.append(report(x))
        changes = {"jax_default_prng_impl": "rbg", "jax_tracer_error_num_traceback_frames": 1}
        before = {name: jax.config.values[name] for name in changes}
        try:
            for name, value in changes.items():
                jax.config.update(name, value)
            seen.append(report(x))
        finally:
            for name, value in before.items():
                jax.config.update(name, value)
        return [np.asarray(text) for text in (*seen, report(x))]

    assert_same(program, remote, local)


def test_the_current_mesh_is_the_programs(remote, local):
    def program(devices):
        @colocated_python
        def describe(x):
            text = f"{jax.typeof(x)} {jax.typeof(jnp.ones(4, out_sharding=jax.P('x')))}"
            return jax.device_put(np.frombuffer(text.encode(), np.uint8), jax.P())

        mesh = jax.sharding.Mesh(devices[:2], "x", (jax.sharding.AxisType.Explicit,))
        with jax.set_mesh(mesh):
            return np.asarray(describe(jax.device_put(np.arange(4), jax.P("x")))).tobytes()

    assert_same(program, remote, local)


def test_a_functions_own_update_lasts_but_leaves_the_server_alone(remote):
    @colocated_python
    def narrow(x):
        jax.config.update("jax_enable_x64", False)
        return jnp.full_like(x, jnp.arange(1).itemsize, np.int32)

    @colocated_python
    def width(x):
        return jnp.full_like(x, jnp.arange(1).itemsize, np.int32)

    jax.config.update("jax_enable_x64", True)
    try:
        x = jax.device_put(np.int32(0), remote[0])
        assert [int(call(x)) for call in (width, narrow, width)] == [8, 4, 4]
        assert jax.device_put(np.int64(2**40), remote[0]).item() == 2**40
    finally:
        colocated_python(lambda x: jax.config.update("jax_enable_x64", True) or x)(x)
        jax.config.update("jax_enable_x64", False)


@pytest.mark.parametrize("code", ["DATA_LOSS", "DEADLINE_EXCEEDED", "NOT_FOUND", "INTERNAL"])
def test_a_users_exception_is_no_lost_slice(remote, code):
    def fail(*arguments, kind=jax.errors.JaxRuntimeError):
        raise kind(f"{code}: no such data set" + " \udcff" * (kind is OSError))

    class FailsToLoad:
        def __reduce__(self):
            return fail, ()

    @colocated_python_class
    class Reader:
        def __init__(self, kind):
            fail(kind=kind)

        def read(self, x):
            return x

    fail.__name__, bad, exits = f"read_{code}", FailsToLoad(), Reader(SystemExit)
    calls = [colocated_python(fail), colocated_python(lambda x: bad and x), Reader(OSError).read]
    in_its_program = colocated_python(
        lambda x: jax.jit(lambda: jax.pure_callback(fail, jax.ShapeDtypeStruct((), bool)))()
    )
    for call in [*calls, in_its_program, exits.read, exits.read]:
        with pytest.raises(jax.errors.JaxRuntimeError, match="no such data set") as caught:
            call(jax.device_put(np.arange(4), split(remote, "x")))
        assert not elastic.is_error_due_to_slice_down(caught.value)


@pytest.mark.any_jax
def test_an_embedded_server_sees_what_the_program_sees(launch, tmp_path):
    (tmp_path / "off").mkdir()
    (tmp_path / "off" / "third.py").write_text("WHERE = 'off the path'")
    for folder in ("installed", "late", "."):
        (tmp_path / folder).mkdir(exist_ok=True)
        (tmp_path / folder / "first.py").write_text(f"WHERE = {folder!r}")
        (tmp_path / folder / "second.py").write_text(f"WHERE = {folder!r}")
    code = """
        import first, importlib, pathlib
        sys.path.append("off"); import third; sys.path.pop()
        from jax.experimental.colocated_python import colocated_python

        @colocated_python
        def show(x):
            time.sleep(0.2)  # The program has moved on by now.
            names = [os.environ.get(name) for name in ("ADDED", "REMOVED")]
            second = importlib.import_module("second").WHERE if names[0] else None
            print("seen:", first.WHERE, second, third.WHERE, os.getcwd(), names, sys.argv[1:])
            return x

        show = show.specialize(out_specs_fn=lambda x: x)
        x = jnp.ones(1)
        show(x)
        os.environ["ADDED"] = os.environ.pop("REMOVED")
        sys.path.insert(0, os.path.abspath("late"))
        sys.argv.append("more")
        os.chdir("installed")
        show(x)
        sys.path.pop(0)
        show(x).block_until_ready()
        pathlib.Path(first.__file__).write_text("WHERE = 'edited'")
        show(x).block_until_ready()
        importlib.reload(first)
        show(x)  # Nothing waits for this one.
    """
    seen = []
    for platform in ("cpu", "proxy"):
        (tmp_path / "first.py").write_text("WHERE = '.'")
        path = ":".join([str(tmp_path / "installed"), *sys.path])
        run = launch.program(
            code,
            JAX_PLATFORMS=platform,
            PYTHONPATH=path,
            PYTHONUNBUFFERED="",
            REMOVED="yes",
        ).succeeds()
        seen.append([line for line in (run.stdout + run.stderr).split("\n") if "seen:" in line])
    assert len(seen[0]) == 5
    assert seen[0] == seen[1]


CLIENT = """
    from jax.experimental.colocated_python import colocated_python
    sys.path[:0] = {path}
    x = jnp.float32(1)
    while True:
        name, _, where = input().partition(" ")
        if where == "here":
            __import__(name)
        try:
            print(colocated_python(lambda x: x * __import__(name, fromlist=["_"]).FACTOR)(x))
        except jax.errors.JaxRuntimeError as error:
            print(repr(str(error)))
"""


@pytest.mark.parametrize(
    "shape",
    [[], ["--single-process"], pytest.param(["--local-workers", 2], marks=pytest.mark.slow)],
)
@pytest.mark.any_jax
def test_a_lasting_server_runs_no_stale_or_different_module(launch, tmp_path, shape):
    files = {
        "shared/space/base.py": "FACTOR = 2",
        "shared/model.py": "from space import base\nFACTOR = base.FACTOR",
        "shared/preloaded.py": "FACTOR = 3",
        "shared/other.py": "FACTOR = 4",
        "shared/forked.py": "FACTOR = 5",
        "mine/forked.py": "FACTOR = 6",
        "shared/site-packages/library.py": "FACTOR = 7",
        "mine/site-packages/library.py": "FACTOR = 8",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    shared = [f"{tmp_path}/shared", f"{tmp_path}/shared/site-packages"]
    path = ":".join([*shared, *sys.path])
    server = launch.server("--allow-python", "--preload", "preloaded", *shape, PYTHONPATH=path)
    code = CLIENT.format(path=[f"{tmp_path}/mine", f"{tmp_path}/mine/site-packages", *shared])

    def ask(client, line):
        client.popen.stdin.write(f"{line}\n".encode())
        return client.read_line()

    old = launch.program(code, target=server.target)
    assert ask(old, "model here") == "2.0"
    assert "forked on the server" in ask(old, "forked here")
    assert ask(old, "library here") == "7.0"
    assert "the package library, of which" in old.stderr

    (tmp_path / "shared/space/base.py").write_text("FACTOR = 20")
    new = launch.program(code, target=server.target)
    is_shared = "--single-process" in shape
    if is_shared:
        assert "another client still uses the old code" in ask(new, "model")
    else:
        assert ask(new, "model") == "20.0"
    assert ask(old, "model") == "2.0"
    old.close()
    wait_until(lambda: len(server.status()["sessions"]) == 1)
    assert (ask(new, "model"), ask(new, "other here")) == ("20.0", "4.0")

    (tmp_path / "shared/preloaded.py").write_text("FACTOR = 30")
    answer = ask(launch.program(code, target=server.target), "preloaded")
    assert ("cannot be imported again. Restart the server" if is_shared else "30.0") in answer
