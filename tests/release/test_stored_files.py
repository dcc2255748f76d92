"""What release 9e7e2ce stored still opens."""

import json
import pathlib
import shutil
import subprocess

import pytest
from processes import REPOSITORY

import pathways_plugin

pytestmark = pytest.mark.slow

RELEASE = "9e7e2ce"
# Python imports this in every process, workers and forwarders included. A process that is about to
# load the wrong version ends at once.
SITECUSTOMIZE = """
import importlib.machinery, os, sys
class Check:
    def find_spec(name, path=None, target=None):
        if name.partition(".")[0] == "pathways_plugin" or name == "jax_plugins.pathways":
            spec = importlib.machinery.PathFinder.find_spec(name, path)
            if spec and not spec.origin.startswith({root!r}):
                print("wrong version:", spec.origin, file=sys.stderr)
                os._exit(1)
sys.meta_path.insert(0, Check)
CHECKED_ROOT = {root!r}
"""
IS_CHECKED = "import sitecustomize; assert sitecustomize.CHECKED_ROOT == {root!r}\n"


class Version:
    """Starts processes that import the packages under `root`, and no other version of them."""

    def __init__(self, root, site):
        (site / "sitecustomize.py").write_text(SITECUSTOMIZE.format(root=f"{root}/"))
        self._check = IS_CHECKED.format(root=f"{root}/")
        self._path = f"{site}:{root}"

    def server(self, launch, *flags, **variables):
        return launch.server(*flags, setup=self._check, PYTHONPATH=self._path, **variables)

    def program(self, launch, code, **settings):
        return launch.program(self._check + code, PYTHONPATH=self._path, **settings)


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    root = tmp_path_factory.mktemp("released")
    archive = ["git", "-C", REPOSITORY, "archive", RELEASE, "pathways_plugin", "jax_plugins"]
    if not shutil.which("git") or (tar := subprocess.run(archive, capture_output=True)).returncode:
        pytest.skip(f"needs git, and a clone whose history has {RELEASE}")
    subprocess.run(["tar", "-x", "-C", root], input=tar.stdout, check=True)
    return Version(root, tmp_path_factory.mktemp("site"))


@pytest.fixture(scope="module")
def current(tmp_path_factory):
    root = pathlib.Path(pathways_plugin.__file__).parent.parent
    return Version(root, tmp_path_factory.mktemp("site"))


SAVE_OR_RESTORE = """
import orbax.checkpoint as ocp
path, state = os.path.abspath("checkpoint"), {"x": sharded(np.arange(8.0))}
with ocp.StandardCheckpointer() as checkpointer:
    if os.path.exists(path):
        state = checkpointer.restore(path, {"x": sharded(np.zeros(8))})
    else:
        checkpointer.save(path, state)
print(state["x"].tolist())
"""
COMPILE = "print(jax.jit(lambda x: x + 1)(np.int32(41))); input()"


def test_the_releases_checkpoint_opens_and_its_compile_cache_does_no_harm(
    launch, tmp_path, released, current
):
    compilations = []
    for version in (released, current):
        server = version.server(launch, "--cpu-devices", 2, "--cache-dir", tmp_path / "cache")
        program = version.program(
            launch, COMPILE + SAVE_OR_RESTORE, target=server.target, ENABLE_PATHWAYS_PERSISTENCE=1
        )
        assert program.read_line() == "42"
        compilations.append(server.status()["compilations"])
        program.resume()
        assert json.loads(program.succeeds().stdout) == list(range(8))
        assert (tmp_path / "checkpoint/ocdbt.process_worker0").is_dir()
    assert compilations == [{"hits": 0, "misses": 1}] * 2


def test_the_releases_state_folder_is_used(launch, released, current):
    certificates = []
    for version in (released, current):
        server = version.server(launch, "--tls-self-signed", "localhost")
        certificates.append(pathlib.Path(server.found.certificate_file).read_text())
    assert certificates[0] == certificates[1]
    # Nothing but the state folder gives it the token and the certificate.
    program = current.program(launch, "print(jnp.add(20, 22))", target=server.target)
    assert program.succeeds().stdout == "42\n"
