"""Installing on a host that is a shell with a home and a path of its own, and a tiny index."""

import concurrent.futures
import contextlib
import functools
import hashlib
import http.server
import importlib.metadata
import io
import os
import pathlib
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
import zipfile

import psutil
import pytest
from processes import REPOSITORY, free_port, is_gone, wait_until

from pathways_plugin.common.errors import SetupError
from pathways_plugin.link import install
from pathways_plugin.link.install import package
from pathways_plugin.link.install.host import console, get_pip, survey
from pathways_plugin.protocol import extensions

pytestmark = [pytest.mark.any_server, pytest.mark.any_jax]

JAX = importlib.metadata.version("jax")
PYTHON = os.path.realpath(sys.executable)
# In place of the real command, which would need real dependencies. It copies input to output.
MAIN = b"""
import os, sys
def main():
    print(sys.argv[1:], flush=True)
    while data := os.read(0, 99): os.write(1, data)
"""


def tiny_wheel(name, version):
    info = f"{name}-{version}.dist-info"
    with zipfile.ZipFile(data := io.BytesIO(), "w") as wheel:
        metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
        extras = "".join(f"Provides-Extra: {extra}\n" for extra in ("cpu", "cuda12", "cuda13"))
        needs = 'Requires-Dist: cuda; extra == "cuda13"\n' * (name == "jax")
        wheel.writestr(f"{info}/METADATA", metadata + extras + needs)
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr(f"{info}/RECORD", "")
        wheel.writestr(f"{name}.py", "#" * 2**21 * (name == "jaxlib"))
    return data.getvalue()


