import json

import kubernetes_validate
import pytest

from pathways_plugin.cli.main import _parser


def test_the_jobs_of_the_manifest_are_valid(launch):
    flags = "--image registry.example/pw:1 --workers 4 --slices 2 --resource nvidia.com/gpu=8"
    manifest = json.loads(launch.pathways("kubernetes", *flags.split()).succeeds().stdout)
    for job in manifest["spec"]["replicatedJobs"]:
        whole = {
            "apiVersion": "batch/v1",
            "kind": "Job",
            "metadata": {"name": "x"},
            **job["template"],
        }
        kubernetes_validate.validate(whole, kubernetes_validate.latest_version(), strict=True)
        (container,) = whole["spec"]["template"]["spec"]["containers"]
        assert _parser().parse_args(container["command"][1:]).command in ("serve", "worker")
        assert "secretKeyRef" in container["env"][0]["valueFrom"]
    assert container["resources"] == {"limits": {"nvidia.com/gpu": "8"}}


@pytest.mark.parametrize(
    "flags", ["--slices 3", "--name Big", "--name " + "x" * 60, "--resource gpu"]
)
def test_a_bad_manifest_is_not_printed(launch, flags):
    command = launch.pathways("kubernetes", "--image", "x", "--workers", 4, *flags.split()).fails()
    assert (command.stdout, "Traceback" in command.stderr) == ("", False)
