"""Each row of the table of patches is true, and its patch is still needed."""

import contextlib
import json
import pathlib
import re
import sys
import tomllib
import types

import jax
import pytest
from compat.probes import PROBES
from processes import Launcher

from pathways_plugin.client.patches import reads, table, wrap
from pathways_plugin.common.logs import logger

HERE = pathlib.Path(__file__).parent
PERSISTENCE = {"ENABLE_PATHWAYS_PERSISTENCE": 1}
ROWS = [
    table.CLOSE_WHEN_DROPPED,
    table.QUIET_AT_THE_END,
    table.SERVERS_LIBRARIES,
    table.PLATFORM_NAMES,
    *table.FOR_EVERY_PROGRAM,
    *table.FOR_SPEED,
    *table.FOR_PROFILES,
    *table.FOR_CHECKPOINTS,
    *table.FOR_COLOCATED_SERVERS,
]
FACTS = tomllib.loads((HERE / "patches.toml").read_text())
IMPORT_PROBES = f"sys.path.append({str(HERE)!r}); import probes\n"


def printed_by(program):
    return json.loads(program.succeeds().stdout.splitlines()[-1])


def failures(program):
    """Of the probes that the patches should make pass."""
    outcomes = printed_by(program).items()
    return {name: error for name, error in outcomes if error and PROBES[name].patch_lifts_it}


@pytest.fixture(scope="module")
def unpatched(server, tmp_path_factory):
    with contextlib.closing(Launcher(tmp_path_factory.mktemp("unpatched"))) as launcher:
        program = launcher.script(
            HERE / "probes.py", "unpatched", "all", target=server.target, **PERSISTENCE
        )
        return printed_by(program), program.stderr


def test_every_row_has_a_probe_and_every_probe_a_row():
    assert sorted(row.installer for row in ROWS) == sorted(FACTS)
    assert all(facts["probes"] for facts in FACTS.values())
    assert {name for facts in FACTS.values() for name in facts["probes"]} == PROBES.keys()


@pytest.mark.parametrize("name", [name for name, probe in PROBES.items() if probe.applies])
def test_the_upstream_limit_is_still_there(unpatched, name):
    error, installers = unpatched[0][name], [key for key in FACTS if name in FACTS[key]["probes"]]
    assert error, f"Upstream has lifted this limit. Retire that part of {installers}."
    assert re.search(PROBES[name].fails_with, error), "The probe fails for another reason."


@pytest.mark.parametrize("noise", ["insecure client credentials", "Begin stack trace"])
def test_the_upstream_noise_is_still_there(unpatched, noise):
    assert noise in unpatched[1]


def test_every_patch_lifts_its_limit(launch, server, pytestconfig):
    program = launch.script(
        HERE / "probes.py", "patched", "all", target=server.target, **PERSISTENCE
    )
    failed = failures(program)
    if pytestconfig.getoption("cluster"):
        # Workers may hold a second of work, which is all of this probe's. test_interrupts.py has
        # the limit on a cluster.
        failed.pop("dispatch_waits_for_the_devices", None)
    assert failed == {}
    lines = [line for line in program.stderr.splitlines() if "absl" not in line]  # Not Orbax's.
    # The probes connect thrice, and the last one loses its server.
    assert [line[:15] for line in lines] == ["pathways: using"] * 3 + ["pathways: The c"]


@pytest.mark.any_server
@pytest.mark.timeout(240)  # It compares all of JAX and Orbax before and after each patch.
def test_each_function_is_replaced_once_and_as_its_row_says(launch, server):
    found = printed_by(launch.script(HERE / "audit.py", target=server.target, **PERSISTENCE))
    expected = {installer: list(facts["replaces"]) for installer, facts in FACTS.items()}
    if sys.version_info < (3, 12):
        expected["interchange.py:install_buffer_protocol"] = []
    if jax.__version_info__ < (0, 11):
        expected["compiling.py:install_exact_programs"] = []
    if jax._src.lib.version >= (0, 11, 2):
        expected["rearranging.py:install"] = []
        expected["rearranging.py:install_for_pathwaysutils"] = []
    if not hasattr(jax._src.lib._jax, "shard_args"):
        expected["uploads.py:install"].remove("_jax.shard_args")
    if not hasattr(jax._src.lib._jax, "batched_copy_to_host_async"):
        expected["reads.py:install"].remove("_jax.batched_copy_to_host_async")
    if not reads.DEVICE_GET_GOES_BY_LEAF:
        expected["reads.py:install"].remove("jax.device_get")
    assert found["by_installer"] == {name: sorted(names) for name, names in expected.items()}
    # The same names, each once, and none from outside the table, but for one that JAX sets.
    names = [name for replaced in expected.values() for name in replaced]
    assert found["all"] == sorted([*names, "xla_bridge._default_backend"])


