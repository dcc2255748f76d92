"""The server's gRPC against grpcio's client, and against peers that misbehave."""

import contextlib
import queue
import random
import socket

import ngh2
import numpy as np
import pytest
import raw
from processes import refused, wait_until

from pathways_plugin.protocol import messages
from pathways_plugin.rpc import framing


class Session:
    def __init__(self, channel, token):
        self.channel, self.token, self._requests = channel, token, queue.SimpleQueue()
        self.replies = channel.stream_stream(messages.SESSION)(
            iter(self._requests.get, None),
            metadata=[(messages.SESSION_HEADER, raw.session_metadata(token))],
        )
        self.send = self._requests.put
        self.id = self.call("init").init_response.session_id

    def call(self, kind, **fields):
        self.send(raw.request(1, kind, **fields).SerializeToString())
        return messages.Response.FromString(next(self.replies))

    def store(self, handle, size, chunks):
        header = messages.StoreMetadata(session_id=self.id, handle=handle, buffer_size=size)
        self.channel.stream_unary(messages.STORE)(
            (messages.HostBufferChunk(data=chunk).SerializeToString() for chunk in chunks),
            metadata=[(messages.STORE_HEADER, header.SerializeToString())],
        )

    def make_array(self, handle, size):
        fields = raw.spec((size,), dtype=np.dtype(np.uint8))
        self.call(
            "make_array_from_host_buffer", **fields, host_buffer_handle=handle, array_handle=handle
        )

    def lookup(self, handle):
        name = messages.HostBufferName(session_id=self.id, handle=handle).SerializeToString()
        chunks = self.channel.unary_stream(messages.LOOKUP)(name)
        return b"".join(messages.HostBufferChunk.FromString(chunk).data for chunk in chunks)


@pytest.fixture(scope="module")
def tls_server(shared_launch):
    return shared_launch.server("--tls-self-signed")


@pytest.fixture(params=["server", "tls_server"])
def session(request):
    server = request.getfixturevalue(request.param)
    with server.channel() as channel:
        opened = Session(channel, server.token)
        yield opened
        opened.send(None)


@pytest.mark.parametrize("size", [0, 1, 2**18, 2**18 + 1, 9_000_001])
def test_bytes_go_up_and_come_back(session, size):
    data = random.Random(size).randbytes(size)
    session.make_array(5, size)
    session.store(5, size, [data[at : at + 700_000] for at in range(0, size, 700_000)])
    session.call("copy_to_host_buffer", array_handle=5, host_buffer_handle=6)
    assert session.lookup(6) == data


@pytest.mark.parametrize("sent", [3, 5])
def test_a_size_that_lies_fails_the_upload_and_its_array(session, sent):
    session.make_array(5, 4)
    with refused("INVALID_ARGUMENT", f"announced 4 bytes, but has {sent}"):
        session.store(5, 4, [bytes(sent)])
    reply = session.call("check_value_ready", value_handles=[5])
    assert "announced 4 bytes" in reply.response_metadata.status.message


def test_sessions_do_not_see_each_others_handles(session):
    other = Session(session.channel, session.token)
    session.store(5, 1, [b"x"])
    session.make_array(5, 1)
    assert (
        "no array"
        in other.call("check_value_ready", value_handles=[5]).response_metadata.status.message
    )
    other.send(None)
    assert list(other.replies) == []


def test_bad_calls_are_refused_and_the_connection_goes_on(session):
    channel = session.channel
    with refused("UNIMPLEMENTED", "no method '/no/such'"):
        channel.unary_unary("/no/such")(
            b"", metadata=[("authorization", f"Bearer {session.token}")]
        )
    with refused("INVALID_ARGUMENT", "does not parse"):
        channel.unary_unary(messages.GET_VERSION)(b"\xff")
    with refused("RESOURCE_EXHAUSTED", "exceeds"):
        channel.unary_unary(messages.GET_VERSION)(bytes(2**23))
    with refused("FAILED_PRECONDITION", "protocol 0-0"):
        channel.unary_unary(messages.GET_VERSION)(b"")
    with refused("UNAUTHENTICATED", "no such session"):
        next(channel.unary_stream(messages.LOOKUP)(b""))
    with refused("INVALID_ARGUMENT", "no download with the handle 9"):
        session.lookup(9)
    with refused("INVALID_ARGUMENT", "cannot have -1 bytes"):
        session.store(5, -1, [])
    assert session.call("check_value_ready").HasField("check_value_ready_response")


def test_a_request_beyond_answering_ends_only_its_own_session(session):
    other = Session(session.channel, session.token)
    other.send(b"\xff\xff")
    with refused("INVALID_ARGUMENT", "does not parse"):
        next(other.replies)
    other.send(None)
    assert session.call("check_value_ready").HasField("check_value_ready_response")


def opening_bytes(empty_requests=0):
    """A valid start of a session, which leaves the server room for all its replies."""
    client = ngh2.Connection(ngh2.Role.CLIENT)
    client.initiate_connection({ngh2.Setting.INITIAL_WINDOW_SIZE: 2**30})
    client.set_local_window_size(2**30)
    headers = {":method": "POST", ":scheme": "http", ":authority": "x", ":path": messages.SESSION}
    headers[messages.SESSION_HEADER] = "CgQIGRAD"
    stream = client.send_request([(k.encode(), v.encode()) for k, v in headers.items()])
    for message in (raw.request(1, "init"), raw.request(2, "check_value_ready")):
        client.send_data(stream, framing.prefix(message.ByteSize()) + message.SerializeToString())
    if empty_requests:
        client.send_data(stream, framing.prefix(0) * empty_requests)
    return client.data_to_send()


def read_to_end(sock):
    return b"".join(iter(lambda: sock.recv(2**16), b""))


def test_corrupted_connections_harm_nothing(launch):
    server, randomness, answers = launch.server("--no-auth"), random.Random(0), []
    host, port = server.address.split(":")
    for flips in [0, *(randomness.randint(1, 4) for _ in range(500))]:
        data = bytearray(opening_bytes())
        for _ in range(flips):
            data[randomness.randrange(len(data))] = randomness.randrange(256)
        with (
            socket.create_connection((host, port), 30) as sock,
            contextlib.suppress(ConnectionError),
        ):
            sock.sendall(data)
            sock.shutdown(socket.SHUT_WR)
            answers.append(read_to_end(sock))
    assert b"pathways" in answers[0]
    wait_until(lambda: server.status()["sessions"] == [])
    assert "Traceback" not in server.stderr


@pytest.mark.parametrize("ending", ["kill", "close"])
def test_a_peer_that_never_reads_holds_up_only_itself(launch, ending):
    server = launch.server("--no-auth", listen="unix:s")
    with socket.socket(socket.AF_UNIX) as sock:
        sock.connect(server.address.removeprefix("unix:"))
        sock.sendall(opening_bytes(empty_requests=10_000))
        wait_until(lambda: server.status()["sessions"])
        assert (
            launch.program("print(jnp.add(1, 2))", target=server.target).succeeds().stdout == "3\n"
        )
        if ending == "kill":
            launch.pathways("kill", server.target, 1).succeeds()
        else:
            sock.close()
        wait_until(lambda: server.status()["sessions"] == [])
        if ending == "kill":
            answers = read_to_end(sock)
            assert 0 < answers.count(b"it is empty") < 10_000  # The socket was full.
    assert "Traceback" not in server.stderr
