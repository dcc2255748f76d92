"""A JobSet with a head, its workers and perhaps the program."""

import collections
import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

from pathways_plugin.cluster.head.membership import check_slices
from pathways_plugin.common import config
from pathways_plugin.common.errors import SetupError

Pairs = Sequence[tuple[str, str]]

_PORT = 29000
_RESTARTS = 10**6  # A Job counts its containers' restarts against its limit.
# A pod that requests nothing is the first to be evicted. These are enough to start.
_REQUESTS = {"cpu": "1", "memory": "2Gi"}
_SHARED_MEMORY = "/dev/shm"  # NCCL needs more there than a container's 64 MiB.
_SCHEDULING_SECONDS = 3600  # The workers' nodes may have yet to be made.
_EXIT_SECONDS = 5
_PROBE_SECONDS = 10
_JSON_LOGS = "--log-format", "json"


@dataclasses.dataclass(frozen=True)
class JobSetPlan:
    """The flags of `pathways kubernetes`, and the head's --drain-seconds."""

    name: str
    image: str
    workers: int
    slices: int
    program: Sequence[str]
    serve_flags: Sequence[str]
    worker_flags: Sequence[str]
    drain_seconds: float
    resource: Pairs
    head_resource: Pairs
    node_selector: Pairs
    tolerate: Sequence[str]
    volume: Pairs  # Claims, and their paths.
    env: Pairs
    user: int

    @property
    def secret(self) -> str:
        return f"{self.name}-token"

    @property
    def host(self) -> str:
        return f"{self.name}-head-0-0.{self.name}"

    @property
    def target(self) -> str:
        return f"grpcs://{self.host}:{_PORT}"


def jobset(plan: JobSetPlan) -> dict[str, Any]:
    _check(plan)
    spec: dict[str, Any] = {
        "network": {"enableDNSHostnames": True, "publishNotReadyAddresses": True},
        "replicatedJobs": [_head(plan), _workers(plan)],
    }
    if plan.program:
        spec["replicatedJobs"].append(_program(plan))
        spec["successPolicy"] = {"operator": "All", "targetReplicatedJobs": ["program"]}
    return {
        "apiVersion": "jobset.x-k8s.io/v1alpha2",
        "kind": "JobSet",
        "metadata": {"name": plan.name},
        "spec": spec,
    }


def _check(plan: JobSetPlan) -> None:
    check_slices(plan.workers, plan.slices)
    # A pod's name is NAME-JOB-0-INDEX-xxxxx, and has to be a DNS label.
    pods = [f"worker-0-{plan.workers - 1}", "program-0-0" * bool(plan.program)]
    if any(len(f"{plan.name}-{pod}-xxxxx") > 63 for pod in pods):
        raise SetupError(f"--name {plan.name!r} is too long for its pods' names. Shorten it.")
    paths = collections.Counter([_SHARED_MEMORY, *(path for _, path in plan.volume)])
    if repeated := [path for path, count in paths.items() if count > 1]:
        raise SetupError(f"Two volumes would be at {repeated[0]}. Give --volume another path.")
    for name in {config.TOKEN, config.TARGET} & dict(plan.env).keys():
        raise SetupError(f"--env cannot set {name}, as the manifest does. Leave it out.")


def _head(plan: JobSetPlan) -> dict[str, Any]:
    command = ["pathways", "serve", "--listen", f"0.0.0.0:{_PORT}", "--tls-from-token", plan.host]
    command += ["--workers", str(plan.workers), "--slices", str(plan.slices), *_JSON_LOGS]
    container = _container(plan, "head", [*command, *plan.serve_flags], plan.head_resource) | {
        "ports": [{"name": "grpc", "containerPort": _PORT}],
        "readinessProbe": {  # Kubernetes' own gRPC probe has no TLS.
            "exec": {"command": ["pathways", "status", f"grpcs://localhost:{_PORT}", "--ready"]},
            "timeoutSeconds": _PROBE_SECONDS,
        },
        "livenessProbe": {"tcpSocket": {"port": _PORT}, "initialDelaySeconds": 30},
    }
    grace = {"terminationGracePeriodSeconds": math.ceil(plan.drain_seconds) + _EXIT_SECONDS}
    return _job(1, _pod(plan, container) | grace)


