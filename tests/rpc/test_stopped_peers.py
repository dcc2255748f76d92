"""No sender waits for a peer that has stopped reading, and that peer later gets every byte."""

import concurrent.futures
import contextlib
import queue
import socket
import ssl

import ngh2
import pytest
from processes import wait_until

from pathways_plugin.common.address import TcpAddress, UnixAddress
from pathways_plugin.common.errors import Code, StatusError
from pathways_plugin.link import certificates
from pathways_plugin.rpc import framing, http2, sockets
from pathways_plugin.rpc.handlers import Streaming
from pathways_plugin.rpc.listener import Listener

pytestmark = [pytest.mark.any_jax, pytest.mark.timeout(60)]

LARGE = bytes(range(256)) * 2**16  # 16 MiB, which no socket's buffers hold.


class Peer:
    """It gives the server unlimited credit, and reads only when the test says so."""

    def __init__(self, sock):
        self.socket, self._h2 = sock, http2.client(2**31 - 1, 2**18)
        self._stream = self._h2.send_request(http2.request_headers("/test", {}))
        self.send(b"")
        self._h2.receive_data(sock.recv(2**10))  # The server's settings.

    def send(self, data):
        self._h2.send_data(self._stream, data)
        self.socket.sendall(self._h2.data_to_send())

    def ping(self):
        self._h2.ping(bytes(8))
        self.send(b"")

    @property
    def unsent_bytes(self):
        return self._h2.queued_body_size()

    def read_to_end(self):
        """The call's messages, and its status."""
        reader = framing.MessageReader((messages := []).append, 2**30)
        while True:
            self._h2.receive_data(self.socket.recv(2**20))
            for event in self._h2.events():
                if type(event) is ngh2.DataReceived:
                    reader.feed(event.data)
                elif type(event) is ngh2.TrailersReceived:
                    return messages, http2.ending_in(event.headers).code
            self.socket.sendall(self._h2.data_to_send())


@pytest.fixture(params=["unix", "tcp", "tls", "shared reader"])
def connect(request, tmp_path):
    """Gives a peer, the server's end of its call, and a queue of the messages that it has sent."""
    kind, calls = request.param, queue.SimpleQueue()

    def route(call):
        if kind == "shared reader":
            call.connection.share_reader()
        calls.put((call, received := queue.SimpleQueue()))
        return Streaming(call, framing.MessageReader(received.put, 2**20))

    def connect():
        sock = stack.enter_context(sockets.connect(listener.address, 30))
        if kind == "tls":
            sock = stack.enter_context(trust.wrap_socket(sock, server_hostname="localhost"))
        return Peer(sock), *calls.get(timeout=30)

    at = UnixAddress(str(tmp_path / "s")) if kind == "unix" else TcpAddress("127.0.0.1", 0)
    with contextlib.closing(Listener(at, 90)) as listener, contextlib.ExitStack() as stack:
        if kind == "tls":
            made = certificates.Certificate(tmp_path / "c", tmp_path / "k")
            certificates.make(made, ["localhost"])
            listener.tls = made.context("h2")
            trust = ssl.create_default_context(cafile=made.file)
        listener.listen()
        listener.start(route)
        yield connect


def framed(message):
    return framing.prefix(len(message)) + message


def test_no_send_waits_and_the_readers_go_on(connect):
    (stopped, call, received), (other, other_call, other_received) = connect(), connect()
    call.send(LARGE)
    call.send_framed([(framing.prefix(3), b"one")])
    stopped.ping()  # The reader has to answer this itself.
    stopped.send(framed(b"from the stopped"))
    assert received.get(timeout=30) == b"from the stopped"
    call.reply(b"last")

    other.send(framed(b"from the other"))
    other_call.reply(other_received.get(timeout=30))
    assert other.read_to_end() == ([b"from the other"], Code.OK)
    assert stopped.read_to_end() == ([LARGE, b"one", b"last"], Code.OK)


def test_requests_stop_while_replies_go_unread_and_then_go_on(connect):
    peer, call, received = connect()
    call.send(LARGE)
    call.send(LARGE)
    peer.send(framed(bytes(2**10 - 5)) * 2**11)
    assert peer.unsent_bytes == 2**20  # Past its credit.
    wait_until(lambda: call.awaits_room)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        reading = pool.submit(peer.read_to_end)
        try:
            wait_until(lambda: received.qsize() == 2**11)
        finally:
            call.finish()
        assert reading.result() == ([LARGE, LARGE], Code.OK)


@pytest.mark.parametrize("ending", ["it reads", "it closes"])
def test_a_long_transfer_waits_only_on_its_own_thread(connect, ending):
    (peer, call, _), part, taken = connect(), LARGE[: 2**20], []

    def parts():
        for number in range(64):
            taken.append(number)
            yield framing.prefix(len(part)), part

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        sending = pool.submit(call.send_framed, parts())
        sending.add_done_callback(lambda _: call.finish())
        wait_until(lambda: call.connection._has_writer)
        call.send(b"between")
        assert len(taken) < 32
        if ending == "it reads":
            messages, code = peer.read_to_end()
            assert (messages.count(part), messages.count(b"between"), code) == (64, 1, Code.OK)
        else:
            peer.socket.shutdown(socket.SHUT_RDWR)
            peer.socket.close()
            wait_until(lambda: call.handler is None)
        sending.result(30)


@pytest.mark.slow
@pytest.mark.parametrize("connect", ["tcp"], indirect=True)
def test_an_abort_drops_a_peer_that_takes_no_notice(connect):
    _, call, _ = connect()
    call.send(LARGE)
    call.abort(StatusError(Code.ABORTED, "Go."))
    wait_until(lambda: call.handler is None)
    assert call.connection.socket.fileno() == -1
