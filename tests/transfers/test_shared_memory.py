"""Whose memory a peer can have us read: its own, and no other process's."""

import os
import socket
import sys

import pytest

from pathways_plugin.transfers import shared_memory

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has the copy")

PEER = """
import socket, sys
from pathways_plugin.transfers import shared_memory
family, address = eval(sys.argv[1])
(sock := socket.socket(family)).connect(address)
shared_memory.allow_child(int(sys.argv[2]))
print(shared_memory.challenge())
input()
"""


@pytest.mark.parametrize("family", [socket.AF_UNIX, socket.AF_INET], ids=["unix", "tcp"])
def test_the_process_is_the_sockets_peer_whatever_it_claims(launch, family, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    address = "socket" if family == socket.AF_UNIX else ("127.0.0.1", 0)
    with socket.create_server(address, family=family) as listener:
        where = repr((int(family), listener.getsockname()))
        peer = launch.command(sys.executable, "-c", PEER, where, os.getpid())
        honest = peer.read_line()
        with listener.accept()[0] as sock:
            assert shared_memory.readable_peer(sock, honest) == peer.pid
            # This is a true challenge of a process that we can read, but it is not the peer.
            assert shared_memory.readable_peer(sock, shared_memory.challenge()) is None
            for malformed in ("", "1:2", "-1:0:x", f"{2**70}:0:x", honest + "x"):
                assert shared_memory.readable_peer(sock, malformed) is None


def test_a_forks_challenge_is_not_its_parents(launch):
    code = """
        from pathways_plugin.transfers import shared_memory
        parents = shared_memory.challenge()
        if not os.fork():
            print(shared_memory.readable(parents, os.getpid()), flush=True); os._exit(0)
        os.wait()
    """
    assert launch.program(code).succeeds().stdout == "None\n"