class Index(http.server.SimpleHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append((self.path, self.headers["Authorization"]))
        self.server.open.wait(60)
        with contextlib.suppress(ConnectionError):
            super().do_GET()

    def log_message(self, *arguments):
        pass


@pytest.fixture
def index(tmp_path):
    """Has the client's release of each dependency, and a later one. It answers while `open`."""
    pins = [line.replace("<", "=").split("==") for line in describe()["requirements"]]
    for name, release in [*pins, ("cuda", "1"), ("pathways-plugin", "1")]:
        (folder := tmp_path / "index" / name).mkdir(parents=True)
        for version in (release, "999"):
            module = name.replace("-", "_")
            (folder / f"{module}-{version}-py3-none-any.whl").write_bytes(
                tiny_wheel(module, version)
            )
    handler = functools.partial(Index, directory=tmp_path / "index")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.asked, server.open = [], threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.open.set()
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.open.set()
        server.shutdown()


@functools.cache
def describe():
    return package.describe(package.files())


class Login:
    """What ssh would do with REMOTE_COMMAND, with `prepare` under way on the other end."""

    def __init__(self, host, shell, before, under, arguments, timeout):
        self.stream, far = socket.socketpair()
        self._log = host.home.parent / f"log{len(host.logins)}"
        with far, self._log.open("w") as log:
            self.process = subprocess.Popen(
                [*under, shell, "-c", before + install.REMOTE_COMMAND],
                stdin=far,
                stdout=far,
                stderr=log,
                env=host.variables,
                cwd=host.home,
            )
        self.future = host.pool.submit(install.prepare, self.stream, arguments, timeout)

    @property
    def said(self):
        return self._log.read_text()

    def command(self):
        return self.future.result(90)

    def refusal(self):
        with pytest.raises(SetupError) as caught:
            self.command()
        assert (self.process.wait(30), "Traceback" in self.said) == (1, False)
        return str(caught.value)

    def output(self, data=b""):
        self.command()
        self.stream.sendall(data)
        self.stream.shutdown(socket.SHUT_WR)
        self.stream.settimeout(30)
        with self.stream.makefile() as file:
            return file.read()

    def close(self):
        self.stream.shutdown(socket.SHUT_RDWR)
        try:
            self.process.wait(30)
        finally:
            self.process.kill()
            self.stream.close()


class Host:
    def __init__(self, folder, pool):
        self.home, self.pool, self.logins = folder / "my home", pool, []
        self.bin, self.cache = self.home / "bin", self.home / ".cache/pathways/environments"
        self.bin.mkdir(parents=True)
        (self.bin / "python3").symlink_to(PYTHON)
        self.variables = {"HOME": self.home, "PATH": self.bin, "PIP_CONFIG_FILE": os.devnull}

    def login(self, *arguments, shell="/bin/sh", before="", under=(), timeout=30):
        self.logins.append(Login(self, shell, before, under, arguments, timeout))
        return self.logins[-1]

    def program(self, name, text):
        (self.bin / name).write_text(text)
        (self.bin / name).chmod(0o755)

    def has_pathways(self, jax, folder="venv", protocol=f"PROTOCOL = {extensions.PROTOCOL}"):
        """One whose first lines are those that pip writes."""
        venv = self.home.parent / folder
        subprocess.run([PYTHON, "-m", "venv", "--without-pip", venv], check=True)
        (site,) = venv.glob("lib/*/site-packages")
        zipfile.ZipFile(io.BytesIO(tiny_wheel("jax", jax))).extractall(site)
        (site / "pathways_plugin/protocol").mkdir(parents=True)
        (site / "pathways_plugin/__init__.py").write_bytes(MAIN)
        (site / "pathways_plugin/protocol/extensions.py").write_text(protocol)
        start = f"""/bin/sh\n'''exec' "{venv}/bin/python" "$0" "$@"\n' '''"""
        start = start if " " in folder else f"{venv}/bin/python"
        self.program("pathways", f"#!{start}\nimport pathways_plugin; pathways_plugin.main()")

    def environments(self):
        return sorted(path.name for path in self.cache.glob("jax-*"))


@pytest.fixture
def host(tmp_path, index, monkeypatch):
    for name in ("PATHWAYS_SSH_INSTALL", "PATHWAYS_SSH_COMMAND"):
        monkeypatch.delenv(name, raising=False)
    small = {name: data for name, data in package.files().items() if ".dist-info/" in name}
    small |= {"pathways_plugin/cli/main.py": MAIN, "pathways_plugin/cli/serve.py": b""}
    monkeypatch.setattr(package, "files", small.copy)
    with concurrent.futures.ThreadPoolExecutor() as pool, contextlib.ExitStack() as stack:
        host = Host(tmp_path, pool)
        host.variables["PIP_INDEX_URL"], host.files = index.url, small
        yield host
        for login in host.logins:
            stack.callback(login.close)


def needs(program):
    return shutil.which(program) or pytest.skip(f"needs the program {program}")


def test_two_runs_at_once_install_once_and_a_third_needs_no_index(host, index):
    host.program("nvidia-smi", "#!/bin/sh\necho 580.65.06, 9.0")
    index.open.clear()
    first = host.login("a b", "$HOME's")
    wait_until(lambda: index.asked)
    second = host.login()
    wait_until(lambda: "waiting for another run" in second.said)
    index.open.set()
    assert first.command() == second.command()
    assert first.output(b"mine") == """['a b', "$HOME's"]\nmine"""

    (name,) = host.environments()
    assert f"jax[cuda13]=={JAX} for Python" in first.said and str(host.cache / name) in first.said
    assert "downloading jaxlib-" in first.said and "installing this" not in second.said
    assert all(line.startswith("pathways: ") for line in first.said.splitlines())
    installed = {path.stem for path in host.cache.glob("*/lib/*/site-packages/*.dist-info")}
    orbax = importlib.metadata.version("orbax-checkpoint")
    assert {f"jax-{JAX}", f"orbax_checkpoint-{orbax}"} < installed
    assert [one for one in installed if one.endswith("-999")] == ["cuda-999"]
    assert not [path for path, _ in index.asked if "pathways" in path]

    index.asked.clear()
    third = host.login()
    assert (third.output(), third.said, index.asked) == ("[]\n", "", [])
    later = ["/bin/sh", "-c", f"{third.command()} x"]
    assert subprocess.check_output(later, input=b"", env=host.variables, timeout=30) == b"['x']\n"


@pytest.mark.parametrize(
    "how", ["hang-up", *(pytest.param(how, marks=pytest.mark.slow) for how in ("TERM", "KILL"))]
)
def test_an_interrupted_installation_is_never_used(host, index, how):
    index.open.clear()
    login = host.login()
    wait_until(lambda: index.asked)
    pip = psutil.Process(login.process.pid).children(recursive=True)[-1]
    if how == "hang-up":
        login.stream.shutdown(socket.SHUT_RDWR)
    else:
        login.process.send_signal(signal.Signals[f"SIG{how}"])
    login.process.wait(30)
    with pytest.raises(EOFError):
        login.command()
    if how != "KILL":
        assert (host.environments(), "Traceback" in login.said) == ([], False)
        wait_until(lambda: is_gone(pip))
        return
    again = host.login()
    wait_until(lambda: "waiting for another run" in again.said)  # For the pip that lives on.
    index.open.set()
    assert (again.output(), is_gone(pip)) == ("[]\n", True)


@pytest.mark.slow
def test_only_silence_times_an_installation_out(host, index, monkeypatch):
    monkeypatch.setattr(install, "_SILENT_SECONDS", 0)
    index.open.clear()
    login = host.login(timeout=5)
    wait_until(lambda: "still at it" in login.said)
    assert not login.future.done()
    login.process.send_signal(signal.SIGSTOP)
    try:
        assert isinstance(login.future.exception(30), TimeoutError)
    finally:
        login.process.send_signal(signal.SIGCONT)


def test_old_environments_are_cleared_but_never_one_in_use(host):
    running = host.login()
    running.command()
    (in_use,) = host.environments()
    os.utime(host.cache / in_use / "ready", (0, 1))
    for name, days in {"jax-a": 1, "jax-b": 2, "jax-c": 3, "jax-unfinished": None}.items():
        (host.cache / name).mkdir()
        if days:
            (host.cache / name / "ready").touch()
            os.utime(host.cache / name / "ready", (0, time.time() - days * 86400))

    def start_another():
        host.files["pathways_plugin/cli/serve.py"] += b"# An edit calls for a new environment.\n"
        login = host.login()
        wait_until(lambda: "installing this" in login.said)
        login.stream.shutdown(socket.SHUT_RDWR)
        login.process.wait(30)

    start_another()
    assert host.environments() == [in_use, "jax-a", "jax-b"]
    running.output()
    running.process.wait(30)
    os.utime(host.cache / "jax-b/ready", (0, time.time() - 31 * 86400))
    start_another()
    assert host.environments() == ["jax-a"]


@pytest.mark.slow
def test_an_environment_that_lost_its_python_is_made_again(host):
    (running := host.login()).command()
    assert running.stream.recv(1) == b"["
    (python,) = host.cache.glob("*/bin/python")
    python.unlink()
    assert "is damaged, and a server still runs from it" in host.login().refusal()
    running.output()
    running.process.wait(30)
    assert host.login().output() == "[]\n"


@pytest.mark.parametrize("shell", ["sh", "bash", "zsh", "tcsh", "fish"])
def test_each_login_shell_with_noise_and_an_odd_path(host, shell):
    shell = needs(shell)
    odd = host.bin.rename(host.home / 'it\'s "$é" !! \\ {a,b} (*) #~%=@')
    host.bin = host.variables["PATH"] = odd
    host.variables["LANG"] = "C.UTF-8"
    host.has_pathways(JAX, "my venv")
    login = host.login("a b", shell=shell, before="echo Welcome; /usr/bin/printf 'no newline'; ")
    assert (login.output(b"mine"), host.environments()) == ("['a b']\nmine", [])
    later = [shell, "-c", f"{login.command()} x"]
    assert subprocess.check_output(later, input=b"", env=host.variables, timeout=30) == b"['x']\n"

    (odd / "python3").unlink()
    with pytest.raises(EOFError):
        (login := host.login(shell=shell)).command()
    assert login.process.wait(30) == 127


def test_a_pathways_behind_a_wrapper_is_used(host):
    host.has_pathways(JAX)
    real = (host.bin / "pathways").rename(host.home / "real")
    host.program("pathways", f'#!/bin/sh\nexec "{real}" "$@"')
    login = host.login()
    assert (login.output(), login.said, host.environments()) == ("[]\n", "", [])


def test_a_host_that_only_makes_noise_times_out(host):
    with pytest.raises(TimeoutError):
        host.login(before="while echo noise; do :; done; exit; ", timeout=0.2).command()


def test_with_installing_off_a_pathways_with_another_jax_will_do(host, monkeypatch):
    monkeypatch.setenv("PATHWAYS_SSH_INSTALL", "0")
    host.program("pathways", "#!/gone/bin/python\n")
    assert "PATHWAYS_SSH_INSTALL=0 turns installing off" in host.login().refusal()
    host.has_pathways("0.9.0")
    login = host.login()
    assert login.output() == "[]\n"
    (line,) = login.said.splitlines()
    assert f"though it has jax 0.9.0 and protocol {extensions.PROTOCOL}, not jax {JAX}" in line
    assert not host.cache.exists()


@pytest.mark.slow
def test_a_pathways_with_another_jax_is_the_second_choice(host, index):
    host.has_pathways("0.9.0")
    host.variables |= {"PIP_INDEX_URL": f"{index.url}/nothing"}
    login = host.login()
    assert login.command().endswith("home/bin/pathways")
    assert "though it has jax 0.9.0" in login.said and "No package index" in login.said
    host.variables |= {"PIP_INDEX_URL": index.url}
    assert "/environments/" in host.login().command()


@pytest.mark.parametrize("protocol", ["", "PROTOCOL = 999"])
def test_a_pathways_with_another_protocol_is_not_the_first_choice(host, monkeypatch, protocol):
    monkeypatch.setenv("PATHWAYS_SSH_INSTALL", "0")
    host.has_pathways(JAX, protocol=protocol)
    (login := host.login()).command()
    assert f"though it has jax {JAX} and protocol {protocol[-3:] or 1}, not" in login.said


def test_no_index(host):
    host.variables |= {"PIP_INDEX_URL": f"http://127.0.0.1:{free_port()}", "PIP_RETRIES": "0"}
    assert "No package index supplied what it needs. Check that" in host.login().refusal()
    assert host.environments() == []


@pytest.mark.parametrize("size", ["4k", pytest.param("3m", marks=pytest.mark.slow)])
def test_a_full_disk(host, size):
    """With the smaller, our own write fails, and with the larger pip's."""
    host.cache.mkdir(parents=True)
    mount = f'{needs("mount")} -t tmpfs -o size={size} none "$0" && exec "$@"'
    under = [needs("unshare"), "-rm", "/bin/sh", "-c", mount, host.cache]
    if subprocess.run([*under, "/bin/true"]).returncode:
        pytest.skip("needs mount namespaces")
    assert f"is full: {host.cache} has 0.0 GB free" in host.login(under=under).refusal()


def test_a_client_that_needs_a_newer_python(host, monkeypatch):
    monkeypatch.setattr(package, "_oldest_python", lambda name: 99)
    assert f"too old: this client, with jax {JAX}, needs 3.99 or later" in host.login().refusal()


def test_a_cache_folder_that_cannot_be_made(host):
    host.variables["XDG_CACHE_HOME"] = "/dev/null"
    assert "It cannot use /dev/null/pathways/environments" in host.login().refusal()


@pytest.mark.slow
def test_python_3_6_can_refuse_and_can_install_for_a_newer_one(host):
    pyenv = pathlib.Path(os.environ.get("PYENV_ROOT") or pathlib.Path.home() / ".pyenv")
    old = next(pyenv.glob("versions/3.6.*/bin/python"), None) or needs("python3.6")
    (host.bin / "python3").unlink()
    (host.bin / "python3").symlink_to(old)
    refusal = host.login().refusal()
    assert "Its Python is 3.6." in refusal
    assert f"with jax {JAX}, needs 3.{describe()['oldest_python']} or later" in refusal

    (host.bin / f"python3.{sys.version_info.minor}").symlink_to(PYTHON)
    assert host.login().output() == "[]\n"


@pytest.mark.slow
def test_uv_is_used_unless_pip_has_an_index_of_its_own(host, index):
    (host.bin / "uv").symlink_to(needs("uv"))
    host.variables["UV_DEFAULT_INDEX"] = host.variables.pop("PIP_INDEX_URL")
    host.login().command()
    host.files["pathways_plugin/cli/serve.py"] += b"\n"
    host.variables["PIP_INDEX_URL"] = index.url
    host.login().command()
    installers = host.cache.glob("*/lib/*/site-packages/jax-*/INSTALLER")
    assert sorted(path.read_text().strip() for path in installers) == ["pip", "uv"]


def test_the_python_nearest_to_the_clients_is_chosen(host, monkeypatch):
    for name in ("PATH", "HOME"):
        monkeypatch.setenv(name, str(host.variables[name]))
    for minor in (48, 50, 51):
        host.program(f"python3.{minor}", f"#!/bin/sh\necho /{minor}")
    assert survey.python(wanted=50, oldest=48) == (50, "/50")
    host.program("python3.50", "#!/bin/sh\nexit 127")
    assert survey.python(wanted=50, oldest=48) == (51, "/51")
    assert survey.python(wanted=53, oldest=52) is None


@pytest.mark.parametrize(
    ("gpus", "driver", "build"),
    [
        ("", "", "cpu"),
        ("580.65.06, 9.0", "", "cuda13"),
        ("580.65.06, 9.0\n580.65.06, 7.0", "", "cuda12"),
        ("535.104.05, 8.0", "", "cuda12"),
        ("", "NVRM version: NVIDIA UNIX x86_64 Kernel Module  550.54.15  Tue Mar  5", "cuda12"),
        ("470.82.01, 8.0", "", "cpu"),
    ],
)
def test_the_cuda_build_suits_the_driver(tmp_path, monkeypatch, capfd, gpus, driver, build):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{gpus}'")
    (tmp_path / "nvidia-smi").chmod(0o755)
    (tmp_path / "version").write_text(driver)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(survey, "_DRIVER_FILE", tmp_path / "version")
    assert survey.jax_build() == build
    assert ("needs 525 or later" in capfd.readouterr().err) == gpus.startswith("470")


def test_pip_comes_from_the_configured_index_and_is_checked(index, tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith(("_proxy", "_index_url"))]:
        monkeypatch.delenv(name)
    with_password = index.url.replace("//", "//ann:s%40same@")
    (tmp_path / "pip.conf").write_text(f"[global]\nindex_url = {with_password}/")
    monkeypatch.setenv("PIP_CONFIG_FILE", str(tmp_path / "pip.conf"))

    def refusal():
        with pytest.raises(console.Refusal) as caught:
            get_pip.fetch(tmp_path)
        return str(caught.value)

    assert f"index {index.url} did not supply {get_pip.WHEEL}: HTTP Error 404" in refusal()
    (tmp_path / "index/pip").mkdir()
    (tmp_path / "index/pip" / get_pip.WHEEL).write_bytes(b"forged")
    assert f"the real one has {get_pip.SHA256}" in refusal()
    monkeypatch.setattr(get_pip, "SHA256", hashlib.sha256(b"forged").hexdigest())
    assert get_pip.fetch(tmp_path).read_bytes() == b"forged"
    assert {login for _, login in index.asked} == {"Basic YW5uOnNAc2FtZQ=="}


def test_the_wheel_has_the_whole_package(tmp_path):
    (path := tmp_path / describe()["wheel"]).write_bytes(package.wheel(package.files()))
    sources = [*REPOSITORY.glob("*_plugin*/**/*.py"), *REPOSITORY.glob("*_plugin/**/*.binpb")]
    with zipfile.ZipFile(path) as wheel:
        assert {str(one.relative_to(REPOSITORY)) for one in sources} < set(wheel.namelist())
        assert not [name for name in wheel.namelist() if name.endswith(".pyc")]
        (sent,) = importlib.metadata.distributions(path=[str(path)])
        assert sent.requires == importlib.metadata.requires("pathways-plugin")
        assert {point.group for point in sent.entry_points} == {"console_scripts", "jax_plugins"}
