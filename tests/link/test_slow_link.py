"""A laptop and a box, in network namespaces with a 20 ms round trip."""

import os
import signal

import link_chaos
import pytest
from network import BOX
from processes import TRAIN, is_gone, private_folders, wait_until
from sshd import own_servers

pytestmark = pytest.mark.slow


@pytest.fixture(params=["ssh", "tls"])
def start_box(request, launch, network, tmp_path):
    """Gives the box's main process, with settings for a `client` and a test that it `is_idle`."""

    def start(link_timeout=3600):
        if request.param == "ssh":
            box = request.getfixturevalue("start_sshd")(BOX, network.box)
            box.is_idle = lambda: not own_servers(box)
        else:
            flags = ["--tls-self-signed", "--link-timeout", link_timeout]
            box = launch.server(*flags, listen=f"{BOX}:0", under=network.box)
            box.client = {
                "target": box.target,
                "PATHWAYS_TOKEN": box.token,
                "PATHWAYS_CA_FILE": box.found.certificate_file,
                "XDG_STATE_HOME": tmp_path,
            }
            box.is_idle = lambda: box.stderr.count(" began") == box.stderr.count(" ended.")
        box.client |= {"under": network.laptop, "PATHWAYS_LINK_TIMEOUT_SECS": link_timeout}
        return box

    return start


@pytest.fixture(scope="module")
def plain(shared_launch):
    return shared_launch.script(TRAIN, "--epochs", 3, JAX_PLATFORMS="cpu").succeeds().stdout


def test_the_training_example_leaves_nothing_behind_however_it_ends(launch, start_box, plain):
    box = start_box()
    lasting = set(box.children())  # A server's shared device process outlives sessions.
    for ending in (None, signal.SIGINT, signal.SIGKILL):
        client = launch.script(TRAIN, "--epochs", 1000 if ending else 3, **box.client)
        start = [client.read_line(), client.read_line()]
        children = {*client.children(), *box.children()} - lasting
        folders = private_folders(children)
        assert any(map(os.path.exists, folders))
        assert not box.is_idle()
        if ending:
            (os.killpg if ending == signal.SIGINT else os.kill)(client.pid, ending)
            client.fails()
        else:
            assert start + client.succeeds().stdout.splitlines() == plain.splitlines()
        wait_until(lambda children=children: all(map(is_gone, children)) and box.is_idle())
        assert not any(map(os.path.exists, folders))


@pytest.mark.parametrize(("route", "faults"), [("ssh", 4), ("tls", 3)])
def test_a_short_run_with_each_kind_of_fault(network, start_sshd, route, faults):
    assert len(link_chaos.run(route, faults, seed=0)[1]) == faults


def test_both_sides_give_up_on_a_dead_link(launch, network, start_box):
    box = start_box(link_timeout=4)
    client = launch.program(
        "y = jax.lax.fori_loop(0, 2**31 - 1, lambda i, x: jnp.sin(x) + 1, 1.0)\n"
        "print('waiting'); y.block_until_ready()",
        **box.client,
    )
    client.read_line()
    children = client.children()
    network.cut_or_mend()
    assert "JaxRuntimeError: UNAVAILABLE: This session timed out" in client.fails().stderr
    wait_until(lambda: all(map(is_gone, children)) and box.is_idle())