def test_a_patch_that_cannot_be_installed_costs_only_its_feature(launch, server):
    removal = "del jax._src.lib._jax.hlo_module_cost_analysis\n"
    program = launch.program(
        removal + IMPORT_PROBES + "probes.main('patched')", target=server.target
    )
    assert list(failures(program)) == ["a_lowered_program_has_a_cost_analysis"]
    assert program.stderr.count("Lowered.cost_analysis will not work with jax 0.") == 1


def test_a_wrapper_survives_a_changed_signature(monkeypatch, caplog):
    def wrapped(function):
        wrap(owner := types.SimpleNamespace(f=function), "f")(
            lambda original, x, y, z=0: original(-x, y, z=z)
        )
        return owner.f

    monkeypatch.setattr(logger, "propagate", True)
    assert wrapped(lambda x, y, z, new: (x, y, z, new))(1, 2, z=3, new=4) == (-1, 2, 3, 4)
    with pytest.raises(TypeError, match="new"):  # The caller's own mistake.
        wrapped(lambda x, y, z: x)(1, 2, new=4)
    with pytest.raises(TypeError, match="parameter y of <lambda> has moved"):
        wrapped(lambda x, new, y: x)
    assert not caplog.text
    assert wrapped(lambda x: x)(1) == wrapped(lambda x, renamed: x)(1, renamed=2) == 1
    assert "its patch is left out" in caplog.text

    calls = []
    with pytest.raises(TypeError, match="not iterable"):
        wrapped(lambda x, y, z: list(calls.append(x)))(1, 2)
    assert calls == [-1]


def test_patches_work_on_a_jax_whose_functions_take_more(launch, server):
    """As a new JAX would, callers pass an argument that our wrappers have never heard of."""
    code = """
        from jax._src import compiler
        from jax._src.interpreters import pxla
        places = [(compiler, "backend_compile_and_load")]
        places += [(pxla.ExecuteReplicated, "_handle_token_bufs")]
        seen = set()
        def replace(owner, name, function):
            stock = getattr(owner, name)
            setattr(owner, name, lambda *args, **kwargs: function(stock, *args, **kwargs))
        def takes_more(stock, *args, by_name):
            seen.add((stock.__name__, args[-1], by_name))
            return stock(*args[:-1])
        for place in places: replace(*place, takes_more)
        jax.devices()
        for place in places: replace(*place, lambda ours, *args: ours(*args, "last", by_name=1))
        jax.jit(lambda x: jax.debug.print("{}", x + 1, ordered=True))(1)
        print(sorted(seen))
    """
    program = launch.program(code, target=server.target).succeeds()
    seen = [("_handle_token_bufs", "last", 1), ("backend_compile_and_load", "last", 1)]
    assert (program.stdout, program.stderr.count("\n")) == (f"2\n{seen}\n", 1)


def test_without_the_patches_for_speed_only_speed_is_lost(launch, server):
    code = IMPORT_PROBES + "probes.main('patched')"
    program = launch.program(code, target=server.target, PATHWAYS_SPEED_PATCHES=0)
    lost = {name for row in table.FOR_SPEED for name in FACTS[row.installer]["probes"]}
    assert failures(program).keys() == lost | {"an_upload_takes_no_call_of_its_own"}


def test_another_makers_server_is_sent_no_extensions(launch):
    server = launch.server(
        "--cpu-devices",
        2,
        setup="from pathways_plugin.protocol import extensions; extensions.SESSION_ATTRIBUTE = 'x'",
    )
    program = launch.program(
        IMPORT_PROBES + "probes.main('patched'); assert jax.devices()[0].memory_stats() is None",
        target=server.target,
    )
    expected = {name for name, probe in PROBES.items() if probe.needs_our_server and probe.applies}
    assert failures(program).keys() == expected


def test_jaxlibs_own_transfers_still_take_calls_of_their_own(launch):
    count_calls = """
        from pathways_plugin.front import service
        def route(host, call, original=service.route, **options):
            print(call.method, file=__import__("sys").stderr)
            return original(host, call, **options)
        service.route = route
    """
    server = launch.server(setup=count_calls)
    code = "[float(jax.device_put(np.float32(i))) for i in range(100)]\n"

    def calls(prelude):
        launch.program(prelude + code, target=server.target).succeeds()
        return [server.stderr.count(f"HostBuffer{name}") for name in ("Store", "Lookup")]

    assert calls(IMPORT_PROBES + "probes.leave_out_the_patches()\n") == [100, 100]
    assert calls("") == [132, 100]  # The first few small uploads go jaxlib's way.
