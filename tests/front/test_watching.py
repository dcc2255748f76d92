"""What people see of a shared server, and what a client sees of its server."""

import json
import os
import signal
import urllib.error

import pytest
from processes import fetch, wait_until

HOLD = "x = jnp.zeros(2**18).block_until_ready(); print(); input(); print((x + 1)[0])"
ODD_USER = 'ann"\x1b[2J\nx'


def test_status_and_metrics_name_the_user_and_kill_ends_one_session(launch):
    server = launch.server("--metrics-port", 0)
    clients = []
    for user in (ODD_USER, "bo", "cy"):
        clients.append(launch.program(HOLD, target=server.target, LOGNAME=user, PATHWAYS_SHARE=4))
        clients[-1].read_line()
    watch = launch.pathways("status", server.target, "--watch", "--json")
    first, second = (json.loads(watch.read_line())["sessions"][0] for _ in range(2))
    assert (first["user"], first["program"], first["share"]) == ('ann"?[2J?x', "program_1.py", 4)
    assert second["age_seconds"] > first["age_seconds"]
    assert "bo" in launch.pathways("status", server.target).succeeds().stdout.split()

    with pytest.raises(urllib.error.HTTPError, match="401") as refusal:
        fetch(server.metrics_url())
    refusal.value.close()
    first_samples = {sample.name: sample for sample in reversed(server.metrics())}
    assert first_samples["pathways_sessions"].value == 3
    assert first_samples["pathways_session_bytes"].labels["user"] == first["user"]

    os.kill(clients[1].pid, signal.SIGSTOP)  # It cannot take part in its own ending.
    for number in (1, 2):
        launch.pathways("kill", server.target, number).succeeds()
    wait_until(lambda: [session["user"] for session in server.status()["sessions"]] == ["cy"])
    assert "no session 1" in launch.pathways("kill", server.target, 1).fails().stderr
    for client in (clients[0], clients[2]):
        client.resume()
    assert "ended with `pathways kill`" in clients[0].fails().stderr
    assert clients[2].succeeds().stdout == "1.0\n"


@pytest.mark.slow
def test_a_frozen_server_is_an_error_and_a_frozen_client_is_not(launch):
    server = launch.server("--link-timeout", 3)
    patient, waiting = (
        launch.program(HOLD, target=server.target, PATHWAYS_LINK_TIMEOUT_SECS=3) for _ in range(2)
    )
    for client in (patient, waiting):
        client.read_line()
    for process in (patient, server):
        os.kill(process.pid, signal.SIGSTOP)
    waiting.resume()
    assert "has not answered for 3 s" in waiting.fails().stderr
    for process in (server, patient):
        os.kill(process.pid, signal.SIGCONT)
    patient.resume()
    assert patient.succeeds().stdout == "1.0\n"
