import getpass
import os
import shlex
import shutil

import network as networks
import pytest
from processes import PATHWAYS, free_port, wait_until

SSHD = shutil.which("sshd", path=f"{os.environ['PATH']}:/usr/sbin")


@pytest.fixture
def network(launch):
    if not networks.is_available():
        pytest.skip("needs root, iproute2 and /dev/net/tun")
    return networks.Network(launch)


@pytest.fixture
def start_sshd(launch, tmp_path):
    """Gives a real sshd, with the `client` settings under which `ssh://GpuBox` reaches it."""
    if not SSHD:
        pytest.skip("needs the program sshd")

    def start(host="127.0.0.1", under=(), *options):
        if os.geteuid() == 0:
            os.makedirs("/run/sshd", exist_ok=True)
        for key in ("host_key", "user_key"):
            launch.command("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key).succeeds()
        port = free_port()
        options = [
            *options,
            f"ListenAddress={host}:{port}",
            f"HostKey={tmp_path}/host_key",
            f"AuthorizedKeysFile={tmp_path}/user_key.pub",
            *("StrictModes=no", "PidFile=none", "UsePAM=no"),
        ]
        sshd = launch.command(*under, SSHD, "-De", "-f", "/dev/null", *(f"-o{o}" for o in options))
        (tmp_path / "known").write_text(f"box {(tmp_path / 'host_key.pub').read_text()}")
        (tmp_path / "config").write_text(
            f"""
            Host GpuBox
              HostName {host}
              Port {port}
              User {getpass.getuser()}
              HostKeyAlias box
            Host *
              IdentityFile {tmp_path}/user_key
              IdentityAgent none
              UserKnownHostsFile {tmp_path}/known
              BatchMode yes
            """
        )
        # ssh takes no variable that names its configuration.
        (ssh := tmp_path / "bin/ssh").parent.mkdir()
        ssh.write_text(f'#!/bin/sh\nexec {shutil.which("ssh")} -F {tmp_path}/config "$@"\n')
        ssh.chmod(0o755)
        sshd.client = {
            "target": "ssh://GpuBox",
            "PATH": f"{ssh.parent}:{os.environ['PATH']}",
            "PATHWAYS_SSH_COMMAND": f"CUDA_VISIBLE_DEVICES= {shlex.join(PATHWAYS)}",
        }
        wait_until(lambda: "Server listening" in sshd.stderr)
        return sshd

    return start
