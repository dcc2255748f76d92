import os
import signal
import stat

import psutil
import pytest
from processes import ask, is_gone, wait_until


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
    everyone = [*client.children(), *sshd.children()]
    sockets = [one for process in everyone for one in ask(process, "net_connections", "all")]
    assert psutil.CONN_LISTEN not in [one.status for one in sockets]
    folders = {os.path.dirname(one.laddr) for one in sockets if "/pathways-" in str(one.laddr)}
    assert [stat.S_IMODE(os.stat(folder).st_mode) for folder in folders] == [0o700] * 2
    for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP):  # As a scheduler would.
        for child in client.children():
            child.send_signal(number)
    os.killpg(client.pid, signal.SIGINT)
    assert client.read_line() == "True"
    assert "pathways: using 2 cpu devices of the server at ssh://GpuBox" in client.succeeds().stderr
    wait_until(lambda: all(map(is_gone, everyone)))
    assert not any(map(os.path.exists, folders))


def test_each_failure_has_its_cause_and_its_cure(launch, start_sshd, tmp_path):
    sshd = start_sshd()

    def error(**changes):
        return launch.program("jax.devices()", **{**sshd.client, **changes}).fails().stderr

    missing = error(PATHWAYS_SSH_COMMAND="/no/pathways")
    assert "cannot run `/no/pathways`. If it is installed there, name it" in missing
    assert "run `pip install .` in it" in missing
    old = "sh -c 'echo unrecognized arguments: --attached >&2; exit 2'"
    assert "too old. To upgrade it, copy this project's source" in error(PATHWAYS_SSH_COMMAND=old)
    silent = error(
        PATHWAYS_SSH_COMMAND="cat >/dev/null #", PATHWAYS_PROXY_CONNECTION_TIMEOUT_SECS=1
    )
    assert "not ready after 1 s" in silent
    assert "Cannot run ssh" in error(PATH="/nowhere")
    (tmp_path / "known").write_text("")
    assert "Host key verification failed.\nssh could not log in. Check that `ssh GpuBox" in error()
    wait_until(lambda: not sshd.children())


@pytest.mark.slow
def test_an_sshd_that_forbids_tunnels(launch, start_sshd):
    sshd = start_sshd("127.0.0.1", (), "DisableForwarding=yes")
    assert "needs AllowStreamLocal" in launch.program("jax.devices()", **sshd.client).fails().stderr
    wait_until(lambda: not sshd.children())
