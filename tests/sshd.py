"""A real sshd, and the settings under which a client reaches it."""

import contextlib
import getpass
import os
import shlex
import shutil
import signal
import sys
import tempfile

import psutil
from processes import OFFLINE, PATHWAYS, free_port, wait_until

SSHD = shutil.which("sshd", path=f"{os.environ['PATH']}:/usr/sbin")

# Shell text for a mount namespace: gives it the file `passwd`, on a copy of /etc. A mount on that
# one file would go whenever another test's useradd replaced it.
OWN_ACCOUNTS = (
    "mkdir etc; mount -t tmpfs -o mode=755 none etc; cp -a /etc/. etc || true; "
    "install -m 644 passwd etc; mount --bind etc /etc"
)


def start(launch, tmp_path, host="127.0.0.1", under=(), *options, **variables):
    """Gives its process, with the `client` settings under which `ssh://GpuBox` reaches it.
    `variables` are for its logins. By default a server there exits as soon as it is idle."""
    if os.geteuid() == 0:
        os.makedirs("/run/sshd", exist_ok=True)
    for key in ("host_key", "user_key"):
        launch.command(
            "ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", tmp_path / key
        ).succeeds()
    port = free_port()
    temporary = launch.at_close.enter_context(tempfile.TemporaryDirectory())  # Short, for sockets.
    (home := tmp_path / "box").mkdir(exist_ok=True)
    (tmp_path / ".gitignore").write_text(
        "/box\n"
    )  # Programs beside it take this for their project.
    own = {"TMPDIR": temporary, "HOME": home}
    own |= {"PATH": f"{os.path.dirname(sys.executable)}:/usr/bin:/bin", "CUDA_VISIBLE_DEVICES": ""}
    own |= {"PATHWAYS_SSH_IDLE_SECS": 0, **OFFLINE, **variables}
    settings = " ".join(f'"{name}={value}"' for name, value in own.items() if value is not None)
    options = [
        *options,
        f"SetEnv={settings}",
        f"ListenAddress={host}:{port}",
        f"HostKey={tmp_path}/host_key",
        f"AuthorizedKeysFile={tmp_path}/user_key.pub",
        *("StrictModes=no", "PidFile=none", "UsePAM=no"),
    ]
    sshd = launch.command(*under, SSHD, "-De", "-f", "/dev/null", *(f"-o{o}" for o in options))
    (tmp_path / "known").write_text(f"box {(tmp_path / 'host_key.pub').read_text()}")
    (tmp_path / "config").write_text(
        f"""
        Host GpuBox gpubox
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
    sshd.port = port
    sshd.temporary = temporary
    launch.at_close.callback(stop_servers, sshd)
    sshd.client = {
        "target": "ssh://GpuBox",
        "PATH": f"{ssh.parent}:{os.environ['PATH']}",
        "PATHWAYS_SSH_COMMAND": shlex.join(PATHWAYS),
    }
    wait_until(lambda: "Server listening" in sshd.stderr)
    return sshd


def without_a_command(sshd):
    """A client's settings under which it looks for `pathways` on the host, as by default."""
    return {**sshd.client, "PATHWAYS_SSH_COMMAND": None}


def own_servers(sshd):
    """The servers that were started through it. As daemons, they are not among its children."""
    return [
        process
        for process in psutil.process_iter(["cmdline", "environ"])
        if "--own" in (process.info["cmdline"] or [])
        and (process.info["environ"] or {}).get("SSH_CONNECTION", "").endswith(f" {sshd.port}")
    ]


def stop_servers(sshd):
    for process in own_servers(sshd):
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(signal.SIGINT)
    wait_until(lambda: not own_servers(sshd))
