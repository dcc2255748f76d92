"""PATHWAYS_DEVICES gives a session devices and processes of its own."""

import pytest
from processes import TRAIN, wait_until

from pathways_plugin.common.errors import StatusError
from pathways_plugin.common.storage import Roots


def test_sessions_get_their_own_devices_processes_and_flags(lab, console, launch, tmp_path):
    flags = f"--xla_dump_to={tmp_path / 'dump'}"
    three = console(lab, 3, "three", XLA_FLAGS=flags).ready()
    one = console(lab, 1, "one").ready()
    assert (three.ids, one.ids) == ("[0, 1, 2]", "[0]")
    assert three.ask("sharded(np.arange(6)).sum()") == "15"
    assert one.ask("jax.jit(jnp.cumsum)(np.arange(3))") == "[0 1 3]"
    dumped = " ".join(path.name for path in (tmp_path / "dump").iterdir())
    assert "sum" in dumped
    assert "cumsum" not in dumped
    assert "does not see" not in three.process.stderr
    assert one.ask("there(os.getpid)") != three.ask("there(os.getpid)")

    status = lab.status()
    assert [a["devices"] for a in status["allotments"]] == [[0, 1, 2], [3]]
    first, second = (session["allotment"] for session in status["sessions"])
    assert [device["allotment"] for device in status["devices"]] == [first] * 3 + [second]
    shown = launch.pathways("status", lab.target).succeeds().stdout.splitlines()
    assert [("three.py" in row, "one.py" in row) for row in shown[3:7]] == [
        *[(True, False)] * 3,
        (False, True),
    ]
    three.leave()
    one.leave()
    wait_until(lambda: not lab.device_processes())


def test_programs_that_ask_for_nothing_share_the_cpus_and_nothing_else(
    lab, console, launch, tmp_path
):
    first = console(lab, name="first", XLA_FLAGS=f"--xla_dump_to={tmp_path / 'dump'}").ready()
    second = console(lab, name="second").ready()
    assert first.ids == second.ids == "[0, 1, 2, 3]"
    assert first.ask("jax.jit(jnp.cumprod)(np.arange(3))") == "[0 0 0]"
    assert second.ask("jax.jit(jnp.cumsum)(np.arange(3))") == "[0 1 3]"
    dumped = " ".join(path.name for path in (tmp_path / "dump").iterdir())
    assert ("cumprod" in dumped, "cumsum" in dumped) == (True, False)
    for question in ("there(os.getpid)", "there(lambda: np.random.randint(2**31))"):
        assert first.ask(question) != second.ask(question)
    held = [(a["devices"], a["shared"]) for a in lab.status()["allotments"]]
    assert held == [([0, 1, 2, 3], True)] * 2
    shown = launch.pathways("status", lab.target).succeeds().stdout.splitlines()
    assert all("first.py" in row and "second.py" in row for row in shown[3:7])


def test_what_colocated_python_has_written_is_flushed_at_the_end(lab, console, tmp_path):
    client, file = console(lab).ready(), tmp_path / "log"
    keep = f"sys.__dict__.setdefault('log', open({str(file)!r}, 'w'))"
    assert client.ask(f"there(lambda: {keep}.write('kept'))") == "4"
    client.leave()
    wait_until(lambda: not lab.status()["allotments"])
    assert file.read_text() == "kept"


@pytest.mark.slow
def test_results_are_plain_jaxs(lab, launch, plain_training):
    assert (
        launch.script(TRAIN, target=lab.target, PATHWAYS_DEVICES=4).succeeds().stdout
        == plain_training
    )


def test_what_cannot_be_given_is_refused_at_once(lab, console):
    too_many, bad_flag = console(lab, 5), console(lab, 1, XLA_FLAGS="--xla_no_such_flag=1")
    assert "asks for 5 devices, and this server has 4" in too_many.process.fails().stderr
    assert "its XLA_FLAGS were refused" in bad_flag.process.fails().stderr
    assert "--xla_no_such_flag" in bad_flag.process.stderr
    assert console(lab).ready().ask("sharded(np.arange(4)).sum()") == "6"


def test_an_admin_sets_a_default_and_a_most_for_each_user(launch, console):
    server = launch.server("--cpu-devices", 4, "--default-devices", 2, "--max-devices", 3)
    refused, first = console(server, 4), console(server, LOGNAME="ann").ready()
    assert first.ids == "[0, 1]"
    assert "4 devices, and this server's --max-devices is 3" in refused.process.fails().stderr
    second = console(server, LOGNAME="ann").says("One user may hold 3 at most")
    assert console(server, 1, LOGNAME="bob").ready().ids == "[0]"  # He passes her by.
    first.leave()
    assert second.ready().ids == "[0, 1]"


def test_a_default_that_is_too_large_stops_the_server(launch):
    server = launch.pathways("serve", "--listen", "127.0.0.1:0", "--default-devices", 2)
    assert "--default-devices is 2, but this server has 1" in server.fails().stderr


def test_a_single_process_refuses(launch, console):
    server = launch.server("--single-process")
    assert "cannot give a session devices" in console(server, 1).process.fails().stderr


def test_an_embedded_server_opens_that_many(launch):
    program = launch.program("print(jax.device_count())", PATHWAYS_DEVICES=3)
    assert program.succeeds().stdout == "3\n"


@pytest.mark.parametrize("value", ["0", "-1", "1.5", "0,1", "all"])
def test_a_bad_count_is_explained(value, monkeypatch):
    from pathways_plugin.common import config
    from pathways_plugin.common.errors import SetupError

    monkeypatch.setenv("PATHWAYS_DEVICES", value)
    with pytest.raises(SetupError, match=f"PATHWAYS_DEVICES is '{value}'. Set it to a number"):
        config.devices()


def test_flags_cannot_name_files_outside_the_storage_roots(tmp_path):
    roots = Roots([str(tmp_path)])
    roots.admit_xla_flags(f"--xla_dump_to='{tmp_path}/a b'\n--xla_dump_hlo_as_text --a=")
    for flags in ("--xla_dump_to=/etc", '--a=1 --xla_dump_to="/etc"', "--a=1 /etc", "--a=\0"):
        with pytest.raises(StatusError):
            roots.admit_xla_flags(flags)
