import json
import os
import pathlib
import shlex
import shutil
import subprocess
import sys

import kubernetes_validate
import network
import processes
import pytest

from pathways_plugin.cli.main import _parser

pytestmark = pytest.mark.any_jax

RELEASED = "--image registry.example/pw:1 --workers 4 --slices 2 --resource nvidia.com/gpu=8"
EVERYTHING = f"""{RELEASED} --name full --resource memory=1Gi --head-resource cpu=500m
    --node-selector example.com/pool=h100 --tolerate nvidia.com/gpu --user 2000
    --volume data:/data --volume data:/again --env 'NOTE=$(PATHWAYS_TOKEN) a=b'
    --serve-flags='--allow-python --drain-seconds 60' --worker-flags='--cache-dir "/data/a b"'
    -- python train.py --name '$(HOME) $$'"""


def manifest(launch, flags):
    return json.loads(launch.pathways("kubernetes", *shlex.split(flags)).succeeds().stdout)


def jobs(jobset):
    """As JobSet's controller would make them."""
    return {
        job["name"]: {
            "apiVersion": "batch/v1",
            "kind": "Job",
            "metadata": {"name": f"{jobset['metadata']['name']}-{job['name']}-0"},
            **job["template"],
        }
        for job in jobset["spec"]["replicatedJobs"]
    }


def pod(job):
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": job["metadata"],
        **job["spec"]["template"],
    }


def test_the_jobs_of_the_manifest_are_valid(launch):
    made = jobs(manifest(launch, RELEASED))
    assert list(made) == ["head", "worker"]
    for job in made.values():
        kubernetes_validate.validate(job, kubernetes_validate.latest_version(), strict=True)
        (container,) = pod(job)["spec"]["containers"]
        assert _parser().parse_args(container["command"][1:]).command in ("serve", "worker")
        assert "secretKeyRef" in container["env"][0]["valueFrom"]
    assert container["resources"]["limits"] == {"nvidia.com/gpu": "8"}


def test_each_flag_reaches_its_pods_as_text(launch):
    jobset = manifest(launch, EVERYTHING)
    assert jobset["spec"]["successPolicy"]["targetReplicatedJobs"] == ["program"]
    pods = [pod(job)["spec"] for job in jobs(jobset).values()]
    head, worker, program = containers = [one["containers"][0] for one in pods]
    assert head["command"][-3:] == ["--allow-python", "--drain-seconds", "60"]
    assert pods[0]["terminationGracePeriodSeconds"] > 60
    assert worker["command"][-2:] == ["--cache-dir", "/data/a b"]
    assert worker["resources"]["requests"] == {"cpu": "1", "memory": "1Gi", "nvidia.com/gpu": "8"}
    assert program["command"] == ["python", "train.py", "--name", "$$(HOME) $$$$"]
    assert [{"nodeSelector", "tolerations"} <= one.keys() for one in pods] == [False, True, False]
    for container in containers:
        assert container["env"][-1] == {"name": "NOTE", "value": "$$(PATHWAYS_TOKEN) a=b"}
        paths = [mount["mountPath"] for mount in container["volumeMounts"]]
        assert paths == ["/dev/shm", "/data", "/again"]


@pytest.mark.parametrize(
    "flags",
    [
        "--slices 3",
        "--name Big",
        "--name " + "x" * 60,
        "--resource gpu",
        "--volume data",
        "--volume data:/dev/shm",
        "--node-selector 'pool=a b'",
        "--env PATHWAYS_TOKEN=x",
        "--serve-flags=--no-such-flag",
        "--worker-flags='--rank 0'",
    ],
)
def test_a_bad_manifest_is_not_printed(launch, flags):
    flags = shlex.split(flags)
    command = launch.pathways("kubernetes", "--image", "x", "--workers", 4, *flags).fails()
    assert (command.stdout, "Traceback" in command.stderr) == ("", False)


