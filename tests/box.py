"""A laptop and a box that share no files, with a real sshd between them."""

import os
import shlex
import sys

import sshd
from network import BOX, Network
from processes import PATHWAYS

_HIDE = 'mount -t tmpfs none "$0" && cd "$1" && shift && exec "$@"'


class Box:
    """`laptop` and `home` are folders that only the one or the other can see."""

    def __init__(self, launch, folder, round_trip=0.040, **variables):
        self._launch, self.network = launch, Network(launch, round_trip)
        self.laptop, self.home = folder / "laptop", folder / "box"
        self.laptop.mkdir()
        under = [*self.network.box, "unshare", "-m", "sh", "-c", _HIDE, self.laptop, folder]
        variables = {"PATHWAYS_SSH_IDLE_SECS": 600, **variables}
        self.sshd = sshd.start(launch, folder, BOX, under, **variables)

    def command(self, *words, folder=None, **variables):
        """On the laptop."""
        hide = ["unshare", "-m", "sh", "-c", _HIDE, self.home, folder or self.laptop]
        settings = {
            "JAX_PLATFORMS": "proxy",
            "JAX_BACKEND_TARGET": "ssh://GpuBox",
            "PATHWAYS_SSH_COMMAND": shlex.join(PATHWAYS),
            "PATH": f"{os.path.dirname(sys.executable)}:{self.sshd.client['PATH']}",
        }
        return self._launch.command(*self.network.laptop, *hide, *words, **settings | variables)

    def pathways(self, *words, **settings):
        return self.command(*PATHWAYS, *words, **settings)

    def python(self, *words, **settings):
        return self.command(sys.executable, *words, **settings)
