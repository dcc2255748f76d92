"""Running a server for long: reloading its files, restarting it, and its systemd unit."""

import configparser
import contextlib
import hashlib
import os
import shlex
import shutil
import signal
import ssl
import sys

import psutil
import pytest
from forwarded_port import ForwardedPort
from processes import REPOSITORY, free_port, wait_until

from pathways_plugin.cli.main import _parser
from pathways_plugin.link import certificates

pytestmark = [pytest.mark.any_server, pytest.mark.any_jax]

SUM = "print(jnp.add(20, 22))"
OLD, NEW, ANN = "the-old-token-of-this-server", "the-new-token-of-this-server", "the-token-of-ann"
UNIT = REPOSITORY / "examples/pathways.service"


def reload(server):
    before = server.stderr.count("Reloaded")
    os.kill(server.pid, signal.SIGHUP)
    wait_until(lambda: server.stderr.count("Reloaded") > before)


def test_sighup_reloads_the_files_and_keeps_what_a_bad_one_had(launch, tmp_path):
    def install(certificate):
        shutil.copy(certificate.file, tmp_path / "cert")
        shutil.copy(certificate.key_file, tmp_path / "key")

    def served():
        ports = server.address, server.metrics_url().split("/")[2]
        return {ssl.get_server_certificate(("127.0.0.1", int(p.split(":")[1]))) for p in ports}

    def status(token):
        return launch.pathways("status", server.target, PATHWAYS_TOKEN=token, **trust)

    first, second = (certificates.self_signed([name]) for name in ("first", "second"))
    (tmp_path / "ca").write_text(first.file.read_text() + second.file.read_text())
    trust = {"PATHWAYS_CA_FILE": "ca"}
    install(first)
    (tmp_path / "token").write_text(OLD)
    files = "--tls-cert", "cert", "--tls-key", "key", "--token-file", "token", "--users-file", "u"
    server = launch.server(*files, "--metrics-port", 0)
    target = f"grpcs://localhost:{server.address.split(':')[1]}"
    server.target = target
    # What follows the wait makes new calls, with the old token.
    code = f"""{SUM}; input()
x = jnp.asarray(np.ones(2**18))
print(np.asarray(jax.pure_callback(np.negative, jax.typeof(x), x)).sum())"""
    client = launch.program(code, target=target, **trust)
    assert client.read_line() == "42"

    install(second)
    (tmp_path / "token").write_text(NEW)
    (tmp_path / "u").write_text(f"ann user {hashlib.sha256(ANN.encode()).hexdigest()}\n")
    reload(server)
    assert served() == {second.file.read_text()}
    assert "The token is wrong" in status(OLD).fails().stderr
    assert server.find(target).token == NEW

    for name in ("cert", "token", "u"):
        (tmp_path / name).write_text("not that at all")
    reload(server)
    for line in ("certificate. Cannot use", "token. --token-file 'token' does", "users. Line 1 of"):
        assert f"Keeping the old {line}" in server.stderr
    assert served() == {second.file.read_text()}
    status(NEW).succeeds()
    status(ANN).succeeds()
    client.resume()
    assert client.succeeds().stdout == "-262144.0\n"


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["local", "remote"])
def test_workers_go_on_after_the_token_has_changed(launch, tmp_path, kind):
    (tmp_path / "token").write_text(OLD)
    if kind == "local":
        head = launch.server("--token-file", "token", "--local-workers", 2, "--slices", 2)
    else:
        head = launch.head("--token-file", "token", "--workers", 2, "--slices", 2)
        for rank in range(2):
            launch.worker(head, "--rank", rank)
        head.wait_until_ready()
    (tmp_path / "token").write_text(NEW)
    reload(head)
    head.find(head.target)
    # A loss makes the other worker start a new device process, which has to be let in.
    psutil.Process(head.status()["workers"][1]["pid"]).kill()
    if kind == "remote":
        wait_until(lambda: head.states()[1] == "absent")
        launch.worker(head, "--rank", 1)
    wait_until(lambda: head.status()["workers"][1]["losses"] and head.states() == ["ready"] * 2, 90)
    assert head.status()["workers"][0]["losses"] == 0
    program = launch.program("print(sharded(np.arange(4)).sum())", target=head.target)
    assert program.succeeds().stdout == "6\n"


@pytest.mark.slow
def test_tokens_survive_a_restart_and_a_client_waits_for_the_next_server(launch, tmp_path):
    flags = "--tls-self-signed", "localhost", "--drain-seconds", 100
    listen = f"127.0.0.1:{free_port()}"
    first = launch.server(*flags, listen=listen)
    ann = launch.pathways("token", "add", "ann", first.target).succeeds().stdout
    holder = launch.program(f"{SUM}; input()", target=first.target)
    holder.read_line()
    first.popen.terminate()
    wait_until(lambda: "Waiting up to" in first.stderr)
    shutil.copy(first.found.certificate_file, tmp_path / "ca")
    with contextlib.closing(ForwardedPort(first)) as proxy:  # Its port stays open between servers.
        direct, proxied, impatient = clients = [
            launch.program(SUM, target=target, PATHWAYS_TOKEN=token, PATHWAYS_CA_FILE="ca")
            for target, token in [
                (first.target, first.token),
                (f"grpcs://{proxy.client['target']}", ann),
                (first.target, ann),
            ]
        ]
        wait_until(lambda: all("is shutting down; waiting" in c.stderr for c in clients))
        os.kill(impatient.pid, signal.SIGINT)
        assert "KeyboardInterrupt" in impatient.fails().stderr
        holder.resume()
        first.succeeds()
        second = launch.server(*flags, listen=listen)
        for client in (direct, proxied):
            assert client.succeeds().stdout == "42\n"
            assert client.stderr.count("shutting down") == 1
    assert second.token == first.token

    os.remove(second.stderr.partition("the contents of ")[2].partition(".\n")[0])
    reload(second)
    assert second.find(second.target).token != first.token
    assert "devices" in second.status()


@pytest.mark.slow
def test_a_client_gives_up_if_no_server_follows_a_draining_one(launch):
    server = launch.server("--drain-seconds", 100)
    launch.program(f"{SUM}; input()", target=server.target).read_line()
    server.popen.terminate()
    wait_until(lambda: "Waiting up to" in server.stderr)
    late = launch.program(SUM, target=server.target, PATHWAYS_PROXY_CONNECTION_TIMEOUT_SECS=3)
    assert "no other was ready in its place within 3 s" in late.fails().stderr


def test_the_systemd_unit_is_sound(launch, tmp_path):
    unit = configparser.ConfigParser(interpolation=None)
    unit.read_string(UNIT.read_text())
    service = unit["Service"]
    program, *arguments = shlex.split(service["ExecStart"].replace("%H", "gpubox"))
    assert _parser().parse_args(arguments).drain_seconds < int(service["TimeoutStopSec"])
    assert (service["KillMode"], service["OOMPolicy"]) == ("mixed", "continue")
    if not shutil.which("systemd-analyze"):
        pytest.skip("needs the program systemd-analyze")
    (tmp_path / UNIT.name).write_text(UNIT.read_text().replace(program, sys.executable))
    checked = launch.command("systemd-analyze", "verify", f"./{UNIT.name}").succeeds()
    assert UNIT.name not in checked.stdout + checked.stderr
