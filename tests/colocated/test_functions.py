"""`jax.experimental.colocated_python` runs in the server, or says why it cannot."""

import os
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.colocated_python import colocated_python, colocated_python_class
from oracle import assert_same, split
from processes import imitation_gpus

from pathways_plugin.common import versions

WHERE = """
from jax.experimental import colocated_python as cp
@cp.colocated_python
def load(x):
    return {"pid": jnp.full_like(x, os.getpid()), "next": x + 1}
cpus = cp.colocated_cpu_devices(jax.devices())
result = load(sharded(np.arange(4), cpus))
assert result["next"].devices() == set(cpus)
batch = jax.device_put(result["next"], sharded(np.arange(4)).sharding)
assert (batch * 2).tolist() == [2, 4, 6, 8]
assert load(jax.device_put(batch, result["next"].sharding))["next"].tolist() == [2, 3, 4, 5]
print(len(jax.devices()), len(jax.local_devices()), result["pid"].tolist()[0])
"""


def test_functions_match_plain_jax(remote, local):
    def program(devices):
        @colocated_python
        def work(x, *, key):
            return [x * 0.5, jax.random.key_data(key)]

        @colocated_python
        def shout(text):
            return jax.device_put(np.strings.upper(np.asarray(text)), text.sharding)

        x = jax.device_put(np.arange(8), split(devices[::-1], "x"))
        key = jax.device_put(jax.random.key(1), split(devices[::-1]))
        text = jax.device_put(np.array(["a", "é"], np.dtypes.StringDType()), devices[1])
        return [work(x, key=key) for _ in "12"], np.asarray(shout(text))

    assert_same(program, remote, local)


def test_objects_keep_their_state_and_calls_their_order(remote, server):
    @colocated_python_class
    class Counter:
        def __init__(self, start):
            self.count = start

        def add(self, x):
            self.count = self.count * 2 + int(x)
            return jax.device_put(np.int32([self.count, os.getpid()]), x.sharding)

    first, second = Counter(0), Counter(100)
    results = [counter.add(jnp.int32(i)) for i in range(6) for counter in (first, second)]
    (counts, pids) = zip(*(result.tolist() for result in results[-2:]), strict=True)
    assert counts == (57, 6457)
    assert set(pids) <= {server.pid, *(child.pid for child in server.children())}


@pytest.mark.parametrize(
    ("function", "error"),
    [
        (lambda x: 1 / 0, "(?s)failed on the server. Traceback.*ZeroDivisionError"),
        (lambda x: sys.exit(), "SystemExit"),
        (lambda x: x[:1], r"It returned float32\(1,\), not float32\(2,\)"),
        (lambda x: np.ones(2), "It returned a ndarray"),
    ],
)
def test_a_failure_reaches_whoever_reads_the_result(remote, function, error):
    like_input = colocated_python(function).specialize(out_specs_fn=lambda x: x)
    with pytest.raises(jax.errors.JaxRuntimeError, match=error):
        like_input(jnp.ones(2)).block_until_ready()


def test_an_embedded_server_finds_the_programs_modules_and_keeps_seeded_clients_apart(
    launch, tmp_path
):
    (tmp_path / "mine.py").write_text(
        "class Adder:\n"
        "    def __init__(self, amount): self.amount = amount\n"
        "    def add(self, x): return x + self.amount\n"
    )
    code = """
        import mine, random, subprocess
        from jax.experimental.colocated_python import colocated_python_class
        random.seed(0)
        adder = colocated_python_class(mine.Adder)(len(sys.argv))
        print(adder.add(jnp.int32(10)))
        if len(sys.argv) == 1:
            subprocess.run([sys.executable, __file__, "as a child"], check=True)
    """
    assert launch.program(code).succeeds().stdout == "11\n12\n"


def test_a_server_of_accelerators_has_a_cpu_beside_each(launch, gpu_like_server):
    program = launch.program(WHERE, target=gpu_like_server.target)
    printed = program.succeeds().stdout
    assert printed in [f"2 2 {process.pid}\n" for process in gpu_like_server.device_processes()]


def test_it_never_falls_back_to_the_client(launch, tmp_path):
    server = launch.server("--single-process", **imitation_gpus(tmp_path / "gpus", "G"))
    error = launch.program(WHERE, target=server.target).fails().stderr
    assert "Start it with `pathways serve --allow-python`" in error


def test_another_python_version_is_named(remote, monkeypatch):
    monkeypatch.setattr(versions, "PYTHON", "3.99")
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"Python 3\.99 cannot .* Python 3\.1\d"):
        colocated_python(lambda x: x)(jnp.ones(1))
