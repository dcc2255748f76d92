"""Test hosts in network namespaces of their own.

Run as a program, this is the slow link: it carries packets between two TUN devices.
"""

import fcntl
import heapq
import itertools
import json
import math
import os
import select
import shutil
import struct
import subprocess
import sys
import time

LAPTOP, BOX = "10.77.0.1", "10.77.0.2"
_TUNSETIFF, _TUN_WITHOUT_HEADER = 0x400454CA, 0x1001


def is_available():
    tools = all(map(shutil.which, ["ip", "unshare", "nsenter"]))
    return tools and os.geteuid() == 0 and os.path.exists("/dev/net/tun")


class Lan:
    """Hosts on a bridge. The hub has the address HUB, and can be this process's own namespace."""

    HUB = "10.78.0.1"

    def __init__(self, launch, count, hub_is_here=False):
        def namespace():
            holder = launch.command("unshare", "--net", "sh", "-c", "echo; exec cat")
            holder.read_line()
            return ["nsenter", "--net", "--target", str(holder.pid)]

        self.hub = [] if hub_is_here else namespace()
        self.hosts = [namespace() for _ in range(count)]
        _ip(
            self.hub,
            "link set lo up",
            # Or the hub's hardware address would change as hosts leave, and cut the others off.
            "link add lan address 02:00:00:00:00:01 type bridge",
            f"addr add {self.HUB}/24 dev lan",
            "link set lan up",
        )
        for index, host in enumerate(self.hosts):
            _ip(
                self.hub,
                f"link add to{index} type veth peer name eth netns {host[-1]}",
                f"link set to{index} master lan up",
            )
            _ip(
                host,
                "link set lo up",
                f"addr add 10.78.0.{index + 2}/24 dev eth",
                "link set eth up",
            )

    def set_connected(self, index, connected):
        """Off the bridge, its packets vanish without a word."""
        _ip(self.hub, f"link set to{index} {'master lan' if connected else 'nomaster'}")


def _ip(under, *steps):
    subprocess.run([*under, "ip", "-batch", "-"], input="\n".join(steps).encode(), check=True)


class Network:
    """A laptop and a box, with a link between them that can be cut."""

    def __init__(self, launch, round_trip=0.020, up_rate=math.inf):
        """`up_rate` is in bytes a second, from the laptop."""
        shape = round_trip / 2, up_rate
        self._link = launch.command("unshare", "--net", sys.executable, __file__, *shape)
        self._host = 1  # The last part of the laptop's address.
        pids = self._link.read_line().split()
        self.laptop, self.box = (["nsenter", "--net", "--target", pid] for pid in pids)

    def bytes_sent(self):
        """By the laptop, with every header."""
        return self._counters()["tx"]["bytes"]

    def bytes_received(self):
        return self._counters()["rx"]["bytes"]

    def _counters(self):
        shown = subprocess.check_output([*self.laptop, "ip", "-j", "-s", "link", "show", "near"])
        return json.loads(shown)[0]["stats64"]

    def cut_or_mend(self):
        self._link.resume()
        self._link.read_line()

    def reset_connections(self):
        kill = ["ss", "--kill", "--tcp", "state", "established"]
        subprocess.run([*self.box, *kill], check=True, capture_output=True)

    def move_laptop(self):
        """Gives it a new address, as another Wi-Fi network would."""
        old, self._host = self._host, self._host % 200 + 10
        _ip(
            self.laptop,
            f"addr del 10.77.0.{old}/24 dev near",
            f"addr add 10.77.0.{self._host}/24 dev near",
        )


def _device(name):
    descriptor = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(descriptor, _TUNSETIFF, struct.pack("16sH", name, _TUN_WITHOUT_HEADER))
    return descriptor


def _main(one_way, up_rate):
    near, far = _device(b"near"), _device(b"far")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    box = subprocess.Popen(["unshare", "--net", "sh", "-c", "echo; exec cat"], **pipes)
    box.stdout.readline()
    subprocess.check_call(["ip", "link", "set", "far", "netns", str(box.pid)])
    for pid, name, address in ((os.getpid(), "near", LAPTOP), (box.pid, "far", BOX)):
        under = ["nsenter", "--net", "--target", str(pid)]
        _ip(
            under,
            "link set lo up",
            f"addr add {address}/24 dev {name}",
            f"link set {name} up mtu 9000",
        )
    print(os.getpid(), box.pid, flush=True)
    travelling, is_cut = [], False
    order, line_free_at = itertools.count(), 0
    while True:
        wait = max(travelling[0][0] - time.monotonic(), 0) if travelling else None
        for source in select.select([0, near, far], [], [], wait)[0]:
            if not (data := os.read(source, 2**16)):
                return
            if source == 0:
                print(is_cut := not is_cut, flush=True)
            elif not is_cut:
                leaves_at = time.monotonic()
                if source == near:
                    leaves_at = line_free_at = max(leaves_at, line_free_at) + len(data) / up_rate
                packet = leaves_at + one_way, next(order), near + far - source, data
                heapq.heappush(travelling, packet)
        while travelling and travelling[0][0] <= time.monotonic():
            os.write(*heapq.heappop(travelling)[2:])


if __name__ == "__main__":
    _main(*map(float, sys.argv[1:]))
