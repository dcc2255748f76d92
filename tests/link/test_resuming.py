"""Sessions behind a forwarded port, whose connections the test can break."""

import contextlib
import os
import shutil
import signal

import psutil
import pytest
from forwarded_port import ForwardedPort
from processes import free_port, is_gone, wait_until

pytestmark = pytest.mark.any_server

# After a wait, it tries each way in which a call can meet the end of its session.
EVERY_CALL = """
    x, whole = sharded(np.arange(4.0)), jnp.ones(3).block_until_ready()
    print(); input()
    for call in (
        lambda: (x + 1).block_until_ready(), lambda: jax.jit(jnp.sin)(x), lambda: np.asarray(x),
        lambda: jax.device_put(np.ones(2**16)).block_until_ready(), lambda: np.asarray(whole),
    ):
        try: call()
        except jax.errors.JaxRuntimeError as error: print(error)
"""


@pytest.fixture
def port(vacant_server):
    with contextlib.closing(ForwardedPort(vacant_server)) as forwarded:
        yield forwarded


def sessions(port):
    return port.server.status()["sessions"]


def check_ending(client, reason):
    """Every call gives that sentence, and nothing is printed but our own lines."""
    client.resume()
    errors = client.succeeds().stdout.splitlines()
    assert len(errors) == 5
    assert [error for error in errors if not error.startswith(f"UNAVAILABLE: {reason}")] == []
    assert [line for line in client.stderr.splitlines() if not line.startswith("pathways: ")] == []


def test_a_break_is_a_pause_that_status_shows(launch, port):
    code = "x = jnp.arange(3); print(); input(); print(x + 1, np.asarray(sharded(np.ones(2))))"
    client = launch.program(code, **port.client)
    client.read_line()
    assert sessions(port)[0]["detached_seconds"] is None
    port.close()
    client.resume()
    wait_until(lambda: sessions(port)[0]["detached_seconds"])
    assert "detached since " in launch.pathways("status", port.server.target).succeeds().stdout
    port.open()
    assert client.succeeds().stdout == "[1 2 3] [1. 1.]\n"
    _, down, back = client.stderr.splitlines()
    assert f"the link to {port.client['target']} is down" in down
    assert "Waiting for up to 12 h" in down
    assert "is back" in back
    wait_until(lambda: not sessions(port))


def test_queued_work_goes_on_while_the_link_is_down(launch, tmp_path):
    server = launch.server("--allow-python")
    with contextlib.closing(ForwardedPort(server)) as port:
        code = """
            from jax.experimental.colocated_python import colocated_python
            @colocated_python
            def work(x):
                open("began", "w").close()
                while os.path.exists("wait"): time.sleep(0.01)
                open("steps", "a").write("x")
                return x + 1
            x = work(jnp.zeros(1)).block_until_ready()
            os.remove("began"); open("wait", "w").close()
            for _ in range(5): x = work(x)
            float(jnp.ones(())); print(); print(x)
        """
        client = launch.program(code, **port.client)
        client.read_line()
        wait_until((tmp_path / "began").exists)
        port.close()
        (tmp_path / "wait").unlink()
        wait_until(lambda: (tmp_path / "steps").read_text() == "x" * 6)
        port.open()
        assert client.succeeds().stdout == "[6.]\n"


def test_a_program_on_the_servers_machine_has_no_link(launch, vacant_server):
    client = launch.program("jax.devices(); print(); input()", target=vacant_server.target)
    client.read_line()
    assert client.children() == []


@pytest.mark.parametrize("kill", [os.kill, os.killpg], ids=["alone", "with its group"])
def test_a_killed_client_is_freed(launch, port, kill):
    client = launch.program("jax.devices(); print(); input()", **port.client)
    client.read_line()
    children = client.children()
    kill(client.pid, signal.SIGKILL)
    wait_until(lambda: not sessions(port) and all(map(is_gone, children)))


def test_a_client_that_exits_while_its_link_is_down_is_freed_when_that_is_back(launch, port):
    client = launch.program("jax.devices(); print(); input()", **port.client)
    client.read_line()
    port.close()
    wait_until(lambda: "is down" in client.stderr)
    client.resume()
    client.succeeds()
    assert sessions(port)
    port.open()
    wait_until(lambda: not sessions(port))


def test_ctrl_c_ends_a_wait_and_keeps_the_session(launch, port):
    code = """
        x = jnp.arange(3); y = x + 1; print(); input()
        try: print(); np.asarray(x + 1)
        except KeyboardInterrupt: print("interrupted")
        print(y)
    """
    client = launch.program(code, **port.client)
    client.read_line()
    port.close()
    client.resume()
    client.read_line()
    # Python misses a signal that comes just as it enters a system call, so let it get there first.
    wait_until(lambda: "is down" in client.stderr)
    process, seen = psutil.Process(client.pid), []

    def stays_asleep():  # A moment's sleep may be only a wait for the GIL.
        seen.append((process.status(), process.num_ctx_switches()))
        return seen[-3:] == [(psutil.STATUS_SLEEPING, seen[-1][1])] * 3

    wait_until(stays_asleep)
    os.killpg(client.pid, signal.SIGINT)
    assert client.read_line() == "interrupted"
    port.open()
    assert client.succeeds().stdout == "[1 2 3]\n"


