"""The default server on GPUs of different kinds, some of which fail. See tests/imitation_gpus."""

import ast
import os
import signal

import pytest
from processes import imitation_gpus

KINDS = "print(*[device.device_kind for device in jax.devices()]); "


@pytest.mark.parametrize(
    ("state", "flags", "reason"),
    [
        ("fail", [], "CUDA_ERROR_SYSTEM_NOT_READY"),
        ("full", ["--single-process"], "no supported devices found"),
        ("none", ["--single-process"], "cuda: JAX found no such device"),
    ],
)
def test_a_server_whose_accelerator_fails_stops(launch, tmp_path, state, flags, reason):
    variables = imitation_gpus(tmp_path / "gpus", state)
    server = launch.pathways("serve", "--listen", "unix:s", *flags, **variables)
    last = server.fails().stderr.splitlines()[-1]
    assert reason in last and "--platform cpu" in last


def test_the_cpu_is_served_if_asked_for_and_when_embedded(launch, tmp_path):
    variables = imitation_gpus(tmp_path / "gpus", "fail")
    embedded = launch.program(KINDS, **variables)
    server = launch.server("--platform", "cpu", "--single-process", **variables)
    assert [device["platform"] for device in server.status()["devices"]] == ["cpu"]
    assert embedded.succeeds().stdout == "cpu\n"
    assert "CUDA_ERROR_SYSTEM_NOT_READY" in embedded.stderr


@pytest.mark.slow
def test_allotments_get_the_gpus_that_they_are_told_of(launch, tmp_path):
    file = tmp_path / "gpus"
    flags = "--default-devices", 1, "--idle-timeout", 1
    server = launch.server(*flags, **imitation_gpus(file, "full large small"))
    code = """
        x = jnp.arange(3)
        for _ in sys.stdin: print(jax.devices()[0].device_kind, x.sum(), flush=True)
    """
    clients = []
    for kind in ("large", "small"):
        clients.append(launch.program(code, target=server.target))
        clients[-1].resume()
        assert clients[-1].read_line() == f"{kind} 3"
    both = launch.program(KINDS + "input()", target=server.target, PATHWAYS_DEVICES=2)
    assert both.read_line() == "large small"
    both.resume()
    both.succeeds()

    # The second comes back first, and must not take the large one.
    clients[1].resume()
    assert clients[1].read_line() == "small 3"
    assert [device["allotment"] is None for device in server.status()["devices"]] == [True, False]

    file.write_text("full large full")
    clients[1].succeeds()
    clients[0].succeeds()
    refused = launch.program(KINDS, target=server.target, PATHWAYS_DEVICES=2)
    error = refused.fails().stderr.splitlines()[-1]
    assert "only 1 of its 2 cuda devices opened (CUDA_VISIBLE_DEVICES=1,2)" in error


@pytest.mark.slow
def test_memory_figures_while_the_devices_do_not_answer(launch, tmp_path):
    flags = "--idle-timeout", 1, "--worker-timeout", 60
    server = launch.server(*flags, **imitation_gpus(tmp_path / "gpus", "G " * 8))
    code = """
        x = jnp.ones(256).block_until_ready()
        for _ in sys.stdin: print(jax.devices()[0].memory_stats(), flush=True)
    """
    client = launch.program(code, target=server.target)
    client.resume()
    assert "pool_bytes" in client.read_line()

    (process,) = server.device_processes()
    os.kill(process.pid, signal.SIGSTOP)
    status = launch.pathways("status", server.target)  # It gives up after 10 s.
    assert status.succeeds().stdout.count("1.0 GiB") == 8
    os.kill(process.pid, signal.SIGCONT)

    other = launch.program(KINDS + "input()", target=server.target, PATHWAYS_DEVICES=1)
    other.read_line()
    client.resume()
    assert ast.literal_eval(client.read_line()) == {"bytes_in_use": 1024, "bytes_limit": 2**30}


def test_eig_is_lowered_for_the_servers_cusolver(launch, gpu_like_server):
    code = """
        from unittest import mock
        with mock.patch("jax._src.lax.linalg.gpu_solver"):
            print("cusolver_geev" in jax.jit(jnp.linalg.eig).lower(jnp.eye(2)).as_text())
    """
    assert launch.program(code, target=gpu_like_server.target).succeeds().stdout == "True\n"


def test_a_layout_survives_a_copy_to_the_cpu_beside_a_gpu(launch, gpu_like_server):
    """jaxlib before 0.11.1 believes that such a copy keeps its layout, and later ones do not."""
    code = """
        from jax.experimental import colocated_python, layout
        gpu = jax.devices()[0]
        (cpu,) = colocated_python.colocated_cpu_devices([gpu])
        x = jax.device_put(values := np.arange(6).reshape(2, 3), gpu)
        x = jax.device_put(x, layout.Format(layout.Layout((1, 0)), x.sharding))
        there = jax.device_put(x, cpu)
        back = jax.device_put(there, gpu)
        for found in there, back + 0, colocated_python.colocated_python(lambda x: x + 0)(there):
            np.testing.assert_array_equal(found, values)
        order = lambda x: jax.device_put(np.array(x.format.layout.major_to_minor), x.sharding)
        true = colocated_python.colocated_python(order)(there)
        assert tuple(true.tolist()) == there.format.layout.major_to_minor
    """
    launch.program(code, target=gpu_like_server.target).succeeds()
