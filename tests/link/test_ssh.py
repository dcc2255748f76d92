import os
import signal
import stat

import psutil
import pytest
from processes import ask, is_gone, wait_until
from sshd import own_servers


def test_a_program_runs_there_outlives_ctrl_c_and_opens_no_port(launch, start_sshd):
    sshd = start_sshd()
    client = launch.program(
        """
        x = sharded(np.arange(2**20))
        jax.debug.print("{} {}", jax.device_count(), x[5])
        try: print("ready"); input()
        except KeyboardInterrupt: print((np.asarray(x * 2) == np.arange(2**20) * 2).all())
        """,
        JAX_NUM_CPU_DEVICES=2,
        **sshd.client,
    )
    assert [client.read_line(), client.read_line()] == ["2 5", "ready"]
    everyone = [*client.children(), *sshd.children(), *own_servers(sshd)]
    sockets = [one for process in everyone for one in ask(process, "net_connections", "all")]
    assert psutil.CONN_LISTEN not in [one.status for one in sockets]
    folders = {os.path.dirname(one.laddr) for one in sockets if "/pathways-" in str(one.laddr)}
    assert [stat.S_IMODE(os.stat(folder).st_mode) for folder in folders] == [0o700] * 3
    for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP):  # As a scheduler would.
        for child in client.children():
            child.send_signal(number)
    os.killpg(client.pid, signal.SIGINT)
    assert client.read_line() == "True"
    assert "pathways: using 2 cpu devices of the server at ssh://GpuBox" in client.succeeds().stderr
    wait_until(lambda: all(map(is_gone, everyone)))
    left = [name for folder in folders if os.path.exists(folder) for name in os.listdir(folder)]
    assert sorted(left) == ["lock", "sessions"]


@pytest.mark.slow
def test_each_failure_has_its_cause_and_its_cure(launch, start_sshd, tmp_path):
    sshd = start_sshd()

    def error(**changes):
        return launch.program("jax.devices()", **{**sshd.client, **changes}).fails().stderr

    missing = error(PATHWAYS_SSH_COMMAND="/no/pathways")
    assert "cannot run `/no/pathways`. If it is installed there, name it" in missing
    assert "Or unset PATHWAYS_SSH_COMMAND" in missing
    old = "sh -c 'echo unrecognized arguments: --listen >&2; exit 2'"
    assert "did not take this client" in error(PATHWAYS_SSH_COMMAND=old)
    silent = error(
        PATHWAYS_SSH_COMMAND="cat >/dev/null #", PATHWAYS_PROXY_CONNECTION_TIMEOUT_SECS=1
    )
    assert "not ready after 1 s" in silent
    broken = error(PATHWAYS_SSH_COMMAND=f"JAX_PLATFORMS=no {sshd.client['PATHWAYS_SSH_COMMAND']}")
    assert "pathways serve: " in broken
    assert "The server did not start. It exited with 1." in broken
    assert "Cannot run ssh" in error(PATH="/nowhere")
    (tmp_path / "known").write_text("")
    assert "Host key verification failed.\nssh could not log in. Check that `ssh GpuBox" in error()
    wait_until(lambda: not sshd.children() and not own_servers(sshd))


@pytest.mark.slow
def test_a_killed_ssh_is_a_pause_and_a_killed_server_says_so(launch, start_sshd):
    sshd = start_sshd("127.0.0.1", (), "DisableForwarding=yes")
    code = """
        from jax.experimental.colocated_python import colocated_python
        x = jnp.arange(3); print(); input()
        colocated_python(lambda x: print("over there") or x)(x).block_until_ready()
        print(x + 1); input()
        print(x + 2)
    """
    client = launch.program(code, **sshd.client)
    client.read_line()
    (server,) = own_servers(sshd)
    (ssh,) = [child for child in client.children() if child.name() == "ssh"]
    ssh.kill()
    wait_until(lambda: "is back" in client.stderr)
    client.resume()
    assert client.read_line() == "[1 2 3]"
    wait_until(lambda: "over there" in client.stderr)
    assert len(client.stderr.splitlines()) == 4
    server.kill()
    client.resume()
    assert "JaxRuntimeError: UNAVAILABLE: The server has stopped" in client.fails().stderr
    wait_until(lambda: not sshd.children())


def test_the_server_ends_when_the_programs_whole_group_is_killed(launch, start_sshd):
    sshd = start_sshd()
    client = launch.program("jax.devices(); print(); input()", **sshd.client)
    client.read_line()
    everyone = [*client.children(), *sshd.children(), *own_servers(sshd)]
    assert own_servers(sshd)
    os.killpg(client.pid, signal.SIGKILL)
    wait_until(lambda: all(map(is_gone, everyone)))
