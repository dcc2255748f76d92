"""What workers send each other holds no secret and no pickle."""

import contextlib
import io
import os
import queue
import socket

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pathways_plugin.cluster import membership_pb2 as pb
from pathways_plugin.cluster.worker import peer_format, peers, spill_file, spill_transfer
from pathways_plugin.common.errors import Code, StatusError
from pathways_plugin.common.specs import STRING

pytestmark = pytest.mark.any_jax

SECRET = b"the job's secret"


def encoded(value):
    return b"".join(peer_format.encode((7, "piece"), value))


@pytest.mark.parametrize(
    "value",
    [
        np.arange(12, dtype=ml_dtypes.bfloat16).reshape(3, 4).T[1:],
        np.array(3, ml_dtypes.int4),
        np.zeros((0, 2), bool),
        np.array([["é", ""]], STRING),
    ],
)
def test_an_array_comes_whole(value):
    key, got = peer_format.read(io.BytesIO(encoded(value)))
    assert key == (7, "piece")
    np.testing.assert_array_equal(got, value, strict=True)


@given(st.integers(0, 80), st.binary(max_size=3), st.sampled_from([np.ones(3), None]))
def test_damage_is_an_os_error_and_nothing_else(place, junk, value):
    data = encoded(value)
    with contextlib.suppress(OSError):
        key, _ = peer_format.read(io.BytesIO(data[:place] + junk + data[place + 1 :]))
        assert isinstance(key, tuple)


def test_an_answer_is_good_for_one_challenge_only():
    listener, arrived = socket.create_server(("127.0.0.1", 0)), queue.SimpleQueue()
    network = peers.TcpNetwork(0, listener, {}, SECRET, print)
    network.inbox.deliver = lambda key, value: arrived.put(value)

    def call(answer_to, value):
        with socket.create_connection(listener.getsockname(), 30) as sock:
            answer = answer_to(sock.recv(peer_format.CHALLENGE_BYTES))
            sock.sendall(answer + encoded(value))
            sock.shutdown(socket.SHUT_WR)
            with contextlib.suppress(ConnectionResetError):
                sock.recv(1)
        return answer

    error = StatusError(Code.ABORTED, "no")
    overheard = call(lambda challenge: peer_format.answer(SECRET, challenge, 1, 0), error)
    call(lambda challenge: overheard, None)
    call(lambda challenge: peer_format.answer(b"a guess", challenge, 1, 0), None)
    assert SECRET not in overheard
    assert (str(arrived.get_nowait()), arrived.empty()) == (str(error), True)


def test_a_spill_file_goes_only_to_whoever_has_the_secret():
    source, copy = spill_file.MemoryFile(), spill_file.MemoryFile()
    os.write(source.descriptor, data := os.urandom(2**21 + 1))
    offer = spill_transfer.offer("127.0.0.1", {7: source}.get)
    with socket.create_connection(("127.0.0.1", offer.port), 30) as plain:
        plain.sendall(offer.secret.encode())
        with contextlib.suppress(ConnectionResetError), plain.makefile("rb") as stream:
            assert len(stream.read()) < 100
    wrong = pb.Leaving(port=offer.port, secret="0" * len(offer.secret))
    with pytest.raises(OSError, match="certificate"):
        spill_transfer.fetch(pb.Fetch(address="127.0.0.1", offer=wrong), 7, copy.descriptor)
    spill_transfer.fetch(pb.Fetch(address="127.0.0.1", offer=offer), 7, copy.descriptor)
    assert os.pread(copy.descriptor, 2**22, 0) == data
