"""Release 9e7e2ce and this code work together, and what that release stored is still used."""

import json
import pathlib
import shlex
import shutil
import subprocess
import sys

import pytest
import sshd
from processes import PATHWAYS, REPOSITORY, free_port, is_gone, wait_until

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
        """Always under one name, because that is part of the key of each compiled program."""
        return launch.program(self._check + code, "main", PYTHONPATH=self._path, **settings)

    @property
    def ssh_command(self):
        return shlex.join(["env", f"PYTHONPATH={self._path}", "CUDA_VISIBLE_DEVICES=", *PATHWAYS])

    def pathways(self, launch, *arguments, **variables):
        main = f"{self._check}import pathways_plugin.__main__"
        command = launch.command(
            sys.executable, "-P", "-c", main, *arguments, PYTHONPATH=self._path, **variables
        )
        return command.succeeds().stdout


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


# It uses only the public interface, so that it runs on both versions.
EVERY_FEATURE = """
import orbax.checkpoint as ocp
from jax.experimental.colocated_python import colocated_python
double = jax.jit(lambda x: x * 2)
assert int(double(sharded(np.arange(8))).sum()) == 56

# Small uploads take jaxlib's way at first, and go inline once they repeat.
assert [int(double(np.int32(i))) for i in range(40)] == list(range(0, 80, 2))
# 128 KiB take jaxlib's way, 4 MiB shared memory, and 32 MiB are streamed if the server is a head.
for size in (2**15, 2**20, 2**23):
    values = np.arange(size, dtype=np.int32)
    whole, split = double(jax.device_put(values)), double(sharded(values))
    assert np.array_equal(np.asarray(whole), values * 2), size  # Our download.
    assert np.array_equal(jax.device_get(split), values * 2), size  # jaxlib's.

x = jnp.arange(3)
assert jax.jit(lambda x: jax.pure_callback(np.negative, x, x))(x).tolist() == [0, -1, -2]
pid = colocated_python(lambda x: jnp.full_like(x, os.getpid()))(x).tolist()[0]

state = {"x": sharded(np.arange(8.0))}
with ocp.StandardCheckpointer() as checkpointer:
    checkpointer.save(os.path.abspath("checkpoint"), state)
    checkpointer.wait_until_finished()
    restored = checkpointer.restore(os.path.abspath("checkpoint"), state)
assert restored["x"].tolist() == list(range(8))

with jax.profiler.trace("trace"):
    double(x).block_until_ready()
print(pid); input()
print(double(x))
"""


def traced_processes(folder):
    return sorted(path.name.split("-")[0] for path in folder.rglob("*.xplane.pb"))


@pytest.mark.parametrize("workers", [1, 2], ids=["one machine", "cluster"])
@pytest.mark.parametrize("old_side", ["client", "server"])
def test_every_feature(launch, tmp_path, released, current, old_side, workers):
    client, host = (released, current) if old_side == "client" else (current, released)
    shape = ["--local-workers", 2] if workers == 2 else ["--cpu-devices", 2]
    server = host.server(launch, *shape, "--allow-python")
    program = client.program(
        launch, EVERY_FEATURE, target=server.target, ENABLE_PATHWAYS_PERSISTENCE=1
    )
    assert int(program.read_line()) in [server.pid, *(child.pid for child in server.children())]
    assert "pass through the client" not in program.stderr
    assert (tmp_path / "checkpoint/ocdbt.process_worker0").is_dir()
    names = [f"worker{rank}" for rank in range(workers)]
    assert traced_processes(tmp_path / "trace") == ["client", *names]

    client.pathways(launch, "profile", server.target, "--seconds", 0.1, "--out", "outside")
    assert traced_processes(tmp_path / "outside") == names
    status = json.loads(client.pathways(launch, "status", server.target, "--json"))
    assert [worker["state"] for worker in status["workers"]] == ["ready"] * workers
    (session,) = status["sessions"]
    assert session["program"] in client.pathways(launch, "status", server.target)
    client.pathways(launch, "kill", server.target, session["number"])
    program.resume()
    assert "ended with `pathways kill`" in program.fails().stderr


@pytest.mark.skipif(not sshd.SSHD, reason="needs the program sshd")
@pytest.mark.parametrize("old_side", ["client", "server"])
def test_over_ssh(launch, tmp_path, released, current, old_side):
    client, host = (released, current) if old_side == "client" else (current, released)
    box = sshd.start(launch, tmp_path)
    settings = {**box.client, "PATHWAYS_SSH_COMMAND": host.ssh_command}
    program = client.program(launch, "print(jnp.add(20, 22)); input()", **settings)
    assert program.read_line() == "42"
    everyone = [*program.children(), *box.children()]
    program.resume()
    assert ("is an older release" in program.succeeds().stderr) == (old_side == "server")
    wait_until(lambda: all(map(is_gone, everyone)))


def test_the_releases_client_works_with_a_users_token(launch, released, current):
    server = current.server(launch, "--cpu-devices", 2, "--allow-python")
    token = current.pathways(launch, "token", "add", "ann", server.target).strip()
    settings = {"PATHWAYS_TOKEN": token, "ENABLE_PATHWAYS_PERSISTENCE": 1}
    program = released.program(launch, EVERY_FEATURE, target=server.target, **settings)
    program.read_line()
    assert [session["user"] for session in server.status()["sessions"]] == ["ann"]
    current.pathways(launch, "token", "revoke", "ann", server.target)
    wait_until(lambda: not server.status()["sessions"])
    program.resume()
    assert "The token of 'ann' was revoked" in program.fails().stderr


def test_a_client_waits_while_the_releases_server_is_upgraded(launch, released, current):
    listen, code = f"127.0.0.1:{free_port()}", "print(jnp.add(20, 22)); input()"
    old = released.server(launch, "--drain-seconds", 200, listen=listen)
    assert "has no tokens for users" in launch.pathways("token", "list", listen).fails().stderr
    holder = released.program(launch, code, target=listen)
    holder.read_line()
    old.popen.terminate()
    wait_until(lambda: "Waiting up to" in old.stderr)
    waiting = current.program(launch, code, target=listen)
    wait_until(lambda: "is shutting down; waiting" in waiting.stderr)
    holder.resume()
    old.succeeds()
    current.server(launch, listen=listen)
    assert waiting.read_line() == "42"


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


def test_the_releases_compile_cache_and_checkpoint_are_used(launch, tmp_path, released, current):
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
    assert compilations == [{"hits": 0, "misses": 1}, {"hits": 1, "misses": 0}]


def test_the_releases_state_folder_is_used(launch, released, current):
    """The client is always current: the release's cannot use TLS on conda's Python."""
    certificates = []
    for version in (released, current):
        server = version.server(launch, "--tls-self-signed", "localhost")
        certificates.append(pathlib.Path(server.found.certificate_file).read_text())
        # Nothing but the state folder gives it the token and the certificate.
        program = current.program(launch, "print(jnp.add(20, 22))", target=server.target)
        assert program.succeeds().stdout == "42\n"
    assert certificates[0] == certificates[1]
