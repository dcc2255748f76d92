"""How often everyday code waits for the network."""

import contextlib

import pytest
from forwarded_port import CountingPort
from processes import REPOSITORY

pytestmark = pytest.mark.any_server


@pytest.fixture
def count(launch, server):
    """For each case of the benchmark's: its round trips, and the programs that it compiled."""

    def count(*cases):
        client = launch.script(REPOSITORY / "benchmarks/everyday.py", *cases, **port.client)
        for _ in cases:
            client.read_line()
            yield port.count_round_trips(client), int(client.read_line().split()[1])
            client.resume()
        client.succeeds()

    with contextlib.closing(CountingPort(server)) as port:
        yield count


@pytest.mark.slow
def test_reading_and_calling_back(count):
    targets = {"device_get": 3, "asarray": 12, "metrics": 25, "callbacks": 4}
    trips = {case: n for case, (n, _) in zip(targets, count(*targets), strict=True)}
    assert {case: n for case, n in trips.items() if not 0 < n <= targets[case]} == {}


@pytest.mark.slow
def test_a_program_costs_one_when_it_is_new_and_none_after_that(count):
    ((first, programs),), ((again, _),) = count("flax"), count("flax")
    assert programs > 50
    assert programs - 10 <= first <= programs + 16  # Other tests may have compiled a few.
    assert again <= 15


@pytest.mark.slow
def test_what_saves_round_trips_outlasts_a_server_and_suits_the_session(launch, tmp_path):
    code = """
        jax.devices(); print(); input()
        print([float(jax.jit(lambda x: x + n)(np.float32(1))) for n in range(12)][-1]); input()
    """

    def trips(server, **settings):
        with contextlib.closing(CountingPort(server)) as port:
            client = launch.program(code, "main", **port.client, **settings)
            client.read_line()
            count = port.count_round_trips(client)
            assert client.read_line() == "12.0"
            client.resume()
            client.succeeds()
        return count

    flags = "--cpu-devices", 2, "--default-devices", 1
    first = trips(launch.server(*flags, XDG_CACHE_HOME=tmp_path))
    second = launch.server(*flags, XDG_CACHE_HOME=tmp_path)
    assert trips(second) <= first - 12
    assert trips(second, PATHWAYS_DEVICES=2) == first
    assert trips(second, XLA_FLAGS="--xla_cpu_enable_fast_math=true") == first


@pytest.mark.slow
def test_the_count_holds_through_work_that_outlasts_the_links_silence_limit(launch, server):
    program = """
        import time
        double = jax.jit(lambda x: x * 2)
        print(float(x := double(double(jnp.ones(())))), flush=True)
        input()
        deadline = time.monotonic() + 12
        while time.monotonic() < deadline: pass
        print([float(x := double(x)) for _ in range(3)], flush=True)
        input()
    """
    with contextlib.closing(CountingPort(server)) as port:
        client = launch.program(program, fork=False, **port.client)
        client.read_line()
        assert port.count_round_trips(client) == 3
        client.resume()
        assert client.succeeds().stdout == "[8.0, 16.0, 32.0]\n"
        assert "is down" not in client.stderr
