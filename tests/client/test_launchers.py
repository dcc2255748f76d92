"""An embedded server starts wherever plain JAX does."""

import os
import pathlib
import shutil
import subprocess
import sys
import sysconfig

import pytest

import pathways_plugin

SUM = "import jax; print(jax.numpy.arange(4).sum())"


@pytest.mark.skipif(os.geteuid() or not shutil.which("setpriv"), reason="needs root and setpriv")
def test_with_other_accounts_processes_hidden(launch):
    """The capability lets another account read this Python. It does not open /proc."""
    script = """
        mount -t proc -o hidepid=1 proc /proc
        setpriv --reuid=65534 --regid=65534 --clear-groups \\
            --inh-caps=+dac_read_search --ambient-caps=+dac_read_search "$@"
        exit
    """
    under = "unshare", "--mount", "sh", "-ec", script, "sh"
    assert launch.script("-c", SUM, under=under).succeeds().stdout == "6\n"


@pytest.mark.parametrize("start", ["embedded", pytest.param("serve", marks=pytest.mark.slow)])
def test_with_packages_that_a_launcher_has_put_on_the_path(launch, tmp_path, start):
    """The interpreter has a JAX of its own, which the launcher's has to win over."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    (own,) = tmp_path.glob("bare/lib/*/site-packages")
    (own / "jax.py").write_text("raise ImportError('the wrong JAX')")
    path = [sysconfig.get_path("purelib"), str(pathlib.Path(pathways_plugin.__file__).parents[1])]
    python = tmp_path / "bare/bin/python", "-c"
    launcher = f"import sys; sys.path[1:1] = {path}; "
    if start == "embedded":
        program = launch.command(*python, launcher + SUM, JAX_PLATFORMS="proxy")
    else:
        serve = launcher + "import pathways_plugin.__main__", "serve", "--listen", "unix:s"
        server = launch.command(*python, *serve, "--local-workers", 1)
        program = launch.program(SUM, target=server.read_line().partition("=")[2])
    assert program.succeeds().stdout == "6\n"


@pytest.mark.parametrize(
    ("options", "outcome"), [("", "need real threads"), ("thread=False", "10")]
)
def test_under_gevent_a_callback_works_or_is_refused(launch, server, options, outcome):
    code = f"""if True:
        import gevent.monkey
        gevent.monkey.patch_all({options})
        import jax
        x = jax.numpy.arange(4)
        print(x.sum())
        try:
            for _ in range(5): y = jax.pure_callback(lambda v: v + 1, x, x)
            print(y.sum())
        except RuntimeError as error: print(error)
    """
    before, after = launch.script("-c", code, target=server.target).succeeds().stdout.splitlines()
    assert before == "6" and outcome in after
