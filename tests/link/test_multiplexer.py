"""Both ends of a link in one process, with no JAX: what goes in comes out, whatever breaks."""

import concurrent.futures
import contextlib
import dataclasses
import queue
import random
import socket
import types

import pytest
from processes import wait_until

from pathways_plugin.common.users import Users
from pathways_plugin.link import endings, multiplexer, wire_format
from pathways_plugin.link.channel import Channel
from pathways_plugin.link.far_end import Links
from pathways_plugin.link.resend_buffer import ResendBuffer
from pathways_plugin.link.transport import Transport
from pathways_plugin.link.wire_format import Kind, LinkReply, LinkRequest, ProtocolError

pytestmark = [pytest.mark.any_server, pytest.mark.any_jax]

OPEN = LinkRequest("open", "sesame", "s" * 32, 60.0)


class Server:
    """A far end. `channels` gets the socket of each channel that is opened."""

    def __init__(self, stack):
        self._stack, self.channels = stack, queue.SimpleQueue()
        self.links = Links(self, Users("sesame"), 60)

    def adopt(self, sock, link):
        sock.settimeout(30)
        self.channels.put(self._stack.enter_context(sock))

    def dial(self, request):
        near, far = socket.socketpair()
        self._stack.enter_context(near).settimeout(30)
        assert self.links.take(types.SimpleNamespace(socket=far), request.encode())
        transport = Transport(near)
        return transport, transport.read_greeting(LinkReply)


class Client(multiplexer.Multiplexer):
    """A near end, which resumes at once unless it `waits`."""

    def __init__(self, server, stack):
        super().__init__(60)
        self._server, self._stack, self._numbers = server, stack, iter(range(1, 9999))
        self.waits, self.resumed = False, 0
        transport, reply = server.dial(OPEN)
        self.request = dataclasses.replace(OPEN, intent="resume", instance=reply.instance)
        self.call(self.attach, transport, 0)

    def open(self):
        """Gives both ends of a new channel."""
        ours, theirs = socket.socketpair()
        number = next(self._numbers)
        self.call(lambda: (Channel(self, number, ours), self.send(Kind.OPEN, number)))
        theirs.settimeout(30)
        return self._stack.enter_context(theirs), self._server.channels.get(timeout=30)

    def break_connection(self):
        """Whatever is on its way is lost."""
        self.call(self._break, "a test")

    def on_down(self, problem, was_closed):
        if not self.waits:
            self.resumed += 1
            request = dataclasses.replace(
                self.request, attempt=self.resumed, received=self.received
            )
            transport, reply = self._server.dial(request)
            self.attach(transport, reply.received)


@pytest.fixture
def ends():
    with contextlib.ExitStack() as stack:
        client = Client(server := Server(stack), stack)
        yield client, server
        client.waits = True
        client.call(client.end, "")
        server.dial(dataclasses.replace(client.request, intent="end"))
        wait_until(lambda: client.loop.is_closed() and not server.links)


def receive(sock, size):
    with sock.makefile("rb") as file:
        return file.read(size)


def fill(sock):
    """Writes until the link stops taking bytes. Gives how many it took."""
    sock.settimeout(1)
    total = 0
    with contextlib.suppress(TimeoutError):
        while total < 2**28:
            total += sock.send(bytes(2**18))
    sock.settimeout(30)
    return total


@pytest.mark.parametrize("seed", range(3))
def test_every_byte_arrives_once_and_in_order(ends, seed):
    client, rng = ends[0], random.Random(seed)
    pairs = [client.open() for _ in range(4)]
    streams = [
        (*pair[::way], rng.randbytes(rng.choice([9, 2**16, 20_000_000])))
        for pair in pairs
        for way in (1, -1)
    ]
    with concurrent.futures.ThreadPoolExecutor(16) as pool:
        results = [pool.submit(receive, target, len(data)) for _, target, data in streams]
        for source, _, data in streams:
            pool.submit(source.sendall, data)
        while concurrent.futures.wait(results, rng.uniform(0, 0.01)).not_done:
            client.break_connection()
    assert [
        result.result() == stream[2] for result, stream in zip(results, streams, strict=True)
    ] == [True] * 8
    assert client.resumed


