"""Installing on a host that is a shell with a home and a path of its own, and a tiny index."""

import base64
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
import ssl
import subprocess
import sys
import threading
import time
import urllib.parse
import zipfile

import psutil
import pytest
import python_archive
import uv
from processes import REPOSITORY, free_port, is_gone, wait_until

from pathways_plugin.common.errors import SetupError
from pathways_plugin.link import install
from pathways_plugin.link.install import package
from pathways_plugin.link.install.host import cuda, ready
from pathways_plugin.protocol import extensions

pytestmark = [pytest.mark.any_server, pytest.mark.any_jax]

JAX = importlib.metadata.version("jax")
PYTHON = os.path.realpath(sys.executable)
MINOR = sys.version_info.minor
LOGIN = "ann:s%40same@"
# In place of the real command, which would need real dependencies. It copies input to output.
MAIN = b"""
import os, sys
def main():
    if sys.argv[1:] == ["import"]: import late; sys.exit(print(late.__cached__))
    print(sys.argv[1:], flush=True)
    while data := os.read(0, 99): os.write(1, data)
"""
# An NFS mount with no lock daemon, at the folder that NO_LOCKS_IN names.
NO_LOCKS = """
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
int flock(int descriptor, int operation) {
  char name[40], file[4096];
  snprintf(name, sizeof name, "/proc/self/fd/%d", descriptor);
  if (realpath(name, file) && strstr(file, getenv("NO_LOCKS_IN")) == file) {
    errno = ENOLCK;
    return -1;
  }
  return ((int (*)(int, int))dlsym(RTLD_NEXT, "flock"))(descriptor, operation);
}
"""


def tiny_wheel(name, version):
    info = f"{name}-{version}.dist-info"
    with zipfile.ZipFile(data := io.BytesIO(), "w") as wheel:
        metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
        extras = "".join(f"Provides-Extra: {extra}\n" for extra in ("cpu", "cuda12", "cuda13"))
        needs = 'Requires-Dist: cuda; extra == "cuda13"\n' * (name == "jax")
        wheel.writestr(f"{info}/METADATA", metadata + extras + needs)
        wheel.writestr(
            f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
        )
        wheel.writestr(f"{info}/RECORD", "")
        wheel.writestr(f"{name}.py", "#" * 2**21 * (name == "jaxlib"))
    return data.getvalue()


class Index(http.server.SimpleHTTPRequestHandler):
    """It is also a proxy, which answers for any host by itself."""

    def do_GET(self):
        self.server.asked.append(self.path)
        self.server.open.wait(60)
        self.path = urllib.parse.urlsplit(self.path).path
        with contextlib.suppress(OSError):
            if self.server.login in (None, self.headers["Authorization"]):
                return super().do_GET()
            self.send_response(401)
            self.send_header("WWW-Authenticate", 'Basic realm="index"')
            self.end_headers()
        return None

    def log_message(self, *arguments):
        pass


@pytest.fixture
def index(tmp_path):
    """Has the client's release of each dependency, and a later one. It answers while `open`."""
    pins = [line.replace("<", "=").split("==") for line in describe()["requirements"]]
    for name, release in [*pins, ("cuda", "1"), ("pathways-plugin", "1")]:
        for version in (release, "999"):
            publish(tmp_path / "index" / name, name.replace("-", "_"), version)
    handler = functools.partial(Index, directory=tmp_path / "index")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.asked, server.open, server.login = [], threading.Event(), None
        server.url, server.folder = f"http://127.0.0.1:{server.server_port}", tmp_path / "index"
        server.socket.listen(128)  # uv opens many connections at once.
        server.open.set()
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.open.set()
        server.shutdown()


def publish(folder, module, version):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{module}-{version}-py3-none-any.whl").write_bytes(tiny_wheel(module, version))


