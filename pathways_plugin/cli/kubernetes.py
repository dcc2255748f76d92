"""`pathways kubernetes`: prints a JobSet as JSON, which kubectl takes as it does YAML."""

import argparse
import dataclasses
import json
import sys

from pathways_plugin.cli import scheduler_flags
from pathways_plugin.common import config
from pathways_plugin.deploy import kubernetes


def run(flags: argparse.Namespace) -> None:
    flags.drain_seconds = scheduler_flags.check_passed_on(flags).drain_seconds
    fields = dataclasses.fields(kubernetes.JobSetPlan)
    plan = kubernetes.JobSetPlan(**{field.name: getattr(flags, field.name) for field in fields})
    print(json.dumps(kubernetes.jobset(plan), indent=2))
    print(
        "Make its token first:\n  openssl rand -hex 24 | kubectl create secret generic "
        f"{plan.secret} --from-file=token=/dev/stdin\nPods then use {config.TARGET}={plan.target}, "
        f"with that token in {config.TOKEN}.",
        file=sys.stderr,
    )
