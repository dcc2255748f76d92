import atexit
import contextlib
import functools
import signal

import hypothesis
import jax
import lab
import network as networks
import processes
import pytest
import sshd
from box import Box
from peer import Peer

from pathways_plugin.runtime.cache import ProgramCache
from pathways_plugin.runtime.machine import Machine
from pathways_plugin.server.allotment import SingleProcess
from pathways_plugin.server.limits import Limits
from pathways_plugin.server.session import Server

DEVICES = 4
SLOW_TEST_SECONDS = 300  # CI runs three at once, and each is several processes.
COUNT_BYTES = """
    import sys
    from pathways_plugin.rpc.connection import Connection
    def on_data(self, event, original=Connection._on_data):
        sys.stderr.write(f"received {len(event.data)}\\n" * (len(event.data) > 999))
        original(self, event)
    Connection._on_data = on_data
"""

# A background job ignores Ctrl-C, and nohup SIGHUP. The programs that we start would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    phases=[hypothesis.Phase.generate],  # Shrinking through a server takes minutes.
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--cluster", action="store_true", help="make the shared server two workers")


@pytest.fixture(scope="session", autouse=True)
def private_state(tmp_path_factory):
    """Servers keep their tokens there, for clients to find, and their caches and users' folders."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("XDG_DATA_HOME", str(tmp_path_factory.mktemp("data")))
        patch.delenv("PATHWAYS_TOKEN", raising=False)
        yield


@pytest.fixture(autouse=True)
def patience(request, monkeypatch):
    """A wait for a process may use most of its test's limit. Ending first, it says more."""
    if limit := request.node.get_closest_marker("timeout"):
        monkeypatch.setattr(processes, "PATIENCE_SECONDS", 0.75 * limit.args[0])


@pytest.fixture
def launch(tmp_path):
    with contextlib.closing(processes.Launcher(tmp_path)) as launcher:
        yield launcher


@pytest.fixture
def network(launch):
    if not networks.is_available():
        pytest.skip("needs root, iproute2 and /dev/net/tun")
    return networks.Network(launch)


@pytest.fixture
def start_sshd(launch, tmp_path):
    if not sshd.SSHD:
        pytest.skip("needs the program sshd")
    return functools.partial(sshd.start, launch, tmp_path)


@pytest.fixture(scope="session")
def server(tmp_path_factory, pytestconfig):
    """One that many tests share, so nothing may kill it or count on having it alone."""
    shape = ["--cpu-devices", DEVICES]
    if pytestconfig.getoption("cluster"):
        shape = ["--cpu-devices", DEVICES // 2, "--local-workers", 2]
    launcher = processes.Launcher(tmp_path_factory.mktemp("server"))
    # The client of `remote` stays connected until this process exits, and jaxlib prints a stack
    # trace if its server goes first. This handler is older than the client's, so it runs later.
    atexit.register(launcher.close)
    return launcher.server("--platform", "cpu", *shape, "--allow-python")


@pytest.fixture(scope="session")
def shared_launch(tmp_path_factory):
    """Like `launch`, for processes that last until the end of the run."""
    with contextlib.closing(processes.Launcher(tmp_path_factory.mktemp("shared"))) as launcher:
        yield launcher


@pytest.fixture(scope="session")
def reused_server(shared_launch):
    """Ask for `vacant_server` instead."""
    return shared_launch.server("--cpu-devices", 2, "--metrics-port", 0)


@pytest.fixture
def vacant_server(reused_server):
    """Two devices, and no session but the test's own. The test must leave no program running."""
    processes.wait_until(lambda: not reused_server.status()["sessions"])
    return reused_server


@pytest.fixture(scope="session")
def gpu_like_server(shared_launch, tmp_path_factory):
    """The default server, with two imitation GPUs. Many tests share it."""
    gpus = processes.imitation_gpus(tmp_path_factory.mktemp("gpus") / "kinds", "G G")
    return shared_launch.server("--allow-python", **gpus)


@pytest.fixture(scope="session")
def remote(server):
    """The shared server's devices, which are this process's default ones."""
    jax.config.update("jax_platforms", "proxy,cpu")
    jax.config.update("jax_backend_target", server.target)
    jax.config.update("jax_num_cpu_devices", DEVICES)
    devices = jax.devices()
    assert devices[0].client.runtime_type == "proxy/pathways"
    yield devices
    jax.effects_barrier()
    jax.clear_caches()  # While the server can still hear of it.


@pytest.fixture(scope="session")
def local(remote):
    """Plain JAX's devices in this process: the oracle."""
    devices = jax.devices("cpu")
    assert not devices[0].client.runtime_type.startswith("proxy")
    return devices


@pytest.fixture(scope="session")
def cluster(shared_launch):
    """Two slices, each one worker with two devices. Many tests share it."""
    shape = "--local-workers", 2, "--slices", 2, "--cpu-devices", 2
    return shared_launch.server(*shape, "--allow-python", setup=COUNT_BYTES)


@pytest.fixture(scope="session")
def lab_server(shared_launch, tmp_path_factory):
    """It takes runs, and has a home of its own. Its index of packages is the folder `index`."""
    folder = tmp_path_factory.mktemp("lab")
    (index := folder / "index").mkdir()
    pip = {"PIP_CONFIG_FILE": "/dev/null", "PIP_NO_INDEX": 1, "PIP_FIND_LINKS": index}
    flags = "--allow-python", "--cpu-devices", 2
    server = lab.start(
        shared_launch, folder, *flags, **pip, XLA_FLAGS="--xla_cpu_enable_fast_math=false"
    )
    server.index = index
    return server


@pytest.fixture
def laptop(launch, lab_server, tmp_path):
    return lab.Laptop(launch, lab_server, tmp_path)


@pytest.fixture
def box(launch, tmp_path):
    if not (networks.is_available() and sshd.SSHD):
        pytest.skip("needs sshd, root, iproute2 and /dev/net/tun")
    return Box(launch, tmp_path)


@pytest.fixture(scope="session")
def plain_training(shared_launch):
    """What examples/train.py prints on plain JAX, with as many devices as `server` has."""
    settings = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": DEVICES}
    return shared_launch.script(processes.TRAIN, **settings).succeeds().stdout


@pytest.fixture(scope="session")
def machine(local):
    return Machine(local[0].client, ProgramCache(2**26))


@pytest.fixture
def connect(machine):
    peers = []

    def connect(on=machine, **limits):
        peers.append(Peer(Server(SingleProcess(on), Limits(**limits))))
        return peers[-1]

    yield connect
    for peer in peers:
        if not peer.session.closed:
            peer.session.close()


@pytest.fixture
def peer(connect):
    return connect()


def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("slow") and not item.get_closest_marker("timeout"):
            item.add_marker(pytest.mark.timeout(SLOW_TEST_SECONDS))
    if config.getoption("cluster"):
        items[:] = [
            item
            for item in items
            if "server" in item.fixturenames and not item.get_closest_marker("any_server")
        ]