@pytest.fixture
def kubectl(launch, tmp_path):
    """For a real API server in a network of its own. It has no nodes and no controllers."""
    programs = "kube-apiserver", "etcd", "kubectl", "openssl"
    if not (network.is_available() and all(map(shutil.which, programs))):
        pytest.skip(f"needs root, iproute2 and {programs}")
    lan = network.Lan(launch, 0)
    launch.command("openssl", "genrsa", "-out", "key", 2048).succeeds()
    (tmp_path / "tokens").write_text("sesame,tester,1,system:masters\n")
    launch.command(*lan.hub, "etcd", "--data-dir=etcd")
    server = launch.command(
        *(*lan.hub, "kube-apiserver", "--etcd-servers=http://127.0.0.1:2379", "--cert-dir=."),
        *("--bind-address=127.0.0.1", f"--advertise-address={lan.HUB}"),
        *("--token-auth-file=tokens", "--service-cluster-ip-range=10.79.0.0/24"),
        *("--service-account-issuer=test", "--service-account-key-file=key"),
        "--service-account-signing-key-file=key",
    )

    def run(arguments, given=None):
        where = "--server=https://127.0.0.1:6443 --certificate-authority=apiserver.crt"
        command = f"kubectl {where} --token=sesame --cache-dir=cache -n test {arguments}"
        return subprocess.run(
            [*lan.hub, *command.split()],
            input=json.dumps(given),
            cwd=tmp_path,
            env=processes.environment(KUBECONFIG=os.devnull),
            capture_output=True,
            text=True,
            timeout=60,
        )

    def is_ready():
        assert server.popen.poll() is None, server.stderr
        return run("get --raw /readyz").returncode == 0

    processes.wait_until(is_ready, processes.PATIENCE_SECONDS)
    return run


@pytest.mark.slow
def test_a_real_api_server_admits_it_under_the_restricted_policy(launch, kubectl):
    """With JOBSET_CRD naming the file of JobSet's definition, it checks the JobSet itself too."""

    def create(thing):
        done = kubectl("create --validate=strict --warnings-as-errors -o json -f -", thing)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    labels = {f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")}
    create(
        {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "test", "labels": labels}}
    )
    create({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "default"}})
    if definition := os.environ.get("JOBSET_CRD"):
        kubectl(f"create -f {definition}").check_returncode()
        processes.wait_until(lambda: kubectl("get jobsets").returncode == 0)
    for flags in (RELEASED, EVERYTHING):
        jobset = manifest(launch, flags)
        if definition:
            create(jobset)
        for job in jobs(jobset).values():
            create(job)
            assert create(pod(job))["status"]["qosClass"] == "Burstable"
    as_root = pod(jobs(manifest(launch, f"{RELEASED} --name root --user 0"))["head"])
    assert 'violates PodSecurity "restricted' in kubectl("create -f -", as_root).stderr


@pytest.mark.slow
def test_the_containers_commands_make_a_cluster(launch, tmp_path):
    """Each runs on a host of its own, with the variables and the name that it would have."""
    if not network.is_available():
        pytest.skip("needs root and iproute2")
    code = "import jax; print(jax.device_count(), jax.numpy.arange(4).sum())"
    flags = f"--image x --workers 2 --serve-flags='--cpu-devices 2' -- python -c '{code}'"
    made, lan = jobs(manifest(launch, flags)), network.Lan(launch, 3)
    (tmp_path / "hosts").write_text(f"127.0.0.1 localhost\n{lan.HUB} pathways-head-0-0.pathways\n")

    def start(name, host, index=0):
        (container,) = pod(made[name])["spec"]["containers"]
        variables = {one["name"]: one.get("value", "x" * 24) for one in container["env"]}
        return launch.command(
            *(*host, "unshare", "--mount", "sh", "-c", 'mount --bind hosts /etc/hosts; exec "$@"'),
            *("sh", *container["command"]),
            PATH=f"{pathlib.Path(sys.executable).parent}:{os.environ['PATH']}",
            JOB_COMPLETION_INDEX=index,
            **variables,
        )

    program = start("program", lan.hosts[2])
    start("head", lan.hub)
    for rank in range(2):
        start("worker", lan.hosts[rank], rank)
    assert program.succeeds().stdout == "4 6\n"
