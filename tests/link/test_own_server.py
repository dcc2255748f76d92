"""The server that a user's programs share on an ssh:// host."""

import json
import os
import shutil

import processes
import psutil
import pytest
from processes import ask, is_gone, wait_until
from sshd import own_servers

STAYS = {"PATHWAYS_SSH_IDLE_SECS": 600}
WAITS = "x = jnp.arange(3); print(jax.device_count()); input(); print(x + 1)"
ON_THE_BOX = """
    from jax.experimental.colocated_python import colocated_cpu_devices, colocated_python
    def there(work):
        x = jax.device_put(0, colocated_cpu_devices(jax.devices()[:1])[0])
        colocated_python(lambda x: (work(), x)[1])(x).block_until_ready()
"""
# It knows two GPUs, and lists the processes in the file `apps` beside it.
NVIDIA_SMI = """#!/bin/sh
case $1 in
  --query-gpu=index,uuid) printf '0, GPU-%s-0\\n1, GPU-%s-1\\n' {name} {name} ;;
  --query-gpu=uuid,memory.used,memory.total) printf 'GPU-%s-0, 400, 8000\\n' {name} ;;
  --query-compute-apps=gpu_uuid,pid) cat "${{0%/*}}/apps" ;;
esac
"""


def command(launch, sshd, *words, **changes):
    settings = {**sshd.client, "JAX_BACKEND_TARGET": "ssh://GpuBox", "target": None, **changes}
    return launch.pathways(*words, **settings).succeeds().stdout


def status(launch, sshd, **changes):
    return json.loads(command(launch, sshd, "status", "--json", **changes))


@pytest.fixture
def gpu_box(start_sshd, tmp_path):
    """Has two imitation GPUs. `use_outside` says which of them another account's process has."""
    (folder := tmp_path / "driver").mkdir()
    (folder / "nvidia-smi").write_text(NVIDIA_SMI.format(name=os.getpid()))
    (folder / "nvidia-smi").chmod(0o755)

    def use_outside(*gpus):
        (folder / "apps").write_text("".join(f"GPU-{os.getpid()}-{n}, 1\n" for n in gpus))

    use_outside()
    gpus = processes.imitation_gpus(folder / "kinds", "G G")
    sshd = start_sshd(PATH=f"{folder}:/usr/bin:/bin", **gpus, **STAYS)
    sshd.use_outside = use_outside
    return sshd


@pytest.mark.slow
def test_programs_share_it_and_each_has_its_own_devices_flags_and_output(launch, start_sshd):
    sshd = start_sshd(**STAYS)
    code = f"""{ON_THE_BOX}
    there(lambda: print("flags:", os.environ.get("XLA_FLAGS"), os.getpid()))
    print(len(sharded(np.arange(12)).addressable_shards)); input()
    """
    forced = "--xla_force_host_platform_device_count=4"
    wishes = [{}, {"PATHWAYS_DEVICES": 2}, {"JAX_NUM_CPU_DEVICES": 3}, {"XLA_FLAGS": forced}]
    clients = [launch.program(code, **sshd.client, **wish) for wish in wishes]
    assert [client.read_line() for client in clients] == ["1", "2", "3", "4"]
    assert len(own_servers(sshd)) == 1
    report = status(launch, sshd)
    by_pid = {session["pid"]: session["allotment"] for session in report["sessions"]}
    pids = {allotment["number"]: allotment["pids"] for allotment in report["allotments"]}
    assert f"{clients[0].pid} on {os.uname().nodename}" in command(launch, sshd, "status")
    for client, wish in zip(clients, wishes, strict=True):
        client.resume()
        (pid,) = pids[by_pid[client.pid]]
        assert client.succeeds().stderr.splitlines()[1:] == [
            f"flags: {wish.get('XLA_FLAGS')} {pid}"
        ]


@pytest.mark.slow
def test_a_later_server_has_the_programs_and_the_uploads(launch, start_sshd):
    sshd = start_sshd(**STAYS)
    code = "print(jax.jit(lambda x: x.sum())(np.arange(2**20, dtype='i') % 3))"
    first = launch.program(code, "train", **sshd.client).succeeds().stdout
    assert status(launch, sshd)["compilations"] == {"hits": 0, "misses": 1}
    (server,) = own_servers(sshd)
    server.kill()
    wait_until(lambda: is_gone(server))
    assert launch.program(f"\n{code}", "train", **sshd.client).succeeds().stdout == first
    report = status(launch, sshd)
    assert report["compilations"] == {"hits": 1, "misses": 0}
    assert report["upload_cache"]["bytes"] > 2**21
    command(launch, sshd, "clear")
    assert status(launch, sshd)["upload_cache"]["bytes"] == 0


@pytest.mark.slow
def test_a_dead_laptops_run_is_found_and_ended_from_another_installation(launch, start_sshd):
    sshd = start_sshd()
    client = launch.program(WAITS, **sshd.client)
    client.read_line()
    (server,) = own_servers(sshd)
    everyone = [server, *server.children(recursive=True)]
    for process in (laptop := [psutil.Process(client.pid), *client.children()]):
        process.suspend()
    next(process for process in laptop if process.name() == "ssh").kill()
    other = {"PATHWAYS_SSH_COMMAND": f"env A=1 {sshd.client['PATHWAYS_SSH_COMMAND']}"}
    shown = command(launch, sshd, "status", **other)
    assert "Another server of yours" in shown and "detached since" in shown
    (found,) = status(launch, sshd, **other)["other_servers"]
    command(launch, sshd, "kill", found["sessions"][0]["number"], **other)
    wait_until(lambda: all(map(is_gone, everyone)) and not own_servers(sshd))


