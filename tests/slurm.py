"""A real Slurm: a controller and two nodes, each with its own network, host name and processes."""

import os
import shutil
import stat
import subprocess

import network
import processes

NODES = {"n1": "10.78.0.2", "n2": "10.78.0.3"}
_SYSTEM_PATH = f"{os.environ['PATH']}:/usr/sbin"
_CONFIGURATION = """\
ClusterName=test
SlurmctldHost=hub
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmctldPidFile={folder}/hub.pid
SlurmdSpoolDir={folder}/spool-%n
SlurmdPidFile={folder}/%n.pid
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1
# For a busy machine.
MessageTimeout=60
KillWait=120
# Each node has room for two jobs, whatever this machine has.
SlurmdParameters=config_overrides
GresTypes=gpu
NodeName=n[1-2] CPUs=2 Gres=gpu:2
PartitionName=all Nodes=ALL Default=YES
"""
# Its first process ends with its standard input, and the kernel then ends all the others.
_HOST = 'hostname "$1"; mount --bind "$2" /etc/hosts; shift 2; "$@" >&2 & exec cat'


def is_available():
    programs = "munged", "slurmctld", "slurmd", "sbatch"
    return network.is_available() and all(shutil.which(p, path=_SYSTEM_PATH) for p in programs)


class Slurm:
    def __init__(self, launch, folder):
        self._launch, self._folder, self._lan = launch, folder, network.Lan(launch, len(NODES))
        self._settings = {"SLURM_CONF": folder / "slurm.conf", "PATH": _SYSTEM_PATH}
        (folder / "slurm.conf").write_text(_CONFIGURATION.format(folder=folder))
        # Nothing here uses cgroups, but slurmd 22.05 stops if it cannot tell their version.
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        for index in range(2):  # Slurm takes any device file for a GPU.
            os.mknod(folder / f"gpu{index}", stat.S_IFCHR, os.makedev(1, 3))
        (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-1]\n")
        self.hub = self._lan.hub
        (key := folder / "munge.key").write_bytes(os.urandom(128))
        key.chmod(0o400)
        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
        socket = folder / "munge.socket"
        self._start("hub", self._lan.hub, "munged", "-F", "--force", f"--socket={socket}", *files)
        processes.wait_until(socket.exists)
        self._start("hub", self._lan.hub, "slurmctld", "-D", "-c")
        self.nodes = {
            name: self._start(name, under, "slurmd", "-D")
            for name, under in zip(NODES, self._lan.hosts, strict=True)
        }
        processes.wait_until(lambda: self.run("sinfo", "-ho", "%D %t") == "2 idle", seconds=90)

    def _start(self, name, under, *daemon):
        # As on Debian, a host's own name stands for a loopback address.
        addresses = {"localhost": "127.0.0.1", "hub": self._lan.HUB, **NODES, name: "127.0.1.1"}
        hosts = self._folder / f"{name}.hosts"
        hosts.write_text("".join(f"{ip} {host}\n" for host, ip in addresses.items()))
        alone = "unshare", "--uts", "--pid", "--fork", "--mount-proc", "--kill-child"
        command = *under, *alone, "sh", "-c", _HOST, "sh", name, hosts, *daemon
        return self._launch.command(*command, **self._settings)

    def run(self, *command, **variables):
        """One of Slurm's commands, on the controller's host. Gives its output."""
        inside = 'mount --bind "$0" /etc/hosts; exec "$@"', self._folder / "hub.hosts"
        done = subprocess.run(
            list(map(str, [*self._lan.hub, "unshare", "--mount", "sh", "-c", *inside, *command])),
            env=processes.environment(**self._settings | variables),
            cwd=self._folder,
            capture_output=True,
            text=True,
            timeout=90,
        )
        return done.stdout.strip() if done.returncode == 0 else f"failed: {done.stderr}"