def test_a_channel_that_is_not_read_is_bounded_and_holds_up_no_other(ends):
    (stalled, unread), (near, far) = ends[0].open(), ends[0].open()
    taken = fill(stalled)
    assert taken < wire_format.WINDOW_BYTES + 2**23
    near.sendall(b"past it")
    assert receive(far, 7) == b"past it"
    stalled.close()
    assert len(receive(unread, -1)) == taken


def test_a_link_that_is_down_buffers_only_so_much(ends, monkeypatch):
    monkeypatch.setattr(multiplexer, "MAX_UNACKNOWLEDGED_BYTES", 2**20)
    client = ends[0]
    near, far = client.open()
    client.waits = True
    client.break_connection()
    wait_until(lambda: not client.transport)
    assert (taken := fill(far)) < 2**22
    client.waits = False
    client.call(client.on_down, "", False)
    assert len(receive(near, taken)) == taken


@pytest.mark.parametrize("intent", ["resume", "end"])
def test_only_its_own_client_can_resume_or_end_a_link(ends, intent):
    client, server = ends
    near, far = client.open()
    for change, refusal in [
        ({"token": "guess"}, "The token is wrong"),
        ({"token": ""}, "The server wants a token"),
        ({"secret": "t" * 32}, endings.UNKNOWN),
        ({"instance": "other"}, endings.RESTARTED),
    ]:
        request = dataclasses.replace(client.request, intent=intent, attempt=5, **change)
        assert server.dial(request)[1].refusal.startswith(refusal)
    for request in (OPEN, client.request):  # Its name a second time, and an attempt that came late.
        with pytest.raises(ConnectionResetError):
            server.dial(request)
    near.sendall(b"undisturbed")
    assert (receive(far, 11), client.resumed) == (b"undisturbed", 0)


@pytest.mark.parametrize("intent", ["resume", "end"])
def test_another_user_cannot_resume_or_end_a_link_even_with_its_secret(ends, intent, tmp_path):
    client, server = ends
    near, far = client.open()
    server.links.users.file = tmp_path / "users"
    token = server.links.users.add("bob", is_admin=True)
    request = dataclasses.replace(client.request, intent=intent, attempt=5, token=token)
    assert server.dial(request)[1].refusal == "This link is another user's."
    near.sendall(b"undisturbed")
    assert (receive(far, 11), client.resumed) == (b"undisturbed", 0)


@pytest.mark.parametrize(
    ("frames", "problem"),
    [
        ([(9, 0, 0)], "a frame is of kind 9"),
        ([(Kind.ACKNOWLEDGE, 0, 10**6)], "it acknowledged 1000000 bytes"),
        ([(Kind.OPEN, 1, 0)] * 2, "it opened a channel twice"),
        ([(Kind.OPEN, 1, 0), (Kind.CREDIT, 1, 1)], "credit for more than was sent"),
        ([(Kind.OPEN, 1, 0), (Kind.DATA, 1, 2**25)], "it sent past a channel's window"),
    ],
)
def test_a_peer_that_breaks_the_protocol_loses_its_link_and_is_told_why(frames, problem):
    with contextlib.ExitStack() as stack:
        transport, reply = (server := Server(stack)).dial(OPEN)
        with contextlib.suppress(ConnectionError):
            transport.socket.sendall(b"".join(wire_format.frame(*f) for f in frames) + bytes(2**25))
        wait_until(lambda: not server.links)
        again = dataclasses.replace(OPEN, intent="resume", instance=reply.instance, attempt=1)
        assert problem in server.dial(again)[1].refusal


def test_bytes_that_were_acknowledged_cannot_be_asked_for_again():
    buffer = ResendBuffer()
    buffer.add(b"abcdef")
    buffer.take(1)
    buffer.acknowledge(2)
    with pytest.raises(ProtocolError, match="it has 1 bytes, but acknowledged 2"):
        buffer.rewind(1)
    buffer.rewind(3)
    assert (buffer.take(9), len(buffer)) == (b"def", 3)
