"""Each patch is still needed. When one of these fails on a new JAX, retire that patch."""

import json
import sys

import jax
import pytest
from processes import Launcher

PROBES = {
    "host callbacks": "jax.jit(lambda x: jax.debug.print('{}', x))(1)",
    "reversed inputs": "jax.device_put(np.float32([1, 2])[::-1])",
    "broadcast inputs": "jax.device_put(np.broadcast_to(np.float32(1), (3,)))",
    "refilled inputs": "1 / (len(refilled()) == 200)",
    "platforms by name": "jax.devices('cpu')",
    "copies between backends": "from_local(sharded(np.ones(2), jax.devices()[:2]))",
    "DLPack out": "np.from_dlpack(jnp.ones(1))",
    "DLPack in": "jax.devices()[0].client.device_from_local_hardware_id(0)",
    "probing for a CUDA pointer": "hasattr(jnp.ones(1), '__cuda_array_interface__')",
    "memory_stats": "jax.devices()[0].memory_stats()",
    "Lowered.cost_analysis": "jax.jit(jnp.sin).lower(1.0).cost_analysis()['transcendentals']",
    "hlo_modules": "jax.jit(jnp.sin).lower(1.0).compile().runtime_executable().hlo_modules()",
    "is_deleted": "1 / deleted_through_alias(jnp.ones(1)).is_deleted()",
    "registering again": "jax.extend.backend.register_backend_factory('proxy', print)",
}
if sys.version_info >= (3, 12):
    PROBES["the buffer protocol"] = "memoryview(jnp.ones(1))"
if jax.__version_info__ >= (0, 12):
    PROBES["exact programs"] = "1 / (lowered(jax.devices()[0]) == lowered(local[0]))"
RUN_PROBES = f"""
import json, jax.extend.backend
def deleted_through_alias(x):
    jax.device_put(x, jax.NamedSharding(jax.make_mesh((2,), "x"), jax.P())).delete()
    return x
jax.devices()
local = jax._src.lib.xla_client.make_cpu_client(num_devices=2).devices()
def refilled(buffer=np.zeros(10_000, np.float32)):
    sent = [buffer.fill(value) or jnp.array(buffer) for value in range(200)]
    return [x for value, x in enumerate(sent) if (np.asarray(x) == value).all()]
def lowered(device):
    return jax.jit(jax.lax.exp2).lower(jax.device_put(1.0, device)).as_text()
def from_local(x):
    return jax.device_put(sharded(np.ones(2), local), x.sharding).block_until_ready()
works = {{}}
for name, probe in {PROBES!r}.items():
    try:
        eval(probe)
        works[name] = True
    except Exception:
        works[name] = False
print(json.dumps(works))
"""
WITHOUT_PATCHES = """
import contextlib
from pathways_plugin.client import connect, activation
activation.switch_on = lambda *arguments, **options: None
connect._quietly = contextlib.nullcontext
"""


def outcomes(program):
    return json.loads(program.succeeds().stdout.splitlines()[-1])


@pytest.fixture(scope="module")
def unpatched(server, tmp_path_factory):
    launcher = Launcher(tmp_path_factory.mktemp("unpatched"))
    program = launcher.program(WITHOUT_PATCHES + RUN_PROBES, target=server.target)
    yield outcomes(program), program.stderr
    launcher.close()


@pytest.mark.parametrize("feature", PROBES)
def test_the_upstream_limit_is_still_there(unpatched, feature):
    assert not unpatched[0][feature]


@pytest.mark.parametrize("noise", ["insecure client credentials", "Begin stack trace"])
def test_the_upstream_noise_is_still_there(unpatched, noise):
    assert noise in unpatched[1]


def test_every_patch_lifts_its_limit(launch, server):
    program = launch.program(RUN_PROBES, target=server.target)
    assert outcomes(program) == dict.fromkeys(PROBES, True)
    assert len(program.stderr.splitlines()) == 1, program.stderr


def test_a_patch_that_cannot_be_installed_costs_only_its_feature(launch, server):
    removal = "del jax._src.lib._jax.hlo_module_cost_analysis\n"
    program = launch.program(removal + RUN_PROBES, target=server.target)
    assert [name for name, works in outcomes(program).items() if not works] == [
        "Lowered.cost_analysis"
    ]
    assert "Lowered.cost_analysis will not work with jax 0." in program.stderr


def test_a_server_that_announces_no_extensions_is_sent_none(launch):
    server = launch.server(
        "--cpu-devices",
        2,
        setup="from pathways_plugin.protocol import extensions; extensions.VERSION = 0",
    )
    program = launch.program(
        RUN_PROBES + "assert jax.devices()[0].memory_stats() is None", target=server.target
    )
    failing = {name for name, works in outcomes(program).items() if not works}
    assert failing == {"host callbacks", "is_deleted", "exact programs"} & PROBES.keys()


def test_jaxlibs_own_transfers_still_take_calls_of_their_own(launch):
    count_calls = """
        from pathways_plugin.front import service
        def route(host, call, original=service.route, **options):
            print(call.method, file=__import__("sys").stderr)
            return original(host, call)
        service.route = route
    """
    server = launch.server(setup=count_calls)
    code = "[float(jax.device_put(np.float32(i))) for i in range(100)]\n"

    def calls(prelude):
        launch.program(prelude + code, target=server.target).succeeds()
        return [server.stderr.count(f"HostBuffer{name}") for name in ("Store", "Lookup")]

    assert calls(WITHOUT_PATCHES) == [100, 100]
    assert calls("") == [132, 100]  # The first few small uploads go jaxlib's way.
