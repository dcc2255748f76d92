"""A numpy input is sent as of the call, when the server cannot copy it from our memory."""

import pytest
from processes import REPOSITORY

AS_IF_REMOTE = """
from pathways_plugin.transfers import shared_memory
shared_memory.challenge = lambda: ""
"""


def test_a_buffer_may_be_refilled_at_once_on_every_route(launch, server):
    program = launch.program(
        AS_IF_REMOTE
        + """
from pathways_plugin.client.patches import numpy_inputs
numpy_inputs._MAX_COPIED_BYTES = 5 * 2**20  # So that both ways are taken.
rows, columns = (jax.NamedSharding(jax.make_mesh((4,), "x"), jax.P(*s)) for s in ("x", (None, "x")))
for size in (64, 2**19, 2**21):
    buffer = np.zeros((4, size // 4), np.float32)
    copy = jax.jit(lambda x: x + 0)
    routes = {
        "device_put": jax.device_put,
        "rows": lambda x: jax.device_put(x, rows),
        "columns": lambda x: jax.device_put(x, columns),
        "reversed": lambda x: jax.device_put(x[::-1]),
        "asarray": jnp.asarray,
        "jit": copy,
        "sharded jit": jax.jit(lambda x: x + 0, in_shardings=rows),
        "Compiled": copy.lower(buffer).compile(),
        "by keyword": lambda x, f=copy.lower(x=buffer).compile(): f(x=x),
        "callback": lambda x: jax.make_array_from_callback(x.shape, rows, x.__getitem__),
    }
    for name, send in routes.items():
        sent = []
        for value in range(4):
            buffer.fill(value); sent.append(send(buffer)); buffer.fill(-1)
        if any((np.asarray(x) != value).any() for value, x in enumerate(sent)):
            print(name, size)
copy(np.float32(0)); scalar = np.zeros((), np.float32)  # These share an entry in jit's cache.
sent = [scalar.fill(value) or copy(scalar) for value in range(30)]
assert list(map(int, sent)) == list(range(30))
""",
        target=server.target,
    )
    assert program.succeeds().stdout == ""


@pytest.mark.slow
def test_it_takes_little_extra_memory(launch, server):
    program = launch.program(
        AS_IF_REMOTE
        + f"""
sys.path.append({str(REPOSITORY / "tests")!r})
from processes import peak_memory
large, batch = np.ones(2**26, np.float32), np.ones(2**22, np.float32)
jax.device_put(batch[: 2**19]).block_until_ready()
before = peak_memory(os.getpid())
jax.block_until_ready([jax.device_put(large), *[jax.device_put(batch) for _ in range(16)]])
print((peak_memory(os.getpid()) - before) // 2**20)
""",
        target=server.target,
    )
    assert int(program.succeeds().stdout) < 128  # Of 512 MiB.