describe = functools.cache(package.describe)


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
        (self.bin / "uv").symlink_to(uv.find_uv_bin())
        self.variables = {"HOME": self.home, "PATH": self.bin, "PIP_CONFIG_FILE": os.devnull}
        self.pythons = folder / "pythons.json"  # uv can fetch only those that it lists.
        self.pythons.write_text("{}")
        self.variables |= {"UV_PYTHON_DOWNLOADS_JSON_URL": self.pythons, "UV_HTTP_RETRIES": "0"}
        self.variables["UV_NO_SYSTEM_CONFIG"] = "1"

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

    def installed(self):
        return {path.stem for path in self.cache.glob("*/lib/*/site-packages/*.dist-info")}

    def edit_client(self):
        self.files["pathways_plugin/cli/serve.py"] += b"# An edit calls for a new environment.\n"

    def lacks_locks(self, folder):
        library = self.home.parent / "no_locks.so"
        command = [needs("gcc"), "-shared", "-fPIC", "-o", library, "-xc", "-"]
        subprocess.run(command, input=NO_LOCKS.encode(), check=True)
        (temporary := self.home.parent / "tmp").mkdir(exist_ok=True)
        self.variables |= {"LD_PRELOAD": library, "NO_LOCKS_IN": folder, "TMPDIR": temporary}

    def mounting(self, options, folder):
        """What to run a login under, for it to find a new tmpfs at `folder`."""
        mount = f'{needs("mount")} -t tmpfs -o {options} none "$0" && exec "$@"'
        under = [needs("unshare"), "-rm", "/bin/sh", "-c", mount, folder]
        if subprocess.run([*under, "/bin/true"]).returncode:
            pytest.skip("needs mount namespaces")
        return under


@pytest.fixture
def host(tmp_path, index, monkeypatch):
    for name in ("PATHWAYS_SSH_INSTALL", "PATHWAYS_SSH_COMMAND"):
        monkeypatch.delenv(name, raising=False)
    small = {name: data for name, data in package.files().items() if ".dist-info/" in name}
    small |= {"pathways_plugin/cli/main.py": MAIN, "pathways_plugin/cli/serve.py": b""}
    small["late.py"] = b""
    monkeypatch.setattr(package, "files", small.copy)
    monkeypatch.setattr(package, "stamp", lambda: str(hash(tuple(small.values()))))
    with concurrent.futures.ThreadPoolExecutor() as pool, contextlib.ExitStack() as stack:
        host = Host(tmp_path, pool)
        host.variables["PIP_INDEX_URL"], host.files = index.url, small
        yield host
        for login in host.logins:
            stack.callback(login.close)


@pytest.fixture
def uv_wheel(host, index, monkeypatch):
    """Moves the real uv from the host to the index, in a wheel whose hash the client knows."""
    (path := index.folder / f"uv/uv-{package._UV}-py3-none-any.whl").parent.mkdir()
    with zipfile.ZipFile(path, "w") as wheel:
        wheel.write(host.bin / "uv", f"uv-{package._UV}.data/scripts/uv")
    (host.bin / "uv").unlink()
    pin = "any", hashlib.sha256(path.read_bytes()).hexdigest()
    monkeypatch.setitem(package.UV, "uv_wheels", {f"{os.uname()[0]} {os.uname().machine}": pin})
    return path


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
    assert f"jax[cuda13]=={JAX} on" in first.said and str(host.cache / name) in first.said
    assert "downloading jaxlib" in first.said and "installing this" not in second.said
    assert all(line.startswith("pathways: ") for line in first.said.splitlines())
    installed = host.installed()
    orbax = importlib.metadata.version("orbax-checkpoint")
    assert {f"jax-{JAX}", f"orbax_checkpoint-{orbax}"} < installed
    assert [one for one in installed if one.endswith("-999")] == ["cuda-999"]
    assert not [path for path in index.asked if "pathways" in path]
    assert sorted(os.listdir(host.home)) == [".cache", "bin"]
    assert os.listdir(host.home / ".cache") == ["pathways"] and not list(host.cache.glob("*/uv*"))

    index.asked.clear()
    third = host.login()
    assert (third.output(), third.said, index.asked) == ("[]\n", "", [])
    later = ["/bin/sh", "-c", f"{third.command()} x"]
    assert subprocess.check_output(later, input=b"", env=host.variables, timeout=30) == b"['x']\n"


def test_a_later_run_is_one_message_and_asks_the_host_nothing(host, monkeypatch):
    host.program("nvidia-smi", '#!/bin/sh\necho >> "$HOME/asked"')
    command = host.login().command()
    with monkeypatch.context() as patch:
        patch.delattr(package, "describe")
        assert host.login().command() == command
    assert (host.home / "asked").read_text() == "\n"

    monkeypatch.setattr(package, "stamp", lambda: "touched, and no different")
    assert ((login := host.login()).command(), login.said) == (command, "")


