"""Real Unix users, each on a host of their own, type the commands of docs/remote.md."""

import json
import os
import pathlib
import re
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile

import network
import pytest
from processes import REPOSITORY, wait_until

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not (network.is_available() and all(map(shutil.which, ["useradd", "setpriv"]))),
        reason="needs root, useradd, setpriv and iproute2, to make accounts and hosts",
    ),
]

NAMES = "ann", "bob", "cy"
# Each line of input is a step, until the input ends.
TRAIN = """
import sys, jax.numpy as jnp
x = jnp.arange(4)
for _ in sys.stdin:
    x = x + 1
    print(x.sum())
"""


def documented_commands():
    """The lines of each block of shell in the section, without their prompts."""
    page = (REPOSITORY / "docs/remote.md").read_text()
    section = page.partition("## A server for a team\n")[2].partition("\n#")[0]
    blocks = re.findall(r"```sh\n(.*?)```", section, re.DOTALL)
    return [[line.partition("$ ")[2] for line in block.splitlines()] for block in blocks]


class Account:
    """A Unix account on one host. It is removed after the test's processes have ended."""

    def __init__(self, launch, folder, name, host):
        self._launch, self._host, self._hosts_file = launch, host, folder / "hosts"
        self.login, self.home = f"pw{secrets.token_hex(4)}", folder / name
        subprocess.run(["useradd", "-U", "-M", "-d", self.home, self.login], check=True)
        launch.at_close.callback(subprocess.run, ["userdel", "--force", self.login], check=True)
        self.home.mkdir(0o700)
        shutil.chown(self.home, self.login)

    def receive(self, name, text):
        (self.home / name).write_text(text)
        shutil.chown(self.home / name, self.login)

    def types(self, *lines):
        """In a new shell, which the last command replaces if it is a simple one."""
        with_names = 'mount --bind "$0" /etc/hosts && exec "$@"'
        return self._launch.command(
            *(*self._host, "unshare", "--mount", "sh", "-c", with_names, self._hosts_file),
            *("setpriv", "--reuid", self.login, "--regid", self.login, "--clear-groups"),
            *("env", "-C", self.home, "-u", "XDG_STATE_HOME", "-u", "TMPDIR"),
            *("bash", "-c", " && ".join(lines)),
            HOME=self.home,
            LOGNAME=self.login,
            USER=self.login,
            PATH=f"{pathlib.Path(sys.executable).parent}:/usr/bin:/bin",
        )


@pytest.fixture
def lab(launch):
    """The server's account, and the users' by name."""
    # Not under tmp_path, which only root can enter.
    folder = pathlib.Path(launch.at_close.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))
    folder.chmod(0o755)
    lan = network.Lan(launch, len(NAMES))
    (folder / "hosts").write_text(f"127.0.0.1 localhost\n{lan.HUB} gpubox.example.com\n")
    (folder / "hosts").chmod(0o644)
    admin = Account(launch, folder, "admin", lan.hub)
    if admin.types(f"{sys.executable} -c 'import pathways_plugin'").wait():
        pytest.skip(f"needs a Python that other accounts can run, which {sys.executable} is not")
    hosts = zip(NAMES, lan.hosts, strict=True)
    return admin, {name: Account(launch, folder, name, host) for name, host in hosts}


def step(program):
    program.resume()
    return int(program.read_line())


def test_three_users_share_a_server_and_one_is_revoked(lab):
    admin, users = lab
    serve, (as_admin, *add), (*as_user, train), revoke = documented_commands()
    server = admin.types(*serve)
    assert server.read_line() == "JAX_BACKEND_TARGET=grpcs://gpubox.example.com:29000"
    admin.types(as_admin, *add).succeeds()
    certificate = pathlib.Path(re.search(r"a copy of (\S+),", server.stderr)[1])
    for name, user in users.items():
        user.receive("gpubox.pem", certificate.read_text())
        user.receive("gpubox.token", (admin.home / f"{name}.token").read_text())
        user.receive("train.py", TRAIN)
    ann, bob, cy = programs = [user.types(*as_user, train) for user in users.values()]
    assert list(map(step, programs)) == [10] * 3

    def sessions():
        status = users["ann"].types(*as_user, "pathways status --json").succeeds().stdout
        return {session["user"]: session["number"] for session in json.loads(status)["sessions"]}

    numbers = sessions()
    assert sorted(numbers) == list(NAMES)
    for index, name in enumerate(NAMES):
        assert f"'train.py', of '{name}', from 10.78.0.{index + 2}:" in server.stderr
    killing = users["bob"].types(*as_user, f"pathways kill {numbers['ann']}")
    assert "Only its owner, 'ann', or an admin may" in killing.fails().stderr
    assert "needs an admin's token" in users["bob"].types(*as_user, *revoke).fails().stderr

    listed = admin.types(as_admin, *revoke).succeeds().stdout.splitlines()[1:]
    assert [line.split() for line in listed] == [["ann", "user"], ["bob", "user"]]
    assert [step(ann), step(bob)] == [14] * 2
    wait_until(lambda: f"Session {numbers['cy']} ended." in server.stderr)
    cy.resume()
    for program in (cy, users["cy"].types(*as_user, train)):
        assert "The token of 'cy' was revoked" in program.fails().stderr

    os.kill(server.pid, signal.SIGHUP)
    wait_until(lambda: "Reloaded" in server.stderr)
    assert [step(ann), step(bob)] == [18] * 2
    ann.succeeds()
    bob.succeeds()

    server.popen.terminate()
    server.succeeds()
    admin.types(*serve).read_line()
    ann = users["ann"].types(*as_user, train)
    assert step(ann) == 10
    ann.succeeds()
    assert "The token is wrong" in users["cy"].types(*as_user, train).fails().stderr
