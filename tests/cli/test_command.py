import datetime
import json
import os
import signal
import socket
import stat

import network
import pytest
from processes import PATHWAYS, wait_until


def test_status_as_json_and_as_a_table(launch):
    server = launch.server("--cpu-devices", 2, JAX_PLATFORMS="proxy", JAX_BACKEND_TARGET="x:1")
    client = launch.program(
        "x = jnp.zeros(2**18).block_until_ready(); print(); input()", target=server.target
    )
    client.read_line()
    wait_until(lambda: [s["bytes"] for s in server.status()["sessions"]] == [2**20])
    report = json.loads(launch.pathways("status", server.target, "--json").succeeds().stdout)
    assert [device["bytes_in_use"] for device in report["devices"]] == [2**20, 0]
    assert [(w["pid"], w["slice"], w["state"]) for w in report["workers"]] == [
        (server.pid, 0, "ready")
    ]
    assert sum(report["compilations"].values()) > 0
    table = launch.pathways("status", JAX_BACKEND_TARGET=server.address).succeeds().stdout
    assert table.count("1.0 MiB") == 2


@pytest.mark.skipif(not network.is_available(), reason="needs root, for a network namespace")
def test_status_takes_every_form_of_address(launch):
    lan = network.Lan(launch, 0)
    launch.command(*lan.hub, "ip", "address", "add", "fe80::1/64", "dev", "lo").succeeds()
    launch.server("--no-auth", "--insecure", listen="[::]:29000", under=lan.hub)
    hosts = ("localhost", "127.0.0.1", "[::1]", "[fe80::1%lo]")
    for status in [launch.command(*lan.hub, *PATHWAYS, "status", f"{h}:29000") for h in hosts]:
        assert "No sessions." in status.succeeds().stdout


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_stops_it_cleanly_in_the_middle_of_work(launch, stop):
    server = launch.server("--drain-seconds", 0.5, listen="unix:My Socket")
    path = server.address.removeprefix("unix:").replace("%20", " ")
    assert stat.S_IMODE(os.stat(path).st_mode) == 0o600
    client = launch.program(
        "y = jax.lax.fori_loop(0, 2**31 - 1, lambda i, x: jnp.sin(x) + 1, 1.0); print(); print(y)",
        target=server.target,
    )
    client.read_line()
    os.kill(server.pid, stop)
    assert server.succeeds().stdout == ""
    assert all(line.startswith("I") for line in server.stderr.splitlines()), server.stderr
    assert "Session 1 began" in server.stderr
    assert not os.path.exists(path)
    assert "The server was shut down." in client.fails().stderr


def test_a_stale_socket_is_replaced_but_a_live_one_or_a_file_is_not(launch, tmp_path):
    with socket.socket(socket.AF_UNIX) as stale:
        stale.bind(str(tmp_path / "s"))
    launch.server(listen="unix:s")
    (tmp_path / "file").write_text("precious")
    for name in ("s", "file"):
        assert "in use" in launch.pathways("serve", "--listen", f"unix:{name}").fails().stderr
    assert (tmp_path / "file").read_text() == "precious"
    assert (tmp_path / "s").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("serve --listen 0.0.0.0:0", "Refusing to listen on 0.0.0.0:0"),
        ("serve --listen [::]:0", "Refusing to listen on [::]:0"),
        ("serve --listen 0.0.0.0:0 --tls-self-signed --no-auth", "without a token"),
        ("serve --tls-cert x", "go together"),
        ("serve --tls-cert x --tls-key y", "Cannot use the certificate 'x'"),
        ("serve --token-file x", "Cannot read --token-file 'x'"),
        ("serve --token-file /dev/null", "does not hold a token"),
        ("serve --session-memory lots", "'lots' is not a size"),
        ("kill unix:nothing x", "'x' is not a number"),
        ("serve --listen 29000", "--listen is '29000'"),
        ("serve --listen unix:s --platform abacus", "Cannot start the 'abacus' devices"),
        ("serve --listen unix:s --preload no_such", "Cannot preload the module 'no_such'"),
        ("serve --listen unix:s --cache-dir /dev/null/x", "Cannot keep compiled programs"),
        ("serve --cpu-devices 0", "'0' is not a number from 1"),
        ("status unix:nothing", "No `pathways serve` answers at unix:"),
        ("status", "Name a server"),
    ],
)
def test_a_mistake_gets_a_message_and_no_traceback(launch, tmp_path, arguments, message):
    stderr = launch.pathways(*arguments.split()).fails().stderr
    assert message in stderr
    assert "Traceback" not in stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("flags", [[], ["--single-process"]])
def test_a_programs_xla_flags_follow_the_servers_or_get_a_warning(launch, tmp_path, flags):
    server = launch.server(*flags, XLA_FLAGS=f"--xla_dump_to={tmp_path}/server")
    own = "--xla_dump_hlo_as_proto --xla_force_host_platform_device_count=3"
    client = launch.program("jnp.sin(1.0).block_until_ready()", target=server.target, XLA_FLAGS=own)
    assert "device_count=3 has no effect: this session has 1" in client.succeeds().stderr
    assert ("does not see this program's XLA_FLAGS (--xla_dump" in client.stderr) == bool(flags)
    assert list(tmp_path.glob("server/*jit_sin*"))
    assert bool(list(tmp_path.glob("server/*jit_sin*.hlo.pb"))) != bool(flags)


def test_server_logs_as_json_lines(launch):
    server = launch.server("--single-process", "--log-format", "json")
    launch.program("jax.devices()", target=server.target).succeeds()
    wait_until(lambda: "ended" in server.stderr)
    refused = launch.pathways("serve", "--log-format", "json", "--listen", 'a"\nb').fails()
    lines = [json.loads(line) for line in (server.stderr + refused.stderr).splitlines()]
    assert [line["severity"] for line in lines] == ["INFO"] * 4 + ["ERROR"]
    assert lines[2]["message"].startswith("Session 1 began")
    assert all(datetime.datetime.fromisoformat(line["time"]).tzinfo for line in lines)