def test_the_stamp_follows_the_package_and_its_neighbours(tmp_path, monkeypatch):
    (source := tmp_path / "pathways_plugin/a.py").parent.mkdir()
    monkeypatch.setattr(package, "_ROOT", tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    stamps = [package.stamp()]
    for change in (
        source.touch,
        lambda: source.write_text("1"),
        (tmp_path / "jax-9.dist-info").mkdir,
    ):
        change()
        stamps.append(package.stamp())
    (source.parent / "__pycache__").mkdir()
    (source.parent / "__pycache__/a.pyc").touch()
    assert (len(set(stamps)), package.stamp()) == (4, stamps[-1])


def test_a_new_driver_is_noticed(tmp_path, monkeypatch):
    monkeypatch.setattr(ready, "DRIVER_FILE", tmp_path / "version")
    before = ready.note("stamp")
    (tmp_path / "version").write_text("NVRM version: 580.65.06")
    assert ready.note("stamp") != before


def test_the_hosts_settings_for_python_and_pip_stay_out(host):
    (theirs := host.home / "theirs").mkdir()
    zipfile.ZipFile(io.BytesIO(tiny_wheel("jax", JAX))).extractall(theirs)
    (theirs / "late.py").write_text("raise SystemExit('leaked')")
    host.variables |= dict.fromkeys(["PYTHONPATH", "PIP_TARGET", "PIP_PREFIX"], theirs)
    host.variables |= {"PIP_NO_DEPS": "1", "PIP_USER": "1", "PYTHONDONTWRITEBYTECODE": "1"}
    before = sorted(theirs.rglob("*"))
    bytecode = (login := host.login("import")).output()
    assert bytecode.startswith(str(host.cache)) and os.path.exists(bytecode.strip())
    later = ["/bin/sh", "-c", f"{login.command()} import"]
    assert subprocess.check_output(later, env=host.variables, text=True, timeout=30) == bytecode
    assert (f"jax-{JAX}" in host.installed(), sorted(theirs.rglob("*"))) == (True, before)


@pytest.mark.parametrize(
    "how", ["hang-up", *(pytest.param(how, marks=pytest.mark.slow) for how in ("TERM", "KILL"))]
)
def test_an_interrupted_installation_is_never_used(host, index, how):
    index.open.clear()
    login = host.login()
    wait_until(lambda: index.asked)
    installer = psutil.Process(login.process.pid).children(recursive=True)[-1]
    if how == "hang-up":
        login.stream.shutdown(socket.SHUT_RDWR)
    else:
        login.process.send_signal(signal.Signals[f"SIG{how}"])
    login.process.wait(30)
    with pytest.raises(EOFError):
        login.command()
    if how != "KILL":
        assert (host.environments(), "Traceback" in login.said) == ([], False)
        wait_until(lambda: is_gone(installer))
        return
    again = host.login()
    wait_until(lambda: "waiting for another run" in again.said)  # For the uv that lives on.
    index.open.set()
    assert (again.output(), is_gone(installer)) == ("[]\n", True)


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


def test_old_environments_are_cleared_but_never_one_in_use(host, index):
    running = host.login()
    running.command()
    index.open.clear()
    (in_use,) = host.environments()
    os.utime(host.cache / in_use / "ready", (0, 1))
    for name, days in {"jax-a": 1, "jax-b": 2, "jax-c": 3, "jax-unfinished": None}.items():
        (host.cache / name).mkdir()
        if days:
            (host.cache / name / "ready").touch()
            os.utime(host.cache / name / "ready", (0, time.time() - days * 86400))

    def start_another():
        host.edit_client()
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
    assert (host.login().output(), len(host.environments())) == ("[]\n", 2)


@pytest.mark.slow
def test_a_home_without_locks(host):
    host.lacks_locks(host.home)
    for name, days in {"jax-a": 1, "jax-b": 2, "jax-c": 3, "jax-d": 8}.items():
        (host.cache / name).mkdir(parents=True)
        (host.cache / name / "ready").touch()
        os.utime(host.cache / name / "ready", (0, time.time() - days * 86400))
    together = host.login(), host.login()
    assert [login.output() for login in together] == ["[]\n"] * 2
    assert host.environments()[-3:] == ["jax-a", "jax-b", "jax-c"]
    assert ((later := host.login()).output(), later.said) == ("[]\n", "")
    assert os.listdir(host.variables["TMPDIR"]) == []

    host.edit_client()
    host.variables["NO_LOCKS_IN"] = "/"
    assert "Set TMPDIR there to a folder on a local disk" in host.login().refusal()


@pytest.mark.slow
def test_a_temporary_folder_that_is_read_only(host, uv_wheel):
    (temporary := host.home.parent / "tmp").mkdir()
    host.variables["TMPDIR"] = temporary
    assert host.login(under=host.mounting("ro", temporary)).output() == "[]\n"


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
    host.variables |= {"PIP_INDEX_URL": f"http://127.0.0.1:{free_port()}"}
    assert "No package index supplied what it needs. Check that" in host.login().refusal()
    assert host.environments() == []


@pytest.mark.parametrize("size", ["4k", pytest.param("2m", marks=pytest.mark.slow)])
def test_a_full_disk(host, size):
    """With the smaller, our own write fails, and with the larger uv's."""
    host.cache.mkdir(parents=True)
    login = host.login(under=host.mounting(f"size={size}", host.cache))
    assert f"is full: {host.cache} has 0.0 GB free" in login.refusal()


@pytest.mark.slow
def test_another_python_will_do_if_the_clients_cannot_be_fetched(host, index, monkeypatch):
    host.pythons.write_text(python_archive.listing(f"{index.url}/gone.tar.gz", MINOR + 9))
    host.variables["UV_MANAGED_PYTHON"] = "1"
    newer = package.describe() | {"python": MINOR + 9}
    monkeypatch.setattr(package, "describe", lambda: newer | {"oldest_python": MINOR + 9})
    assert f"no Python 3.{MINOR + 9} or later, which this client needs" in host.login().refusal()
    monkeypatch.setattr(package, "describe", lambda: newer | {"oldest_python": MINOR})
    assert (login := host.login()).output() == "[]\n"
    assert f"since uv could not fetch 3.{MINOR + 9}. For colocated Python" in login.said
    assert index.asked.count("/gone.tar.gz") == 2


def test_a_cache_folder_that_cannot_be_made(host):
    host.variables["XDG_CACHE_HOME"] = "/dev/null"
    assert "It cannot use /dev/null/pathways/environments" in host.login().refusal()


@pytest.mark.slow
@pytest.mark.parametrize("has_locks", [True, False])
def test_python_3_6_fetches_uv_which_fetches_python(host, uv_wheel, tmp_path, has_locks):
    pyenv = pathlib.Path(os.environ.get("PYENV_ROOT") or pathlib.Path.home() / ".pyenv")
    old = next(pyenv.glob("versions/3.6.*/bin/python"), None) or needs("python3.6")
    (host.bin / "python3").unlink()
    (host.bin / "python3").symlink_to(old)
    if not has_locks:
        host.lacks_locks(host.home)
    assert f"no Python 3.{describe()['oldest_python']} or later" in host.login().refusal()

    python_archive.write(tmp_path, seen_at=tmp_path)
    assert [host.login().output() for _ in range(2)] == ["[]\n"] * 2
    (python,) = host.cache.glob("*/bin/python")
    assert python.resolve().is_relative_to(python.parent.parent)
    assert sorted(os.listdir(host.home)) == [".cache", "bin"]


@pytest.mark.slow
def test_an_old_uv_is_passed_over_and_a_forged_one_is_not_run(host, index, uv_wheel):
    host.program("uv", "#!/bin/sh\necho uv 0.4.30")
    real = uv_wheel.read_bytes()
    uv_wheel.write_bytes(b"forged")
    assert f"the real one has {hashlib.sha256(real).hexdigest()}" in host.login().refusal()
    uv_wheel.write_bytes(real)
    assert (host.login().output(), list(host.cache.glob("*/uv*"))) == ("[]\n", [])


def test_the_tests_have_a_uv_that_a_host_would_use():
    assert f'"uv>={package._UV}"' in (REPOSITORY / "pyproject.toml").read_text()


@pytest.mark.parametrize("kept_in", ["url", "netrc"])
@pytest.mark.slow
def test_an_index_with_a_password(host, index, uv_wheel, kept_in):
    index.login = f"Basic {base64.b64encode(b'ann:s@same').decode()}"
    url = index.url.replace("//", f"//{LOGIN}") if kept_in == "url" else index.url
    if kept_in == "netrc":
        (host.home / ".netrc").touch(0o600)
        (host.home / ".netrc").write_text("machine 127.0.0.1 login ann password s@same\n")
    (conf := host.home / "pip.conf").write_text(
        f"[global]\nindex-url = {index.url}/no\nextra-index-url = {url}\n"
        f"[install]\nindex_url = {url}/"
    )
    del host.variables["PIP_INDEX_URL"]
    host.variables["PIP_CONFIG_FILE"] = conf
    assert host.login().output() == "[]\n"
    assert not [path for path in index.asked if path.startswith("/no/")]


@pytest.mark.slow
def test_a_password_is_never_shown(host, index):
    host.variables["PIP_INDEX_URL"] = index.url.replace("//", f"//{LOGIN}") + "/nothing"
    index.open.clear()
    login = host.login()
    wait_until(lambda: index.asked)
    shown = [str(one.cmdline()) for one in psutil.Process(login.process.pid).children(True)]
    index.open.set()
    shown += login.refusal(), login.said

    (host.bin / "uv").unlink()
    shown.append(host.login().refusal())
    assert f"{index.url}/nothing/uv/: HTTP Error 404" in shown[-1]
    host.variables["PIP_INDEX_URL"] = "http://ann:same/x@127.0.0.1"
    shown.append(host.login().refusal())
    assert "write / in that as %2F" in shown[-1]
    host.variables["PIP_CONFIG_FILE"] = host.home / "pip.conf"
    (host.home / "pip.conf").write_text(f"index-url = http://{LOGIN}127.0.0.1")
    shown.append(host.login().refusal())
    assert "pip.conf is not a valid pip.conf" in shown[-1]
    assert "same" not in str(shown)


@pytest.mark.parametrize("setting", ["PIP_EXTRA_INDEX_URL", "PIP_FIND_LINKS"])
@pytest.mark.parametrize(("release", "best"), [("2", "999"), ("1000", "1000")])
@pytest.mark.slow
def test_the_best_release_of_any_index_is_taken(host, index, setting, release, best):
    host.program("nvidia-smi", "#!/bin/sh\necho 580.65.06, 9.0")
    publish(index.folder / "more/cuda", "cuda", release)
    host.variables[setting] = f"{index.url}/more/" + "cuda/" * (setting == "PIP_FIND_LINKS")
    host.login().command()
    assert f"cuda-{best}" in host.installed()


@pytest.mark.slow
def test_a_folder_of_wheels_and_no_index(host, index, uv_wheel):
    (wheels := host.home / "wheels,old").mkdir()
    for wheel in index.folder.glob("*/*.whl"):
        wheel.rename(wheels / wheel.name)
    host.variables |= {"PIP_NO_INDEX": "true", "PIP_FIND_LINKS": "/gone ~/wheels,old"}
    assert (host.login().output(), index.asked) == ("[]\n", [])


@pytest.mark.slow
def test_pips_proxy(host, index, uv_wheel):
    closed = f"http://127.0.0.1:{free_port()}"
    host.variables |= {"PIP_INDEX_URL": closed, "PIP_PROXY": index.url}
    assert host.login().output() == "[]\n"
    assert {f"{closed}/uv/", f"{closed}/jax/"} < set(index.asked)


@pytest.mark.parametrize("setting", ["PIP_CERT", "REQUESTS_CA_BUNDLE", "PIP_TRUSTED_HOST"])
@pytest.mark.slow
def test_an_index_with_a_private_authority(host, index, uv_wheel, tmp_path, setting):
    def certify(name, *arguments):
        new = "req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:prime256v1"
        new += f" -subj /CN={name} -keyout {name}.key -out {name}.pem"
        command = [needs("openssl"), *new.split(), *arguments]
        subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)

    certify("ca", "-addext", "keyUsage=keyCertSign")
    leaf = "-addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE"
    certify("index", "-CA", "ca.pem", "-CAkey", "ca.key", *leaf.split())
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    tls.load_cert_chain(tmp_path / "index.pem", tmp_path / "index.key")
    index.get_request = lambda: (tls.wrap_socket(index.socket.accept()[0], True), ("", 0))
    host.variables["PIP_INDEX_URL"] = index.url.replace("http", "https")
    assert "CERTIFICATE_VERIFY_FAILED" in host.login().refusal()
    host.program("uv", f'#!/bin/sh\nexec "{uv.find_uv_bin()}" "$@"')
    assert "set `cert` to the index's authority" in host.login().refusal()
    (host.bin / "uv").unlink()
    host.variables[setting] = "127.0.0.1" if "HOST" in setting else tmp_path / "ca.pem"
    assert host.login().output() == "[]\n"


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
    monkeypatch.setattr(ready, "DRIVER_FILE", tmp_path / "version")
    assert cuda.jax_build() == build
    assert ("needs 525 or later" in capfd.readouterr().err) == gpus.startswith("470")


def test_the_wheel_has_the_whole_package(tmp_path):
    (path := tmp_path / describe()["wheel_name"]).write_bytes(base64.b64decode(describe()["wheel"]))
    sources = [*REPOSITORY.glob("*_plugin*/**/*.py"), *REPOSITORY.glob("*_plugin/**/*.binpb")]
    with zipfile.ZipFile(path) as wheel:
        assert {str(one.relative_to(REPOSITORY)) for one in sources} < set(wheel.namelist())
        assert not [name for name in wheel.namelist() if name.endswith(".pyc")]
        (sent,) = importlib.metadata.distributions(path=[str(path)])
        assert sent.requires == importlib.metadata.requires("pathways-plugin")
        assert {point.group for point in sent.entry_points} == {"console_scripts", "jax_plugins"}
