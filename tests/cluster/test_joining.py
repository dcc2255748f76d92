import os

import psutil
import pytest
from processes import Server, ask, free_port, imitation_gpus, is_gone, wait_until

from pathways_plugin.cluster.worker import gpus


@pytest.mark.slow
def test_any_start_order_and_each_refusal(launch, tmp_path):
    at = f"127.0.0.1:{free_port()}"
    token = {"PATHWAYS_TOKEN": "a-token-of-our-own-choosing"}
    early = launch.pathways("worker", "--head", at, SLURM_PROCID=1, **token)
    wait_until(lambda: "nothing is listening" in early.stderr)
    head = launch.command(
        *early.popen.args[:4], "serve", "--listen", at, "--workers", 2, kind=Server, **token
    )
    wait_until(lambda: "has joined. Waiting for [0]." in head.stderr)
    head.find(f"grpc://{at}")
    assert head.states() == ["absent", "waiting"]
    client = launch.program("print(sharded(np.arange(4)).sum())", target=at)
    wait_until(lambda: "1 of its 2 workers have joined" in client.stderr)

    def refusal(*arguments, **variables):
        return launch.worker(head, *arguments, **variables).fails().stderr

    assert "The token is wrong" in refusal(PATHWAYS_TOKEN="wrong")
    assert "has 3 x cpu (cpu), but the cluster's have 1 x cpu (cpu)" in refusal("--cpu-devices", 3)
    assert "rank is 2, but the head has ranks 0 to 1" in refusal("--rank", 2)
    assert "Cannot start the 'abacus' devices" in refusal("--platform", "abacus")
    (tmp_path / "jaxlib-0.0.1.dist-info").mkdir()
    (tmp_path / "jaxlib-0.0.1.dist-info/METADATA").write_text("Name: jaxlib\nVersion: 0.0.1\n")
    ours, _, theirs = refusal(PYTHONPATH=tmp_path).partition("but the head has")
    assert ("jaxlib 0.0.1" in ours, "jaxlib 0.1" in theirs) == (True, True)

    late = launch.worker(head)
    assert client.succeeds().stdout == "6\n"
    assert [worker["pid"] for worker in head.status()["workers"]] == [late.pid, early.pid]
    everyone = [psutil.Process(head.pid), *early.children(), *late.children()]
    sockets = [one for process in everyone for one in ask(process, "net_connections")]
    ports = [one for one in sockets if one.status == psutil.CONN_LISTEN]
    assert {c.laddr.ip.removeprefix("::ffff:") for c in ports} == {"127.0.0.1"}
    os.kill(head.pid, 9)
    for worker in (early, late):
        assert "is gone" in worker.fails().stderr
    wait_until(lambda: all(map(is_gone, everyone)))


def test_a_local_worker_that_cannot_start_ends_the_head(launch):
    head = launch.pathways(
        "serve", "--listen", "unix:s", "--local-workers", 1, "--preload", "absent"
    )
    assert "Cannot preload the module 'absent'" in head.fails().stderr


@pytest.mark.parametrize(
    ("environment", "shares"),
    [({}, ["0,1", "2,3"]), ({"CUDA_VISIBLE_DEVICES": "7,5,GPU-a,1"}, ["7,5", "GPU-a,1"])],
)
def test_local_workers_divide_the_gpus(environment, shares):
    found = [gpus.share("cuda", range(4), rank, 2, environment) for rank in range(2)]
    assert found == [{"CUDA_VISIBLE_DEVICES": share} for share in shares]
    assert gpus.share("cpu", range(4), 0, 2, environment) == {}


def test_local_workers_that_cannot_divide_the_gpus_end_the_head(launch, tmp_path):
    variables = imitation_gpus(tmp_path / "gpus", "G G G")
    head = launch.pathways("serve", "--listen", "unix:s", "--local-workers", 2, **variables)
    assert "GPUs, of which it sees 3. Choose a number that divides" in head.fails().stderr


def test_only_a_head_that_waits_for_workers_takes_any(launch, cluster):
    assert "takes no workers" in launch.worker(cluster).fails().stderr