@pytest.mark.slow
def test_ctrl_c_twice_ends_the_session(launch, port):
    ignore = "\n    import signal; signal.signal(signal.SIGINT, signal.SIG_IGN)"
    client = launch.program(ignore + EVERY_CALL, **port.client)
    client.read_line()
    port.close()
    wait_until(lambda: os.killpg(client.pid, signal.SIGINT) or "given up" in client.stderr)
    port.open()
    check_ending(client, "This session was given up with Ctrl-C")
    wait_until(lambda: not sessions(port))


@pytest.mark.parametrize("when", ["attached", "detached"])
@pytest.mark.slow
def test_a_killed_session_says_so(launch, port, when):
    client = launch.program(EVERY_CALL, **port.client)
    client.read_line()
    if when == "detached":
        port.close()
    launch.pathways("kill", port.server.target, sessions(port)[0]["number"]).succeeds()
    wait_until(lambda: not sessions(port))
    if when == "detached":
        port.open()
    check_ending(client, "This session was ended with `pathways kill`.")


@pytest.mark.slow
def test_a_session_that_timed_out_says_so(launch, port):
    client = launch.program(EVERY_CALL, PATHWAYS_LINK_TIMEOUT_SECS=3, **port.client)
    client.read_line()
    port.close()
    check_ending(client, "This session timed out: its link was down for 3 s ([Errno 111]")
    wait_until(lambda: not sessions(port))


@pytest.mark.slow
def test_a_restarted_server_says_so(launch, port):
    port.server = launch.server("--cpu-devices", 2)
    client = launch.program(EVERY_CALL, **{**port.client, "PATHWAYS_TOKEN": port.server.token})
    client.read_line()
    successor = launch.server()
    port.close()
    port.server = successor
    port.open()
    check_ending(client, "The server was restarted")


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ([], "The connection to the server at"),
        pytest.param(
            ["--tls-self-signed", "localhost"], "The server has stopped", marks=pytest.mark.slow
        ),
    ],
)
def test_a_server_that_crashed_says_so(launch, flags, reason):
    server = launch.server("--cpu-devices", 2, *flags)
    client = launch.program(EVERY_CALL, target=server.target)
    client.read_line()
    server.close()
    wait_until(lambda: reason in client.stderr)
    check_ending(client, reason)


@pytest.mark.slow
def test_no_deadline_runs_while_the_link_is_down(launch):
    """gRPC gives a new connection 20 s, and jaxlib makes one for its first upload. The server is
    made to give an upload 2 s."""
    setup = "from pathways_plugin.common import config; config.TIMEOUT_WITHOUT_RESUMING = 1.5"
    with contextlib.closing(ForwardedPort(launch.server(setup=setup))) as port:
        code = "jax.devices(); print(); input(); print(jax.device_put(np.float32(7)))"
        client = launch.program(code, **port.client)
        client.read_line()
        port.close()
        client.resume()
        wait_until(lambda: (sessions(port)[0]["detached_seconds"] or 0) > 25, 60)
        port.open()
        assert client.succeeds().stdout == "7.0\n"


NGINX = {
    "stream": "stream {{ server {{ listen 127.0.0.1:{0}; proxy_pass {1}; }} }}",
    "grpc_pass": """http {{
        access_log access.log; client_body_temp_path .;
        server {{ listen 127.0.0.1:{0} http2; location / {{ grpc_pass grpc://{1}; }} }}
    }}""",
}


@pytest.mark.slow
@pytest.mark.parametrize("mode", NGINX)
def test_behind_nginx(launch, vacant_server, tmp_path, mode):
    module = "/usr/lib/nginx/modules/ngx_stream_module.so"
    program = shutil.which("nginx", path=f"{os.environ['PATH']}:/usr/sbin")
    if not (program and os.path.exists(module)):
        pytest.skip("needs nginx, with its stream module")
    (tmp_path / "nginx.conf").write_text(
        f"load_module {module}; daemon off; master_process off; pid nginx.pid; events {{}}\n"
        + NGINX[mode].format(port := free_port(), vacant_server.address)
    )
    command = [program, "-p", tmp_path, "-c", "nginx.conf", "-e", "stderr"]
    nginx = launch.command(*command)
    code = """
        jax.devices(); print(); input()
        try: print(int(jax.device_put(np.ones(2**22, np.int32)).sum()))
        except jax.errors.JaxRuntimeError as error: print(error)
    """
    client = launch.program(code, target=f"localhost:{port}", PATHWAYS_TOKEN=vacant_server.token)
    client.read_line()
    if mode == "stream":
        nginx.close()
        launch.command(*command)
    client.resume()
    if mode == "stream":
        assert client.succeeds().stdout == f"{2**22}\n"
    else:
        assert "The likely cause is the HTTP/2 proxy" in client.succeeds().stdout
        assert "such as nginx's grpc_pass" in client.stderr
