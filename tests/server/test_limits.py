"""Input past each limit is refused with its flag's name, is not buffered, and ends no session."""

import pytest
from processes import peak_memory

ATTEMPT = """
def attempt(make):
    try: jax.block_until_ready(make()); print("fine")
    except Exception as error: print(str(error).replace("\\n", " "))
"""


def test_sessions_programs_messages_and_transfers(launch):
    server = launch.server(
        *("--max-sessions", 1, "--max-program-size", "1M", "--max-message-size", "4K"),
        *("--max-transfer-size", "8M"),
        fork=False,  # A fork's memory would also grow as it first touches its libraries.
    )
    client = launch.program(
        ATTEMPT
        + """
x = jnp.arange(4.0) + 1; print(x); input()
large = np.random.default_rng(0).random(2**24, np.float32)
attempt(lambda: jax.ffi.ffi_call("any", jax.typeof(x))(table="x" * 2**26))
attempt(lambda: jax.jit(lambda xs: xs[::-1], keep_unused=True)([x] * 600))
attempt(lambda: jax.device_put(large))
attempt(jnp.zeros(2**22)._single_device_array_to_np_array_did_copy)  # By jaxlib's own download.
attempt(lambda: [jax.device_get(jax.device_put(large[: 2**20])) for _ in range(5)])
""",
        target=server.target,
    )
    client.read_line()
    assert (
        "--max-sessions is 1"
        in launch.program("jax.devices()", target=server.target).fails().stderr
    )
    before = peak_memory(server.pid)
    client.resume()
    for flag in ("program-size is 1.0 MiB", "message-size is 4.0 KiB", "transfer-size is 8.0 MiB"):
        assert f"--max-{flag}" in client.read_line()
    assert peak_memory(server.pid) - before < 40 * 2**20  # Of 64 MiB, sent twice.
    assert "--max-transfer-size" in client.read_line()
    assert client.read_line() == "fine"
    client.succeeds()


def test_session_memory_counts_what_is_alive(launch):
    server = launch.server("--session-memory", "20M", "--cpu-devices", 2)
    client = launch.program(
        ATTEMPT
        + """
make = jax.jit(lambda: jnp.zeros(2**21))  # 8 MiB
held = [make(), make()]
attempt(make)
attempt(lambda: jax.device_put(np.zeros(2**21, np.float32)))
attempt(lambda: jax.device_put(held[0], jax.devices()[1]))
attempt(lambda: jax.device_put([np.zeros(2**18, np.float32)] * 8, sharded(np.zeros(2)).sharding))
step = jax.jit(lambda x: x + 1, donate_argnums=0)
for _ in range(10): held[0] = step(held[0])
attempt(lambda: held)
del held
attempt(lambda: [make().block_until_ready().sum() for _ in range(10)])
""",
        target=server.target,
    )
    lines = client.succeeds().stdout.splitlines()
    assert ["--session-memory is 20.0 MiB" in line for line in lines[:4]] == [True] * 4, lines
    assert lines[4:] == ["fine"] * 2


@pytest.mark.slow
def test_a_full_backlog_never_keeps_out_the_uploads_that_it_waits_for(launch):
    server = launch.server("--max-queued-steps", 4)
    code = """
        xs = [jax.device_put(np.full(2**15, i, np.int32)) for i in range(600)]
        print(jax.jit(lambda xs: xs[-1][0] + xs[300][0])(xs))
    """
    assert launch.program(code, target=server.target).succeeds().stdout == "899\n"
