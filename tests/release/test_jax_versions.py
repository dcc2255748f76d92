"""A client and a server on different releases of JAX."""

import os
import subprocess
import sys

import pytest
from processes import TRAIN, Server

OTHER = os.environ.get("OTHER_JAX_PYTHON")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not OTHER, reason="OTHER_JAX_PYTHON names no environment with another JAX"),
]

PROGRAM = """
import jax, jax.numpy as jnp, numpy as np
mesh = jax.sharding.Mesh(jax.devices(), "x")
x = jax.device_put(np.arange(64.0).reshape(8, 8), jax.NamedSharding(mesh, jax.P("x")))
add = lambda x: jax.lax.psum(x.sum(), "x")
total = jax.shard_map(add, mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P())
print(float(jax.jit(total)(x)), float(jnp.linalg.det(jnp.eye(3) * 2)))
try: jax.ffi.ffi_call("absent", jax.typeof(np.float32(0)))()
except jax.errors.JaxRuntimeError as error: print(error)
"""


def version(python):
    code = "import importlib.metadata as m; print(m.version('jax'))"
    return subprocess.check_output([python, "-c", code], text=True).strip()


@pytest.mark.parametrize(("client", "host"), [(sys.executable, OTHER), (OTHER, sys.executable)])
def test_programs_run_and_a_failure_names_both_versions(launch, client, host):
    serve = ["-P", "-m", "pathways_plugin", "serve", "--listen", "localhost:0", "--cpu-devices", 2]
    server = launch.command(host, *serve, kind=Server).wait_until_ready()
    settings = {"JAX_PLATFORMS": "proxy", "JAX_BACKEND_TARGET": server.target}
    program = launch.command(client, "-P", "-c", PROGRAM, **settings).succeeds()
    assert f"has jaxlib {version(host)}, and this program has {version(client)}." in program.stderr
    output = program.stdout
    assert output.startswith("2016.0 8.0\n")
    assert f"client has jax {version(client)} and the server has jax {version(host)}" in output
    training = launch.command(client, TRAIN, **settings).succeeds()
    assert float(training.stdout.split()[-1].rstrip("%")) > 95
