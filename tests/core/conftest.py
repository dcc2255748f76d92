import pytest
from peer import Peer

from pathways_plugin.runtime.cache import ProgramCache
from pathways_plugin.runtime.machine import Machine
from pathways_plugin.server.limits import Limits
from pathways_plugin.server.session import Host


@pytest.fixture(scope="session")
def machine(local):
    return Machine(local[0].client, ProgramCache(2**26))


@pytest.fixture
def connect(machine):
    peers = []

    def connect(on=machine, **limits):
        peers.append(Peer(Host(on, Limits(**limits))))
        return peers[-1]

    yield connect
    for peer in peers:
        if not peer.session.closed:
            peer.session.close()


@pytest.fixture
def peer(connect):
    return connect()
