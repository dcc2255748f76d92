"""On a real Ray of several nodes, in a network of its own. Training on Ray is in cluster/."""

import tempfile

import network
import pytest
from processes import REPOSITORY

SETTINGS = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": 0,  # Ray then uses loopback, and looks for no route out.
    "RAY_USAGE_STATS_ENABLED": 0,
    "RAY_AUTH_MODE": "disabled",
    "PYTHONPATH": REPOSITORY / "tests",
    "JAX_PLATFORMS": "",
}
PROGRAM = """
import psutil, pytest, ray, ray.cluster_utils, pathways_plugin.ray
from processes import ask, is_gone, wait_until
def ours(word):
    return [p for p in psutil.Process().children(True) if word in ask(p, "cmdline")]
def add_node(cpus):
    return nodes.add_node(num_cpus=cpus, object_store_memory=10**8, include_dashboard=False)
def works(compute):
    try: return np.asarray(compute()).any()
    except jax.errors.JaxRuntimeError: return False

nodes = ray.cluster_utils.Cluster()
add_node(0)
others = [add_node(1), add_node(1)]
ray.init(address=nodes.address, log_to_driver=False)

with pytest.raises(TimeoutError, match="room for 2 of the 3 workers"):
    pathways_plugin.ray.start(3, timeout=0.1)
with pytest.raises(TimeoutError, match="room for 0 of the 1 workers"):  # Not on one node.
    pathways_plugin.ray.start(1, {"CPU": 2}, timeout=0.1)
with pytest.raises(Exception, match="Worker 0 could not start"):
    pathways_plugin.ray.start(1, serve_flags=["--preload", "no_such_module"])

with pathways_plugin.ray.start(2, slices=2) as cluster:
    cluster.use()
    assert cluster.target == jax.config.read("jax_backend_target") != ""
    assert cluster.token == os.environ["PATHWAYS_TOKEN"] != ""
    with pytest.raises(TimeoutError, match="Other work holds"):
        pathways_plugin.ray.start(1, timeout=0.1)
    lost, kept = jax.block_until_ready([jax.device_put(np.arange(4), d) for d in jax.devices()])
    raylet = nodes.head_node.all_processes["raylet"][0].process.pid
    assert [raylet in [p.pid for p in head.parents()] for head in ours("serve")] == [True]
    first = ray.util.placement_group_table(cluster._group)["bundles_to_node_id"][0]
    nodes.remove_node(next(node for node in others if node.node_id == first))
    wait_until(lambda: not works(lambda: lost + 1), 120)
    assert kept.sum() == 6
    add_node(1)
    wait_until(lambda: works(lambda: sharded(np.arange(4)).sum() == 6), 120)
    everyone = ours("--rank") + ours("serve")
wait_until(lambda: all(map(is_gone, everyone)))
ray.shutdown()
nodes.shutdown()
"""


@pytest.mark.slow
def test_asking_for_too_much_and_losing_the_first_workers_node(launch):
    pytest.importorskip("ray")
    if not network.is_available():
        pytest.skip("needs root and iproute2")
    hub = network.Lan(launch, 0).hub
    # Ray leaves a token there, and an address that other tests' `ray.init` would try to join.
    own = launch.at_close.enter_context(tempfile.TemporaryDirectory(dir="/tmp"))
    program = launch.program(PROGRAM, under=hub, HOME=own, RAY_TMPDIR=own, **SETTINGS).succeeds()
    assert "in all. Waiting up to 0.1 s for more nodes." in program.stderr