@pytest.mark.slow
def test_a_profile_is_taken_through_it(launch, start_sshd, tmp_path):
    sshd = start_sshd()
    code = "x = jnp.ones(9); print()\nwhile True: x = jnp.sin(x).block_until_ready()"
    launch.program(code, **sshd.client).read_line()
    command(launch, sshd, "profile", "--seconds", 0.5, "--out", "trace")
    assert b"sin" in next(tmp_path.glob("trace/**/*.xplane.pb")).read_bytes()


@pytest.mark.slow
def test_it_outlasts_a_cleaner_of_temporary_files(launch, start_sshd):
    sshd = start_sshd()
    client = launch.program(WAITS, **sshd.client)
    client.read_line()
    (folder,) = [entry for entry in os.scandir(sshd.temporary) if "-ssh-" in entry.name]
    shutil.rmtree(folder)
    next(child for child in client.children() if child.name() == "ssh").kill()
    client.resume()
    assert client.succeeds().stdout == "[1 2 3]\n"
    wait_until(lambda: not own_servers(sshd))


@pytest.mark.slow
def test_programs_that_come_as_it_exits_all_run(launch, start_sshd):
    sshd = start_sshd()
    code = f"""
        import subprocess
        for _ in range(4): subprocess.check_call({[*processes.PATHWAYS, "status"]})
    """
    settings = {**sshd.client, "fork": False}
    for client in [launch.program(code, **settings) for _ in range(2)]:
        assert client.succeeds().stdout.count("No sessions") == 4


@pytest.mark.slow
def test_six_programs_share_two_gpus_through_the_queue(launch, gpu_box):
    code = f"""{ON_THE_BOX}
    names = "CUDA_VISIBLE_DEVICES", "XLA_PYTHON_CLIENT_MEM_FRACTION"
    there(lambda: print("has", *map(os.environ.get, names)))
    print(jnp.arange(4).sum()); input()
    """
    settings = {**gpu_box.client, "PATHWAYS_DEVICES": 1}
    left = {
        launch.program(code, **settings, XLA_PYTHON_CLIENT_MEM_FRACTION=f".{n}"): f".{n}"
        for n in range(1, 7)
    }
    while left:
        wait_until(lambda: len([c for c in left if "has " in c.stderr]) == min(len(left), 2), 90)
        running = [client for client in left if "has " in client.stderr]
        wait_until(lambda: len(status(launch, gpu_box)["queue"]) == max(len(left) - 2, 0))
        said = [client.stderr.partition("has ")[2].split() for client in running]
        assert len({gpu for gpu, _ in said}) == len(running)
        assert [fraction for _, fraction in said] == [left[client] for client in running]
        (done := running[0]).resume()
        assert (done.succeeds().stdout, "no effect" in done.stderr) == ("6\n", False)
        del left[done]


@pytest.mark.slow
def test_a_gpu_is_free_of_other_accounts_and_other_servers(launch, gpu_box):
    code = (
        f"{ON_THE_BOX}    there(lambda: print('has', os.environ['CUDA_VISIBLE_DEVICES'])); input()"
    )
    settings = {**gpu_box.client, "PATHWAYS_DEVICES": 1}
    gpu_box.use_outside(0)
    first = launch.program(code, **settings)
    wait_until(lambda: "has 1" in first.stderr, 90)
    settings["PATHWAYS_SSH_COMMAND"] = f"env A=1 {settings['PATHWAYS_SSH_COMMAND']}"
    second = launch.program(code, **settings)
    wait_until(lambda: "in line" in second.stderr, 90)
    assert "1 device by process 1 of root; 1 device by a program of another" in second.stderr
    gpu_box.use_outside()
    wait_until(lambda: "has 0" in second.stderr)


@pytest.mark.slow
def test_pathways_check_passes_through_it(launch, start_sshd):
    assert "3 passed, 0 failed" in command(launch, start_sshd(**STAYS), "check")


@pytest.mark.slow
def test_a_program_has_its_own_logins_variables_and_waits_for_no_other_server(
    launch, start_sshd, tmp_path
):
    sshd = start_sshd(**STAYS)
    sshd.client["PATHWAYS_SSH_COMMAND"] = f". ~/profile; {sshd.client['PATHWAYS_SSH_COMMAND']}"
    code = f"{ON_THE_BOX}    there(lambda: print(os.environ['DATA']))"

    def data_seen(value):
        (tmp_path / "box/profile").write_text(f"export DATA={value}")
        return launch.program(code, **sshd.client).succeeds().stderr.split()[-1]

    assert data_seen("old") == "old"
    (server,) = own_servers(sshd)
    server.suspend()
    try:
        launch.program(code, **sshd.client)
        wait_until(lambda: any("relay" in ask(child, "cmdline") for child in sshd.children()))
        assert data_seen("new") == "new"
    finally:
        server.resume()


@pytest.mark.slow
def test_a_program_that_meets_it_draining_gets_the_next(launch, start_sshd):
    sshd = start_sshd(**STAYS)
    (first := launch.program(WAITS, **sshd.client)).read_line()
    (server,) = own_servers(sshd)
    server.terminate()
    second = launch.program(WAITS, **sshd.client)
    wait_until(lambda: "is shutting down" in second.stderr)
    for client in (first, second):
        client.resume()
        assert client.succeeds().stdout.endswith("[1 2 3]\n")
