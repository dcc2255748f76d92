"""A program has its accelerators to itself, unless it and the others offer to share them."""

import pytest
from processes import imitation_gpus, wait_until

PREALLOCATES = "there(lambda: os.environ.get('XLA_PYTHON_CLIENT_PREALLOCATE') != 'false')"


@pytest.fixture
def gpus(gpu_like_server):
    wait_until(lambda: not gpu_like_server.status()["allotments"])
    return gpu_like_server


def test_a_second_program_waits_unless_both_share(gpus, console):
    alone = console(gpus, name="alone").ready()
    assert (alone.ids, alone.ask(PREALLOCATES)) == ("[0, 1]", "1")
    first = console(gpus, PATHWAYS_SHARE=1).says("2 devices by alone.py")
    first.says("each set PATHWAYS_SHARE=1 run side by side")
    alone.leave()
    second = console(gpus, PATHWAYS_SHARE=3).ready()
    for sharer in (first.ready(), second):
        assert sharer.ask(f"int(sharded(np.arange(4)).sum()), {PREALLOCATES}") == "(6, 0)"
    assert [a["devices"] for a in gpus.status()["allotments"]] == [[0, 1], [0, 1]]
    last = console(gpus).says("number 1 in line")
    first.leave()
    second.leave()
    assert last.ready().ask(PREALLOCATES) == "1"


@pytest.mark.slow
def test_sharers_of_one_gpu_each_spread_out_and_outlast_a_loop(gpus, console):
    sharers = [console(gpus, 1, PATHWAYS_SHARE=1).ready() for _ in range(3)]
    assert [a["devices"] for a in gpus.status()["allotments"]] == [[0], [1], [0]]
    assert sharers[0].ask("y = forever(jnp.ones(2)); 'looping'") == "looping"
    assert sharers[2].ask("jnp.arange(3).sum()") == "3"


@pytest.mark.slow
def test_a_client_without_the_plugin_waits_its_turn(gpus, console, launch):
    holder = console(gpus).ready()
    code = f"""
        from jax.extend.backend import ifrt_proxy, register_backend_factory
        options = ifrt_proxy.ClientConnectionOptions()
        options.initialization_data = {{"token": {gpus.token.encode()}}}
        register_backend_factory("stock", lambda: ifrt_proxy.get_client({gpus.target!r}, options))
        print(jax.device_put(np.arange(3), jax.devices("stock")[1]).sum())
    """
    settings = {"JAX_PLATFORMS": "stock", "IFRT_PROXY_USE_INSECURE_GRPC_CREDENTIALS": "true"}
    stock = launch.program(code, **settings)
    wait_until(lambda: gpus.status()["queue"] or stock.popen.poll() is not None)
    assert [a["state"] for a in gpus.status()["allotments"]] == ["running", "waiting"], stock.stderr
    holder.leave()
    assert stock.succeeds().stdout == "3\n"


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "share"), [("G", None), ("exclusive", 1)])
def test_an_idle_program_gives_way_on_gpus_that_are_not_shared(
    launch, console, tmp_path, kind, share
):
    server = launch.server("--idle-timeout", 1, **imitation_gpus(tmp_path / "gpus", kind))
    idle = console(server, PATHWAYS_SHARE=share).ready()
    assert idle.ask("x = jnp.arange(3); x[1]") == "1"
    other = console(server, PATHWAYS_SHARE=share).ready()
    assert [a["state"] for a in server.status()["allotments"]] == ["spilled", "running"]
    other.leave()
    assert idle.ask("x.sum()") == "3"


@pytest.mark.slow
def test_a_restart_gives_up_arrays_that_host_memory_cannot_hold(launch, console, tmp_path):
    (tmp_path / "little_memory.py").write_text(
        "from pathways_plugin.common import host_memory; host_memory.available = lambda: 2**20"
    )
    variables = imitation_gpus(tmp_path / "gpus", "G")
    variables["PYTHONPATH"] += f":{tmp_path}"
    head = launch.head("--workers", 1, "--preload", "little_memory")
    leaving = launch.worker(head, **variables)
    client = console(head).ready()
    assert client.ask("x = jnp.ones(2**20); x[0]") == "1.0"
    launch.worker(head, **variables)
    wait_until(lambda: head.status()["spares"])
    leaving.popen.terminate()
    leaving.fails()
    assert "had no host memory to keep 4.0 MiB of arrays" in client.ask("x.sum()")
    assert client.ask("jnp.arange(3).sum()") == "3"