def _workers(plan: JobSetPlan) -> dict[str, Any]:
    """They need no probe: the head watches them, and one that it gives up exits."""
    command = ["pathways", "worker", "--head", plan.target, *_JSON_LOGS, *plan.worker_flags]
    pod = _pod(plan, _container(plan, "worker", command, plan.resource))
    if plan.node_selector:
        pod["nodeSelector"] = dict(plan.node_selector)
    if plan.tolerate:
        pod["tolerations"] = [{"key": key, "operator": "Exists"} for key in plan.tolerate]
    return _job(plan.workers, pod)


def _program(plan: JobSetPlan) -> dict[str, Any]:
    defaults = {
        "JAX_PLATFORMS": "proxy",
        config.TARGET: plan.target,
        config.CONNECTION_TIMEOUT: str(_SCHEDULING_SECONDS),
    }
    container = _container(plan, "program", plan.program, plan.head_resource, defaults)
    return _job(1, _pod(plan, container) | {"restartPolicy": "Never"}, restarts=0)


def _job(count: int, pod: dict[str, Any], restarts: int = _RESTARTS) -> dict[str, Any]:
    spec = {
        "completionMode": "Indexed",  # A worker's rank is its JOB_COMPLETION_INDEX.
        "completions": count,
        "parallelism": count,
        "backoffLimit": restarts,
        "template": {"spec": pod},
    }
    return {"name": pod["containers"][0]["name"], "replicas": 1, "template": {"spec": spec}}


def _pod(plan: JobSetPlan, container: dict[str, Any]) -> dict[str, Any]:
    volumes: list[dict[str, Any]] = [{"name": "shm", "emptyDir": {"medium": "Memory"}}]
    for claim, name in _volume_names(plan).items():
        volumes.append({"name": name, "persistentVolumeClaim": {"claimName": claim}})
    pod: dict[str, Any] = {
        "restartPolicy": "OnFailure",
        "containers": [container],
        "volumes": volumes,
    }
    if plan.user:
        pod["securityContext"] = {
            "runAsNonRoot": True,
            **dict.fromkeys(("runAsUser", "runAsGroup", "fsGroup"), plan.user),
            "fsGroupChangePolicy": "OnRootMismatch",  # Or each start would walk every checkpoint.
            "seccompProfile": {"type": "RuntimeDefault"},
        }
    return pod


def _container(
    plan: JobSetPlan,
    name: str,
    command: Sequence[str],
    resources: Pairs,
    variables: Mapping[str, str] | None = None,
) -> dict[str, Any]:
    token = {"secretKeyRef": {"name": plan.secret, "key": "token"}}
    environment: list[dict[str, Any]] = [{"name": config.TOKEN, "valueFrom": token}]
    for key, value in {**(variables or {}), **dict(plan.env)}.items():
        environment.append({"name": key, "value": _literal(value)})
    mounts = [{"name": "shm", "mountPath": _SHARED_MEMORY}]
    mounts += [{"name": _volume_names(plan)[claim], "mountPath": at} for claim, at in plan.volume]
    limits = dict(resources)
    container = {
        "name": name,
        "image": plan.image,
        "command": list(map(_literal, command)),
        "env": environment,
        "resources": {"limits": limits, "requests": _REQUESTS | limits},
        "volumeMounts": mounts,
    }
    if plan.user:
        container["securityContext"] = {
            "allowPrivilegeEscalation": False,
            "capabilities": {"drop": ["ALL"]},
        }
    return container


def _volume_names(plan: JobSetPlan) -> dict[str, str]:
    """One volume for each claim, as a pod that lists a claim twice never starts."""
    return {claim: f"volume-{index}" for index, claim in enumerate(dict(plan.volume))}


def _literal(text: str) -> str:
    """Kubernetes would expand $(NAME), and turn $$ into $."""
    return text.replace("$", "$$")
