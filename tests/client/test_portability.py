"""Other Pythons, other systems and other versions of JAX."""

import pytest

# What Python's documentation does not promise on macOS, or conda's builds lack.
LIKE_MACOS = """
import os, socket
for name in ("waitid", "pidfd_open", "memfd_create", "posix_spawn", "pipe2", "sched_getaffinity"):
    delattr(os, name) if hasattr(os, name) else None
del socket.TCP_KEEPIDLE, socket.TCP_USER_TIMEOUT, socket.SO_PEERCRED
"""
LIKE_WINDOWS = """
import os, signal, sys, jax, psutil
sys.platform, sys.modules["fcntl"] = "win32", None
del os.sysconf, os.register_at_fork, os.getuid, os.uname, signal.SIGHUP
"""


@pytest.mark.parametrize("route", ["embedded", pytest.param("cluster", marks=pytest.mark.slow)])
def test_it_needs_none_of_linuxs_own_calls(launch, tmp_path, route):
    (tmp_path / "sitecustomize.py").write_text(LIKE_MACOS)
    like_macos, target = {"PYTHONPATH": tmp_path}, None
    if route == "cluster":
        target = launch.server("--local-workers", 2, "--tls-self-signed", **like_macos).target
    code = "assert not hasattr(os, 'waitid'); print(sharded(np.arange(4)).sum())"
    assert launch.program(code, target=target, **like_macos).succeeds().stdout == "6\n"


def test_on_windows_it_is_harmless_until_it_is_selected(launch):
    code = LIKE_WINDOWS + "import pathways_plugin.persistence; print(jax.devices())"
    unselected = launch.script("-c", code, JAX_PLATFORMS=None).succeeds()
    assert (unselected.stdout, unselected.stderr) == ("[CpuDevice(id=0)]\n", "")
    assert "Run the program in WSL" in launch.script("-c", code).fails().stderr
    command = launch.script("-c", LIKE_WINDOWS + "import pathways_plugin.__main__", "serve")
    assert command.fails().stderr.startswith("pathways: pathways-plugin does not run on Windows")


@pytest.mark.any_server
def test_a_newer_jax_gets_one_warning(launch, server):
    program = launch.program(
        """
        import jax.extend
        jax.__version__ = "0.100.0.dev1"
        jax.devices(); jax.extend.backend.clear_backends(); jax.devices()
        """,
        target=server.target,
    )
    assert program.succeeds().stderr.count("jax 0.100.0.dev1 is newer than any") == 1
