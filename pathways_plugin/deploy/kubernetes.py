"""`pathways kubernetes`: a JobSet, as JSON, which kubectl takes as it does YAML."""

import argparse
import json
import sys
from typing import Any

from pathways_plugin.cluster.head.membership import check_slices
from pathways_plugin.common import config
from pathways_plugin.common.errors import SetupError

_PORT = 29000
_RESTARTS = 10**6  # A Job counts its containers' restarts against its limit.


def run(flags: argparse.Namespace) -> None:
    check_slices(flags.workers, flags.slices)
    name, secret = flags.name, f"{flags.name}-token"
    # A pod's name is NAME-worker-0-RANK-xxxxx, and has to be a DNS label.
    if len(f"{name}-worker-0-{flags.workers - 1}-xxxxx") > 63:
        raise SetupError(f"--name {name!r} is too long for its pods' names. Shorten it.")
    target = f"{name}-head-0-0.{name}:{_PORT}"
    serve = ["serve", "--listen", f"0.0.0.0:{_PORT}", "--insecure"]
    serve += ["--workers", str(flags.workers), "--slices", str(flags.slices)]
    head = {
        "ports": [{"name": "grpc", "containerPort": _PORT}],
        "readinessProbe": {"grpc": {"port": _PORT}},  # Once the workers have joined.
        "livenessProbe": {"tcpSocket": {"port": _PORT}, "initialDelaySeconds": 30},
    }
    # A worker needs no probe: the head watches it, and it exits when it is given up.
    worker = {"resources": {"limits": dict(flags.resource)}}
    jobs = [
        _job("head", 1, flags.image, secret, serve, head),
        _job("worker", flags.workers, flags.image, secret, ["worker", "--head", target], worker),
    ]
    network = {"enableDNSHostnames": True, "publishNotReadyAddresses": True}
    manifest = {
        "apiVersion": "jobset.x-k8s.io/v1alpha2",
        "kind": "JobSet",
        "metadata": {"name": name},
        "spec": {"network": network, "replicatedJobs": jobs},
    }
    print(json.dumps(manifest, indent=2))
    print(
        f"Make its token first:\n  openssl rand -hex 24 | kubectl create secret generic {secret} "
        f"--from-file=token=/dev/stdin\nPods then use {config.TARGET}={target}, with that token in "
        f"{config.TOKEN}.",
        file=sys.stderr,
    )


def _job(
    name: str, count: int, image: str, secret: str, arguments: list[str], more: dict[str, Any]
) -> dict[str, Any]:
    token = {"name": config.TOKEN, "valueFrom": {"secretKeyRef": {"name": secret, "key": "token"}}}
    container = {
        "name": name,
        "image": image,
        "command": ["pathways", *arguments, "--log-format", "json"],
        "env": [token],
        **more,
    }
    spec = {
        "completionMode": "Indexed",  # A worker's rank is its JOB_COMPLETION_INDEX.
        "completions": count,
        "parallelism": count,
        "backoffLimit": _RESTARTS,
        "template": {"spec": {"restartPolicy": "OnFailure", "containers": [container]}},
    }
    return {"name": name, "replicas": 1, "template": {"spec": spec}}
