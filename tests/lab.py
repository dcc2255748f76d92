"""A running server with a home of its own, and projects that run on it."""

import io
import itertools
import json
import subprocess
import textwrap
import zipfile

from processes import PATHWAYS

_numbers = itertools.count()


def start(launch, folder, *flags, **variables):
    (home := folder / "home").mkdir()
    folders = {"HOME": home, "XDG_STATE_HOME": folder / "state", "XDG_DATA_HOME": folder / "data"}
    server = launch.server(*flags, "--token-file", token_file(folder), **folders, **variables)
    server.home, server.data, server.token = home, folder / "data", "t" * 32
    server.bearer = [("authorization", f"Bearer {server.token}")]
    return server


def token_file(folder):
    (file := folder / "token").write_text("t" * 32)
    file.chmod(0o600)
    return file


def write(folder, files):
    for name, content in files.items():
        (file := folder / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(
            content if isinstance(content, bytes) else textwrap.dedent(content).encode()
        )


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and not path.is_symlink())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def git(folder, *words):
    settings = ["user.name=a", "user.email=a@example.com", "protocol.file.allow=always"]
    options = [word for setting in settings for word in ("-c", setting)]
    subprocess.run(["git", *options, *map(str, words)], cwd=folder, check=True, capture_output=True)


def files_of(name, version, *needs, origin=None):
    """Those of a tiny package, in a wheel or installed."""
    lines = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    info = f"{name}-{version}.dist-info"
    return {
        f"{name}.py": f"version = {version!r}",
        f"{info}/METADATA": "\n".join([*lines, *(f"Requires-Dist: {line}" for line in needs)]),
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{info}/RECORD": f"{name}.py,,\n",
        **({f"{info}/direct_url.json": json.dumps(origin)} if origin else {}),
    }


def publish(folder, name, version, *needs):
    with zipfile.ZipFile(data := io.BytesIO(), "w") as wheel:
        for path, text in files_of(name, version, *needs).items():
            wheel.writestr(path, text)
    write(folder, {f"{name}-{version}-py3-none-any.whl": data.getvalue()})


class Laptop:
    """Has one project, in `folder`."""

    def __init__(self, launch, server, parent, token=None, name=None):
        self._launch, self.server, self.token = launch, server, token or server.token
        self.folder = parent / (name or f"project{next(_numbers)}")
        self.folder.mkdir(parents=True)
        self.there = server.home / "pathways-projects" / self.folder.name

    def write(self, files):
        write(self.folder, files)

    def command(self, *words, inside=".", **variables):
        settings = {"JAX_BACKEND_TARGET": self.server.target, "PATHWAYS_TOKEN": self.token}
        under = ["env", "-C", self.folder / inside]
        return self._launch.command(*under, *words, **settings | variables)

    def pathways(self, *words, **settings):
        return self.command(*PATHWAYS, *words, **settings)

    def run(self, *words, **settings):
        return self.pathways("run", "--", *words, **settings)

    def detach(self, *words):
        return self.pathways("run", "--detach", "--", *words).succeeds().stdout.strip()

    def add_user(self, launch, parent, *flags):
        name = f"user{next(_numbers)}"
        token = self.pathways("token", "add", name, *flags).succeeds().stdout.strip()
        user = Laptop(launch, self.server, parent, token)
        user.name, user.home = name, self.server.data / "pathways/users" / name
        return user

    def runs(self):
        report = json.loads(self.pathways("status", "--json").succeeds().stdout)
        return {str(run["number"]): run for run in report["runs"]}
