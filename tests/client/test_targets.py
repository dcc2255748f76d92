import concurrent.futures
import contextlib
import dataclasses
import gc
import http.server
import socket
import threading

import grpc
import pytest
import raw
from processes import refused, wait_until

from pathways_plugin.client import connect
from pathways_plugin.common import config
from pathways_plugin.common.address import TcpAddress
from pathways_plugin.common.errors import SetupError
from pathways_plugin.common.logs import logger
from pathways_plugin.protocol import messages

pytestmark = pytest.mark.any_server

COUNT = "print(jax.device_count())"


@pytest.fixture(autouse=True)
def short_timeout(monkeypatch):
    monkeypatch.setenv(config.CONNECTION_TIMEOUT, "0.5")
    monkeypatch.delenv(config.INSECURE, raising=False)


def test_a_sloppily_typed_target_behind_an_http_proxy(launch, server):
    target = f" GRPC://LocalHost:{server.address.split(':')[1]}/ "
    program = launch.program(COUNT, target=target, http_proxy="http://127.0.0.1:9", no_proxy="")
    assert program.succeeds().stdout == "4\n"


def test_ipv6(launch):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6 loopback")
    target = launch.server(listen="[::1]:0").address
    program = launch.program(COUNT, target=target, http_proxy="http://127.0.0.1:9", no_proxy="")
    assert program.succeeds().stdout == "1\n"


def test_it_says_that_it_waits_and_connects_when_the_server_comes(launch, tmp_path):
    program = launch.program(COUNT, target="grpc://unix:Late")
    wait_until(lambda: "nothing is listening at unix:" in program.stderr)
    launch.server("--cpu-devices", 2, listen="unix:Late")
    assert program.succeeds().stdout == "2\n"


def test_nothing_listening_fails_with_the_address_and_can_be_retried(launch, server):
    program = launch.program(
        f"""
        try: jax.devices()
        except RuntimeError as error: print(error)
        jax.config.update("jax_backend_target", {server.target!r})
        {COUNT}
        """,
        target="127.0.0.1:1",
        PATHWAYS_PROXY_CONNECTION_TIMEOUT_SECS=1,
    ).succeeds()
    assert "Nothing is listening at 127.0.0.1:1 (Connection refused)" in program.stdout
    assert program.stdout.endswith("\n4\n")


@contextlib.contextmanager
def silent_peer():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener.getsockname()[1]


@contextlib.contextmanager
def web_server():
    with http.server.HTTPServer(("127.0.0.1", 0), http.server.BaseHTTPRequestHandler) as web:
        threading.Thread(target=web.serve_forever).start()
        try:
            yield web.server_port
        finally:
            web.shutdown()


@contextlib.contextmanager
def other_grpc_server():
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        other = grpc.server(pool)
        port = other.add_insecure_port("127.0.0.1:0")
        other.start()
        try:
            yield port
        finally:
            other.stop(0).wait()


@pytest.mark.parametrize(
    ("peer", "message"),
    [
        (silent_peer, "accepts connections but does not answer"),
        (web_server, "is not a Pathways server"),
        (other_grpc_server, "is not a Pathways server.*UNIMPLEMENTED"),
    ],
)
def test_a_peer_that_is_no_server(peer, message):
    with peer() as port, pytest.raises(SetupError, match=f"127.0.0.1:{port} {message}"):
        connect.to_target(TcpAddress("127.0.0.1", port))


def test_a_server_that_falls_silent_after_its_version(launch, monkeypatch):
    server = launch.server(
        setup="""
        from pathways_plugin.server import requests
        requests.HANDLERS["init_request"] = lambda *arguments: None
        """
    )
    monkeypatch.setattr(connect, "_HANDSHAKE_SECONDS", 0.5)
    with pytest.raises(SetupError, match="stopped answering"):
        connect.to_target(TcpAddress("127.0.0.1", int(server.address.split(":")[1])))


def test_a_version_that_the_server_cannot_serve_names_both(launch):
    server = launch.server(
        setup="import pathways_plugin.protocol.handshake as h; h.PROTOCOL_VERSIONS = range(90, 92)"
    )
    stderr = launch.program(COUNT, target=server.target).fails().stderr
    assert "The client speaks protocol 16-" in stderr
    assert "speaks protocol 90-91" in stderr


@pytest.mark.parametrize(("protocol", "behind"), [(1, "client"), (999, "server")])
def test_another_protocol_number_is_refused_and_names_the_side_to_upgrade(
    launch, server, protocol, behind
):
    code = f"import pathways_plugin.protocol.extensions as e; e.PROTOCOL = {protocol}\n"
    advice = f"Upgrade pathways-plugin on the {behind}."
    assert advice in launch.program(code + COUNT, target=server.target).fails().stderr
    introduction = {"token": server.token, "jax": "0.12.2", "protocol": str(protocol)}
    attributes = {key: {"string_value": value.encode()} for key, value in introduction.items()}
    metadata = messages.SessionMetadata(
        version=raw.VERSION, initialization_data={"attributes": attributes}
    )
    with server.channel() as channel, refused("FAILED_PRECONDITION", advice):  # With no Hello.
        headers = [(messages.SESSION_HEADER, metadata.SerializeToString())]
        next(channel.stream_stream(messages.SESSION)(iter([]), 30, headers))


@dataclasses.dataclass(frozen=True)
class Elsewhere(TcpAddress):
    """Loopback, treated as another host."""

    is_local = False


def count_devices(target):
    count = connect.to_target(target)[0].device_count()
    gc.collect()  # The client is in a cycle. It has to disconnect before its server goes.
    return count


def test_another_host_is_not_sent_plaintext_unless_the_user_opts_out(launch, monkeypatch):
    server = launch.server("--no-auth")
    target = Elsewhere("127.0.0.1", int(server.address.split(":")[1]))
    with pytest.raises(SetupError, match=f"does not use ALTS.*ssh://.*{config.INSECURE}=true"):
        connect.to_target(target)
    monkeypatch.setenv(config.INSECURE, "1")
    assert count_devices(target) == 1


def test_another_host_is_sent_a_token_in_plaintext_only_if_the_user_says(
    server, monkeypatch, caplog
):
    elsewhere = Elsewhere("127.0.0.1", int(server.address.split(":")[1]))
    monkeypatch.setenv(config.TOKEN, server.token)
    with pytest.raises(SetupError, match=f"does not use TLS.*{config.INSECURE}=true"):
        count_devices(elsewhere)
    monkeypatch.setenv(config.INSECURE, "true")
    monkeypatch.setattr(logger, "propagate", True)
    assert count_devices(elsewhere) == 4
    assert "unencrypted" in caplog.text


def test_another_host_that_is_not_plaintext_gets_jaxlibs_default(monkeypatch):
    """A real ALTS handshake would look for a cloud metadata server, so jaxlib is left out."""

    def get_client(url, retry_seconds, data):
        raise RuntimeError(f"plaintext allowed: {config.plaintext_allowed()}.")

    monkeypatch.setattr(connect.proxy, "get_client", get_client)
    with web_server() as port, pytest.raises(SetupError, match=r"allowed: False.*uses ALTS"):
        connect.to_target(Elsewhere("127.0.0.1", port))
