import functools

import network as networks
import pytest
import sshd


@pytest.fixture
def network(launch):
    if not networks.is_available():
        pytest.skip("needs root, iproute2 and /dev/net/tun")
    return networks.Network(launch)


@pytest.fixture
def start_sshd(launch, tmp_path):
    if not sshd.SSHD:
        pytest.skip("needs the program sshd")
    return functools.partial(sshd.start, launch, tmp_path)
