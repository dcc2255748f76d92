"""Whatever scp works with, a session starts and resumes with."""

import contextlib
import socket
import tempfile
import types

import pytest
import sshd as sshds
from forwarded_port import ForwardedPort
from processes import wait_until
from sshd import OWN_ACCOUNTS

pytestmark = [pytest.mark.slow, pytest.mark.any_jax]

PROGRAM = "x = jnp.arange(3); print(); input(); print(x + 1)"


def configure(tmp_path, text):
    (tmp_path / "config").write_text(f"{text}\n{(tmp_path / 'config').read_text()}")


def started(launch, sshd, **changes):
    (client := launch.program(PROGRAM, **{**sshd.client, **changes})).read_line()
    return client


def kill_ssh(client):
    next(child for child in client.children() if child.name() == "ssh").kill()


def goes_on(client):
    client.resume()
    return client.succeeds().stdout == "[1 2 3]\n" and "is back" in client.stderr


def open_master(launch, sshd, tmp_path, host):
    launch.command("ssh", "-MN", host, PATH=sshd.client["PATH"])
    wait_until((tmp_path / "master").exists)


def in_namespaces(launch, *flags):
    if launch.command("unshare", *flags, "true").wait():
        pytest.skip("needs root, for namespaces")
    return ["unshare", *flags, "sh", "-ec"]


def port_to(launch, kind, port):
    server = types.SimpleNamespace(address=f"127.0.0.1:{port}", token="")
    return launch.at_close.enter_context(contextlib.closing(kind(server)))


def test_what_a_hosts_entry_sets_up_for_a_shell_is_left_out(launch, start_sshd, tmp_path):
    sshd = start_sshd()
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        configure(
            tmp_path,
            f"""LocalForward 127.0.0.1:{port} 127.0.0.1:9
            RemoteForward 127.0.0.1:{port} 127.0.0.1:9
            ExitOnForwardFailure yes
            RequestTTY force
            RemoteCommand tmux
            PermitLocalCommand yes
            LocalCommand touch {tmp_path}/ran""",
        )
        kill_ssh(client := started(launch, sshd))
        assert (goes_on(client), (tmp_path / "ran").exists()) == (True, False)


def test_a_master_serves_where_no_new_login_would(launch, start_sshd, tmp_path):
    sshd = start_sshd()
    configure(tmp_path, f"ControlPath {tmp_path}/master")
    open_master(launch, sshd, tmp_path, "GpuBox")
    (tmp_path / "user_key.pub").unlink()  # As if it took a second factor.
    kill_ssh(client := started(launch, sshd))
    assert goes_on(client)


class Silenced(ForwardedPort):
    dead = ()

    def silence(self):
        self.dead = self._sockets[1:]

    def _deliver(self, data, target):
        if target not in self.dead:
            target.sendall(data)


@pytest.mark.parametrize("way", ["ProxyJump gate,inner", "ProxyCommand ssh -W %h:%p gate"])
def test_a_jump_hosts_dead_master_is_passed_by(launch, start_sshd, tmp_path, way):
    sshd = start_sshd()
    network = port_to(launch, Silenced, sshd.port)
    hop = "HostName 127.0.0.1\nHostKeyAlias box"
    gate = f"Host gate\n{hop}\nPort {network._port}\nControlPath {tmp_path}/master"
    configure(tmp_path, f"{gate}\nHost inner\n{hop}\nPort {sshd.port}\nHost GpuBox\n{way}")
    open_master(launch, sshd, tmp_path, "gate")
    client = started(launch, sshd)
    network.silence()
    kill_ssh(client)
    assert goes_on(client)


def test_a_name_that_leads_to_another_machine_is_tried_again(launch, start_sshd, tmp_path):
    first = start_sshd()
    (folder := tmp_path / "second").mkdir()
    under = [*in_namespaces(launch, "--uts"), 'hostname node2; exec "$@"', "sh"]
    options = f"HostKey={tmp_path}/host_key", f"AuthorizedKeysFile={tmp_path}/user_key.pub"
    second = sshds.start(launch, folder, "127.0.0.1", under, *options)
    pool = port_to(launch, ForwardedPort, first.port)
    configure(tmp_path, f"Port {pool._port}")
    client = started(launch, first)
    pool.server.address = f"127.0.0.1:{second.port}"
    kill_ssh(client)
    wait_until(lambda: "This login reached node2, and the session is on" in client.stderr)
    assert not sshds.own_servers(second)
    pool.server.address = f"127.0.0.1:{first.port}"
    assert goes_on(client)


def test_a_domain_account_on_a_host_whose_tmp_is_read_only(launch, start_sshd, tmp_path):
    name = "CORP\\ann lee$"
    writable = launch.at_close.enter_context(tempfile.TemporaryDirectory(dir="/var/tmp"))
    with open("/etc/passwd") as accounts:
        (tmp_path / "passwd").write_text(f"{name}:*:0:0::{writable}:/bin/sh\n{accounts.read()}")
    mounts = f"{OWN_ACCOUNTS}; mount --rbind /tmp /tmp; mount -o remount,bind,ro /tmp"
    under = [*in_namespaces(launch, "--mount"), f'{mounts}; exec "$@"', "sh"]
    sshd = start_sshd("127.0.0.1", under, TMPDIR=writable, HOME=writable)
    kill_ssh(client := started(launch, sshd, target=f"ssh://{name}@GpuBox"))
    assert goes_on(client)
    assert f"Accepted publickey for {name}" in sshd.stderr.replace("\\\\", "\\")
