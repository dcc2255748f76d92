"""`pathways check`, on CPU devices."""

import re
import sys

import pytest
from processes import wait_until

from pathways_plugin.check import checks
from pathways_plugin.check.report import Report


def outcomes(report):
    """By where and what."""
    rows = re.findall(r"^(ok|FAILED|skipped) +(.{12})(.{28})", report, re.MULTILINE)
    return {(where.strip(), name.strip()): outcome for outcome, where, name in rows}


@pytest.mark.slow
@pytest.mark.timeout(200)
def test_this_machine_passes(launch, tmp_path):
    check = launch.pathways("check", "--logs", tmp_path / "logs")
    check.popen.wait(160)
    found = outcomes(check.succeeds().stdout)
    assert (set(found.values()), len(found)) == ({"ok"}, 17), check.stdout
    assert "Slice 0 is down" in (tmp_path / "logs/cluster-starts-1.log").read_text()


@pytest.mark.slow
def test_a_running_server_is_checked_and_its_user_left_alone(launch, tmp_path):
    server = launch.server("--cpu-devices", 2, "--idle-timeout", 1)
    code = "x = sharded(np.arange(4)); print(x.sum()); input(); print(x.sum())"
    user = launch.program(code, target=server.target)
    assert user.read_line() == "6"
    processes = server.device_processes()
    check = launch.pathways("check", server.target, "--checkpoints", tmp_path / "shared")
    found = outcomes(check.succeeds().stdout)
    passed = [name for (_, name), outcome in found.items() if outcome == "ok"]
    assert passed[1:] == ["results match plain JAX", "collectives", "transfers", "checkpoints"]
    assert "other sessions have the devices" in check.stdout
    assert server.device_processes() == processes
    assert not list((tmp_path / "shared").iterdir())
    user.resume()
    assert user.succeeds().stdout == "6\n"


@pytest.mark.slow
def test_a_server_that_computes_wrongly_fails_and_the_rest_is_still_checked(launch):
    wrong_sine = """
        from pathways_plugin.compat import executables
        def compile_module(module, *rest, original=executables.compile_module):
            text = str(module).replace("stablehlo.sine", "stablehlo.cosine")
            return original(executables.mlir.ir.Module.parse(text, module.context), *rest)
        executables.compile_module = compile_module
    """
    server = launch.server("--single-process", setup=wrong_sine)
    report = launch.pathways("check", server.target).fails().stdout
    found = outcomes(report)
    assert found["the server", "results match plain JAX"] == "FAILED"
    assert "Not equal to tolerance" in report
    assert found["the server", "transfers"] == "ok"


def test_a_check_that_hangs_is_stopped(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("pathways_plugin.check.report._LEAST_SECONDS", 0)
    started = []

    def hang(trial):
        started.append(trial.plain_program("hold", JAX_PLATFORMS="cpu"))
        return started[0].says("done", trial.deadline)

    assert not Report(tmp_path).run("here", "hangs", 0.1, hang)
    assert "time ran out while it waited for the program 'hold'" in capsys.readouterr().out
    wait_until(lambda: started[0]._popen.returncode is not None)


def test_without_orbax_checkpoints_are_skipped(tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "orbax", None)
    check = checks.of_programs(None, tmp_path)[-1]
    assert Report(tmp_path).run("here", check.name, 10, lambda trial: check.run(trial, None))
    assert re.match("skipped .* Orbax is not installed", capsys.readouterr().out)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        (["unix:absent"], "No `pathways serve` answers"),
        (["unix:absent", "--platform", "cuda"], "Leave out --platform"),
        (["--logs", "/dev/null/logs"], "Cannot write in --logs /dev/null/logs"),
        (["--checkpoints", "gs://bucket"], "and not a bucket"),
    ],
)
def test_bad_arguments(launch, arguments, text):
    assert text in launch.pathways("check", *arguments).fails().stderr
