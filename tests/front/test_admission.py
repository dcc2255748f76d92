import contextlib
import itertools
import os
import pathlib
import socket
import stat

import grpc
import psutil
import pytest
import raw
from grpc_health.v1 import health_pb2, health_pb2_grpc
from processes import refused, wait_until

from pathways_plugin.common import credentials
from pathways_plugin.common.address import TcpAddress
from pathways_plugin.front import health, service
from pathways_plugin.protocol import extensions, messages

SUM = "print(jnp.add(20, 22))"


@pytest.mark.parametrize("wrong", [False, True])
@pytest.mark.any_server
def test_every_call_but_version_and_health_is_refused(server, remote, wrong):
    """With a wrong token, even a real session's id is not enough where a token can be sent."""
    token = server.token[:-1]
    metadata = [
        ("authorization", f"Bearer {token}"),
        (messages.SESSION_HEADER, raw.session_metadata(token)),
        (messages.STORE_HEADER, messages.StoreMetadata(session_id=1).SerializeToString()),
        (extensions.SESSION_HEADER, str(getattr(remote[0].client, extensions.SESSION_ATTRIBUTE))),
    ]
    version = messages.GetVersionRequest(max_version=raw.VERSION).SerializeToString()
    let_in = set()
    with server.channel() as channel:
        for method in [*service.METHODS, "/no/such"]:
            request = version if method == messages.GET_VERSION else b""
            call = channel.stream_stream(method)(iter([request]), 30, metadata * wrong)
            try:
                next(call)
                let_in.add(method)
            except grpc.RpcError as error:
                assert error.code().name == "UNAUTHENTICATED", method
                assert token not in error.details()
            call.cancel()
    assert let_in == {messages.GET_VERSION, health.CHECK, health.WATCH}


def test_another_user_needs_the_token_and_it_never_shows(launch, tmp_path):
    server = launch.server(fork=False)  # With a command line of its own.
    other = {"target": server.target, "XDG_STATE_HOME": tmp_path}
    without, wrong, right = (
        launch.program(SUM + "; input()", PATHWAYS_TOKEN=token, **other)
        for token in (None, server.token + "x", f" {server.token}\r\n")
    )
    assert "wants a token. Set PATHWAYS_TOKEN" in without.fails().stderr
    assert "The token is wrong" in wrong.fails().stderr
    assert right.read_line() == "42"
    shown = [
        server.stderr,
        wrong.stderr,
        right.stderr,
        server.status(),
        psutil.Process(server.pid).cmdline(),
    ]
    assert server.token not in str(shown)
    file = pathlib.Path(server.stderr.partition("the contents of ")[2].partition(".\n")[0])
    assert file.read_text().strip() == server.token
    assert [stat.S_IMODE(path.stat().st_mode) for path in (file, file.parent)] == [0o600, 0o700]
    right.resume()
    server.popen.terminate()
    server.succeeds()
    assert not file.parent.exists()


def test_a_token_file_is_used_and_a_dead_servers_token_is_not(launch, tmp_path):
    (tmp_path / "token").write_text("a-token-of-our-own-choosing\r\n", "utf-8-sig")
    server = launch.server("--token-file", "token")
    assert (server.token, server.status()["sessions"]) == ("a-token-of-our-own-choosing", [])
    os.kill(server.pid, 9)
    server.fails()
    host, port = server.address.split(":")
    assert credentials.find(TcpAddress(host, int(port))).token == ""


def test_idle_strangers_cannot_fill_the_server(launch):
    server = launch.server()
    client = launch.program(f"{SUM}; input(); {SUM}", target=server.target)
    assert client.read_line() == "42"
    starts = itertools.cycle([b"", b"L", b"L", b"P"])  # "L" starts a link.
    with contextlib.ExitStack() as stack:
        for _ in range(400):
            stranger = stack.enter_context(socket.create_connection(server.address.split(":"), 30))
            stranger.sendall(start := next(starts))
            if start == b"P":  # The first byte of HTTP/2, which gets the server's.
                stranger.recv(1)
        wait_until(lambda: psutil.Process(server.pid).num_fds() < 300)
        client.resume()
        assert client.read_line() == "42"
        assert len(server.status()["sessions"]) == 1


def test_a_head_has_room_for_all_its_workers_to_connect_at_once(launch):
    head = launch.head("--workers", 400)
    with contextlib.ExitStack() as stack:
        for _ in range(400):
            worker = stack.enter_context(socket.create_connection(head.address.split(":"), 30))
            worker.sendall(b"P")
            worker.recv(1)
        assert head.states() == ["absent"] * 400
        assert psutil.Process(head.pid).num_fds() > 400


def test_health_and_draining(launch):
    server = launch.server()
    client = launch.program(f"{SUM}; input(); {SUM}", target=server.target)
    client.read_line()
    with server.channel() as channel:
        stub, states = health_pb2_grpc.HealthStub(channel), health_pb2.HealthCheckResponse
        watch = stub.Watch(everything := health_pb2.HealthCheckRequest())
        assert stub.Check(everything).status == next(watch).status == states.SERVING
        with refused("NOT_FOUND", "no such service"):
            stub.Check(health_pb2.HealthCheckRequest(service="other"))
        server.popen.terminate()
        assert next(watch).status == stub.Check(everything).status == states.NOT_SERVING
    late = launch.program(SUM, target=server.target, PATHWAYS_PROXY_CONNECTION_TIMEOUT_SECS=1)
    assert (
        "was shutting down, and no other was ready in its place within 1 s" in late.fails().stderr
    )
    client.resume()
    assert client.succeeds().stdout == "42\n"
    server.succeeds()
