import gc
import pathlib
import shutil

import pytest
from processes import wait_until

from pathways_plugin.client import connect
from pathways_plugin.common import address, config
from pathways_plugin.common.errors import SetupError

WORK = """
    values = np.arange(2**22, dtype=np.float32)
    doubled = jax.pure_callback(lambda x: x * 2, jax.typeof(values), jnp.asarray(values))
    print((np.asarray(doubled) == values * 2).all())
"""


def test_a_self_signed_certificate_works_and_outlasts_a_restart(launch, tmp_path):
    first = launch.server("--tls-self-signed", "localhost", "Other.Example")
    assert first.target.startswith("grpcs://localhost:")
    shutil.copy(first.found.certificate_file, tmp_path / "ca.pem")
    assert "PATHWAYS_CA_FILE" in first.stderr
    assert "No sessions" in launch.pathways("status", first.target).succeeds().stdout
    first.close()

    server = launch.server("--tls-self-signed", "localhost", "other.example")
    elsewhere = {"XDG_STATE_HOME": tmp_path, "PATHWAYS_TOKEN": server.token, "TMPDIR": tmp_path}
    client = launch.program(WORK, target=server.target, PATHWAYS_CA_FILE="ca.pem", **elsewhere)
    assert client.succeeds().stdout == "True\n"
    wait_until(lambda: not list(tmp_path.glob("pathways-*")))


@pytest.mark.any_server
def test_a_wrong_certificate_or_token_fails_at_once_and_says_which(
    launch, server, tmp_path, monkeypatch
):
    if not shutil.which("openssl"):
        pytest.skip("needs the program openssl")
    make = "req -x509 -newkey rsa:2048 -nodes -subj /CN=x -addext subjectAltName=DNS:localhost"
    launch.command("openssl", *make.split(), "-keyout", "key", "-out", "cert").succeeds()
    secure = launch.server("--tls-cert", "cert", "--tls-key", "key")
    port, cert = secure.address.rpartition(":")[2], str(tmp_path / "cert")

    def attempt(target, ca_file=cert, token=secure.token):
        monkeypatch.setenv(config.CA_FILE, ca_file)
        monkeypatch.setenv(config.TOKEN, token)
        return connect.to_target(address.parse_target(target, ""))

    good = f"grpcs://localhost:{port}"
    for arguments, message in [
        (
            (good, ""),
            "certificate of .* is not trusted: self.signed.*system's roots.*PATHWAYS_CA_FILE",
        ),
        (
            (f"grpcs://127.0.0.1:{port}",),
            "is not trusted: IP address mismatch.*Use a name that it has",
        ),
        ((good, str(pathlib.Path(__file__))), "PATHWAYS_CA_FILE is .* not a PEM file"),
        ((good, cert, "wrong"), "The token is wrong"),
        ((f"localhost:{port}",), "uses TLS. Write the target as grpcs://"),
        ((f"grpcs://{server.address}",), "does not speak TLS"),
    ]:
        with pytest.raises(SetupError, match=message):
            attempt(*arguments)
    assert "Session" not in secure.stderr
    client, endpoint = attempt(good)
    assert client.device_count() == 1
    del client
    gc.collect()  # The client is in a cycle. It has to disconnect before its server goes.
    endpoint.close()


def test_a_token_is_enough_to_trust_a_server_whose_certificate_comes_from_it(launch, tmp_path):
    server = launch.server("--tls-from-token", "--single-process")
    elsewhere = {"XDG_STATE_HOME": tmp_path, "PATHWAYS_TOKEN": server.token}
    client = launch.program("print(jnp.add(1, 2))", target=server.target, **elsewhere)
    stranger = launch.pathways("status", server.target, **elsewhere | {"PATHWAYS_TOKEN": "other"})
    launch.pathways("status", server.target, "--ready", **elsewhere).succeeds()
    assert client.succeeds().stdout == "3\n"
    assert "is not trusted" in stranger.fails().stderr
    assert not server.status()["workers"][0]["losses"]  # By the certificate in its record.
