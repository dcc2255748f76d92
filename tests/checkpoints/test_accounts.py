"""The client and the server under different Unix accounts."""

import contextlib
import json
import re
import shutil
import subprocess
import sys

import accounts
import processes
import pytest
import tensorstore
from accounts import COLLEAGUE, SERVER, USER, can, make

from pathways_plugin.common import acls, storage

pytestmark = pytest.mark.any_jax

# Runs each line of its input, so that one import of Orbax serves all the tests.
CLIENT = """
import datetime, json, shutil, orbax.checkpoint as ocp
from orbax.checkpoint._src.serialization.cloud_pathways_helper import write_arrays
from pathwaysutils.plugin_executable import PluginExecutable
values = np.arange(4096, dtype=np.float32).reshape(4, -1)
state = {"x": sharded(values)}
def train(folder, **format):
    options = ocp.CheckpointManagerOptions(max_to_keep=1)
    handler = ocp.PyTreeCheckpointHandler(**format)
    with ocp.CheckpointManager(folder, options=options, item_handlers=handler) as manager:
        for step in (1, 2):
            manager.save(step, args=ocp.args.PyTreeSave(state))
        manager.wait_until_finished()
    assert os.listdir(folder) == ["2"]
    restore(f"{folder}/2/default")
def train_with_googles_handler(folder):
    from orbax.checkpoint._src.serialization import cloud_pathways_array_handler as google
    handler = jax.Array, google.CloudPathwaysArrayHandler()
    registry = ocp.type_handlers.create_type_handler_registry(handler)
    train(folder, use_ocdbt=False, type_handler_registry=registry)
def with_v1(folder):
    from orbax.checkpoint import v1
    v1.save(folder, state)
    assert (v1.load(folder, state)["x"] == values).all()
    shutil.rmtree(folder)
def start_saving(folder):
    ocp.CheckpointManager(folder).save(1, args=ocp.args.StandardSave(state))
def restore(folder):
    assert (ocp.StandardCheckpointer().restore(folder, state)["x"] == values).all()
def write(folder):
    write_arrays(folder, ["x"], [state["x"]], datetime.timedelta(minutes=1)).result()
def trace(folder):
    program = PluginExecutable(json.dumps({"profileRequest": {"traceLocation": folder}}))
    for _ in ("start", "stop"):
        program.call()[1].result()
for line in sys.stdin:
    try:
        exec(line)
        print(json.dumps(""))
    except Exception as error:
        print(json.dumps(f"{type(error).__name__}: {error}"))
"""


@pytest.fixture(scope="module")
def top():
    folder = accounts.public_folder()
    yield folder
    shutil.rmtree(folder)


@contextlib.contextmanager
def connected(top, account, *flags):
    """Gives a function that runs a line as the user, and returns its error's text, if any."""
    with contextlib.closing(processes.Launcher(top)) as launch:
        server = launch.server(
            *flags, under=accounts.command(account, 0o077), PATHWAYS_TOKEN="test" * 8
        )
        settings = {"PATHWAYS_TOKEN": "test" * 8, "ENABLE_PATHWAYS_PERSISTENCE": 1}
        under = accounts.command(USER)
        client = launch.program(CLIENT, target=server.target, under=under, **settings)

        def run(line, umask=0o022):
            client.popen.stdin.write(f"os.umask({umask}); {line}\n".encode())
            return json.loads(client.read_line())

        yield run


@pytest.fixture(scope="module")
def run(top):
    with connected(top, SERVER, "--cpu-devices", 2) as run:
        yield run


@pytest.fixture(params=["with ACLs", "without ACLs"])
def disk(top, request):
    """A folder of root's, on a file system of either kind."""
    folder = make(top / str(len(list(top.iterdir()))), 0o755)
    if request.param == "with ACLs":
        if not acls.are_supported(folder):
            pytest.skip("/tmp has no ACLs")
        yield folder
        return
    if subprocess.run(["mount", "-t", "ramfs", "-o", "mode=755", "none", folder]).returncode:
        pytest.skip("cannot mount a file system")
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


def cure(error):
    return re.search("`(setfacl .*?)`", error)[1]


@pytest.mark.parametrize(
    ("mode", "umask", "format"),
    [
        (0o2770, 0o022, ""),
        (0o2770, 0o002, ""),
        (0o770, 0o027, ""),
        (0o770, 0o077, "use_ocdbt=False, use_zarr3=True"),
        (0o777, 0o077, ""),
    ],
)
def test_saving_restoring_and_deleting_in_a_folder_of_both(run, disk, mode, umask, format):
    lab = make(disk / "lab", mode)
    assert run(f"train('{lab}/mine/run', {format})", umask) == ""
    if acls.are_supported(lab) and umask != 0o002:  # Only the server was let in.
        paths = list(lab.rglob("*"))
        assert not any(can(COLLEAGUE, "test", "-w", path) for path in paths)
        assert umask != 0o077 or not any(can(COLLEAGUE, "test", "-r", path) for path in paths)
    assert can(USER, "rm", "-r", lab / "mine")


