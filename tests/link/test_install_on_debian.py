"""The README's ssh command on a bare host. This one test downloads from the package index."""

import pathlib
import shutil
import sys

import pytest
import python_archive
from processes import TRAIN
from sshd import OWN_ACCOUNTS

MAIN = "import pathways_plugin.__main__"
# The user, the home and the want of pip exist only in sshd's mount namespace.
BARE_HOST = f"""
set -e
for folder in /home /usr/local/bin /usr/lib/python3/dist-packages /usr/lib/python3.*/ensurepip; do
  [ ! -d $folder ] || mount -t tmpfs -o mode=755 none $folder
done
install -d -o 4321 /home/ann
install -m 644 user_key.pub /home/key
install -m 644 python.tar.gz pythons.json /home
(cat /etc/passwd; echo "ann-of-pathways:*:4321:4321::/home/ann:$0") > passwd
{OWN_ACCOUNTS}
exec "$@"
"""


@pytest.mark.slow
@pytest.mark.any_server
@pytest.mark.timeout(400)
def test_the_example_trains_on_a_host_with_only_python(launch, start_sshd, tmp_path):
    if not (shutil.which("tcsh") and pathlib.Path("/etc/debian_version").exists()):
        pytest.skip("needs Debian and tcsh")
    if launch.command("unshare", "-m", "true").wait():
        pytest.skip("needs root, for a mount namespace")
    under = ["unshare", "-m", "sh", "-c", BARE_HOST, shutil.which("tcsh")]
    python_archive.write(tmp_path, seen_at=pathlib.Path("/home"))
    options = ["DisableForwarding=yes", "AuthorizedKeysFile=/home/key"]
    usual = dict.fromkeys(["HOME", "PATH", "TMPDIR"])
    pythons = {"UV_PYTHON_DOWNLOADS_JSON_URL": "/home/pythons.json"}
    sshd = start_sshd("127.0.0.1", under, *options, **usual, **pythons)

    def run(*arguments):
        target = {"JAX_PLATFORMS": "proxy", "JAX_BACKEND_TARGET": "ssh://ann-of-pathways@GpuBox"}
        return launch.command(sys.executable, *arguments, PATH=sshd.client["PATH"], **target)

    first = run(TRAIN, "--epochs", 1).succeeds()
    assert "accuracy" in first.stdout
    assert "fetching uv" in first.stderr and "/home/ann/.cache/pathways/" in first.stderr
    has_ours = pathlib.Path(f"/usr/bin/python3.{sys.version_info.minor}").exists()
    assert ("downloading cpython" in first.stderr, "using Python" in first.stderr) == (
        not has_ours,
        False,
    )

    second = run("-c", "import jax; print(jax.numpy.arange(4).sum()); input()")
    assert (second.read_line(), "install" in second.stderr) == ("6", False)
    lock = "flock -n -E 7 .cache/pathways/environments/*/ready echo free"
    assert (
        launch.command("ssh", "ann-of-pathways@GpuBox", lock, PATH=sshd.client["PATH"]).wait() == 7
    )
    second.resume()
    second.succeeds()

    # A run there gets the examples' own packages from the index, and keeps its checkpoint there.
    shutil.copytree(TRAIN.parent, tmp_path / "project")
    command = "python", "train.py", "--epochs", 1, "--checkpoints", "pathways://out"
    there = run("-c", f"import os; os.chdir('project'); {MAIN}", "run", "--", *command).succeeds()
    assert (there.stdout, "installing the project's" in there.stderr) == (first.stdout, True)
    assert "Copied" in run("-c", MAIN, "cp", "pathways://out/1", "back").succeeds().stdout
