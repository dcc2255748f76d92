"""Each of JAX's settings takes effect, or gets a warning."""

import re

import jax
import numpy as np
import pytest
from jax._src import config, xla_bridge
from processes import free_port

from pathways_plugin.compat import settings

needs_subnormals = pytest.mark.skipif(
    settings.value("jax_cpu_flush_subnormals") is None, reason="this JAX has no such setting"
)


def unused(program):
    return re.findall(r"pathways: (.*) has no effect", program.succeeds().stderr)


@needs_subnormals
def test_a_compiler_setting_follows_the_program_and_not_its_environment(launch):
    code = """
        for flush in (True, False):
            jax.config.update("jax_cpu_flush_subnormals", flush)
            print(np.asarray(jax.jit(lambda x: x * 2)(np.float32(1e-39))))
    """
    assert launch.program(code, JAX_CPU_FLUSH_SUBNORMALS=0).succeeds().stdout == "0.0\n2e-39\n"


def test_a_debug_option_that_we_have_never_heard_of_reaches_the_server(remote, monkeypatch):
    def options(*args, stock=jax._src.compiler.get_compile_options, **kwargs):
        made = stock(*args, **kwargs)
        made.executable_build_options.debug_options.xla_cpu_enable_fast_math = True
        made.executable_build_options.debug_options.xla_cpu_fast_math_honor_nans = False
        return made

    def is_nan():
        return bool(jax.jit(lambda x: x != x)(np.float32("nan")))

    assert is_nan()
    monkeypatch.setattr(jax._src.compiler, "get_compile_options", options)
    assert not is_nan()


def test_every_flag_that_jax_reads_to_open_devices_is_accounted_for():
    holders = {
        id(h) for h in vars(xla_bridge).values() if isinstance(h, config.Flag | config.State)
    }
    names = {name for name, holder in jax.config._value_holders.items() if id(holder) in holders}
    choose_a_backend = {"jax_xla_backend", "jax_backend_target", "jax_platform_name"}
    warned_of = {"jax_cpu_enable_async_dispatch"}
    for_several_processes = re.compile("cross_host|topology_timeout|by_process_index")
    others = names - choose_a_backend - warned_of - settings.DEVICE_DEFAULTS.keys()
    assert [name for name in others if not for_several_processes.search(name)] == []


def test_an_embedded_server_gets_the_settings_for_devices_and_none_of_the_guards(launch, tmp_path):
    (tmp_path / "report.py").write_text(
        "import jax; print(jax.config.read('jax_cuda_visible_devices'), jax.config.jax_disable_jit)"
    )
    guards = [
        "ENABLE_CHECKS",
        "THREAD_GUARD",
        "DISABLE_JIT",
        "DEBUG_LEAKED_CLIENTS_ON_CLEAR_BACKENDS",
    ]
    program = launch.program(
        """
        jax.config.update("jax_cuda_visible_devices", "1,3")
        jax.config.update("jax_debug_leaked_clients_on_clear_backends", False)
        print(sharded(np.arange(4)).sum())
        """,
        PATHWAYS_PRELOAD="report",
        JAX_NUM_CPU_DEVICES=2,
        **{f"JAX_{name}": 1 for name in guards},
    ).succeeds()
    assert program.stdout == "6\n"
    assert program.stderr.splitlines()[:-1] == ["1,3 False"]


@pytest.mark.any_server
def test_what_a_running_server_cannot_honour_is_named_once(launch, server, tmp_path):
    program = launch.program(
        """
        jax.config.update("jax_cpu_enable_async_dispatch", False)
        jax.config.update("jax_num_cpu_devices", 3)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        jnp.sin(1.0)
        jax.config.update("jax_compilation_cache_dir", "cache")
        jax.config.update("jax_compilation_cache_max_size", 100)
        jax.config.update("jax_compilation_cache_expect_pgle", True)
        jnp.cos(1.0), jnp.tan(1.0)
        """,
        target=server.target,
    )
    assert unused(program) == [
        *("jax_cpu_enable_async_dispatch=False", "jax_num_cpu_devices=3"),
        "jax_compilation_cache_expect_pgle=True",
    ]
    assert not (tmp_path / "cache").exists()


@pytest.mark.parametrize(
    ("before", "after", "variable"),
    [
        ("", "jax.config.update('jax_platforms', 'cpu')", "proxy"),
        ("os.environ['JAX_PLATFORMS'] = 'cpu'", "", "proxy"),
        ("", "os.environ['JAX_PLATFORMS'] = 'proxy'", None),
    ],
)
def test_a_program_that_ends_up_on_local_devices_is_told(launch, before, after, variable):
    code = f"import os\n{before}\nimport jax\n{after}\njax.devices()"
    program = launch.script("-c", code, target="unix:/none", JAX_PLATFORMS=variable).succeeds()
    (line,) = [line for line in program.stderr.splitlines() if line.startswith("pathways")]
    assert "JAX_PLATFORMS was set to proxy, but" in line


def test_a_server_started_beside_its_clients_is_not(launch):
    server = launch.server(JAX_PLATFORMS="proxy", JAX_BACKEND_TARGET="unix:/none")
    assert "local devices" not in server.stderr


@pytest.mark.any_server
@pytest.mark.parametrize("platforms", [None, "cpu"])
@pytest.mark.parametrize("first", ["jax.devices()", ""])
def test_a_compiler_pass_of_this_process_is_refused(launch, server, first, platforms):
    program = launch.program(
        f"""
        from jax.extend.xla import register_hlo_module_transformation
        {first}
        register_hlo_module_transformation([].append, name="mine", platforms={platforms!r})
        print(jnp.ones(2) + 1)
        """,
        target=server.target,
    )
    assert "An HLO transformation cannot run in this" in program.fails().stderr
    assert not program.stdout


@pytest.mark.any_server
def test_a_program_that_only_imports_the_api_for_passes_runs(launch, server):
    program = launch.program("import jax.extend.xla; print(jnp.add(1, 2))", target=server.target)
    assert program.succeeds().stdout == "3\n"


@pytest.mark.any_server
def test_several_controllers_are_refused(launch, server):
    at = f"127.0.0.1:{free_port()}"
    code = "jax.distributed.initialize({0!r}, 2, {1}, coordinator_bind_address={0!r}); jnp.ones(1)"
    for program in [launch.program(code.format(at, i), target=server.target) for i in range(2)]:
        assert "jax.distributed.initialize has joined 2 processes" in program.fails().stderr