def test_orbax_v1(run, disk):
    assert run(f"with_v1('{make(disk / 'lab', 0o770)}/run/c')", 0o077) == ""


@pytest.mark.skipif(not shutil.which("setfacl"), reason="needs setfacl")
@pytest.mark.parametrize("disk", ["with ACLs"], indirect=True)
def test_googles_handler_works_after_the_cure(run, disk):
    folder = make(disk / "lab", 0o770) / "run"
    assert can(USER, "sh", "-c", cure(run(f"train_with_googles_handler('{folder}')")))
    assert run(f"train_with_googles_handler('{folder}')") == ""


def test_what_a_killed_server_leaves_can_be_deleted(disk):
    lab = make(disk / "lab", 0o770, USER)
    code = f"""
import os, pathlib
from pathways_plugin.common import permissions
os.umask(0o077)
with permissions.inheriting([folder := pathlib.Path("{lab}/x/d")]):
    (folder / "chunk").touch()
    os._exit(0)
"""
    assert can(SERVER, sys.executable, "-c", code)
    assert can(USER, "rm", "-rf", lab / "x")


def test_what_the_server_had_in_a_folder_stays_private(run, disk):
    lab = make(disk / "lab", 0o770)
    private = make(make(lab / "x", 0o770) / "private", 0o700, SERVER, SERVER)
    assert run(f"write('{lab}')") == ""
    assert not can(USER, "test", "-r", private)


def test_a_folder_like_tmp_is_not_opened_to_everyone(run, disk):
    sticky = make(disk / "tmp", 0o1777)
    error = run(f"train('{sticky}/run')")
    assert error == "" if acls.are_supported(sticky) else "may not write in" in error
    assert not any(can(COLLEAGUE, "test", "-w", path) for path in sticky.rglob("*"))


@pytest.mark.parametrize("mode", [0o755, 0o700])
def test_any_other_folder_is_refused_at_once_with_a_cure_that_works(run, disk, mode):
    home = make(disk / "home", mode, USER, USER)
    for _ in range(1 + (mode == 0o700)):  # One cure is for the way in, and one for the folder.
        error = run(f"start_saving('{home}/run')")
        assert error.startswith(f"ValueError: PERMISSION_DENIED: The server's account, {SERVER},")
        assert f"belongs to {USER}" in error
        if acls.are_supported(home):
            if not shutil.which("setfacl"):
                pytest.skip("needs setfacl")
            assert can(USER, "sh", "-c", cure(error))
        else:
            by_group = re.search("`(chgrp .*?)`", error)[1].replace("GROUP", str(accounts.LAB))
            assert can(USER, "sh", "-c", by_group)
    assert run(f"train('{home}/run')") == ""


def test_a_restore_that_the_server_may_not_read(run, disk):
    lab, home = make(disk / "lab", 0o770), make(disk / "home", 0o755, USER, USER)
    save = "ocp.PyTreeCheckpointer().save('{0}/c', dict(x=values)); restore('{0}/c')"
    assert run(save.format(lab), 0o077) == ""
    assert re.search("may not read .*`setfacl -R", run(save.format(home), 0o077))


@pytest.mark.parametrize("action", ["write", "trace"])
def test_what_pathwaysutils_has_the_server_write(run, disk, action):
    lab, home = make(disk / "lab", 0o770), make(disk / "home", 0o755, USER, USER)
    assert run(f"{action}('{lab}/new/folder')") == ""
    assert any(path.is_file() for path in lab.rglob("*"))
    assert run(f"shutil.copytree('{lab}/new', '{lab}/copy'); shutil.rmtree('{lab}/new')") == ""
    error = run(f"{action}('{home}/new/folder')")
    assert cure(error) == f"setfacl -m u:{SERVER}:rwx,d:u:{SERVER}:rwx {home}"


@pytest.mark.slow
@pytest.mark.parametrize(("account", "flags"), [(SERVER, ["--local-workers", 2]), (0, [])])
def test_a_cluster_and_a_server_of_roots(top, disk, account, flags):
    lab = make(disk / "lab", 0o770)
    with connected(top, account, "--cpu-devices", 2, *flags) as run:
        assert run(f"train('{lab}/a')", 0o077) == ""
        assert run(f"train('{lab}/b', use_ocdbt=False, use_zarr3=True)") == ""
        assert run(f"trace('{lab}/c')") == ""
    assert can(USER, "rm", "-r", *lab.iterdir())


def test_a_folder_that_cannot_be_made_is_named_without_nul_bytes():
    store = tensorstore.KvStore.open(storage.kvstore("/proc/a/b/c/")).result()
    with pytest.raises(ValueError, match="directory") as caught:
        store.write(b"x", b"").result()
    assert '"/proc/a/b/c/x"' in storage.failure("save", caught.value).message
