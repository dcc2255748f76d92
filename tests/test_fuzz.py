import pytest
from processes import REPOSITORY


@pytest.mark.slow
def test_a_short_seeded_run_of_the_fuzzer(launch):
    fuzzer = launch.script(REPOSITORY / "tests/fuzz.py", "--rounds", 400, JAX_PLATFORMS="cpu")
    assert fuzzer.succeeds().stdout.startswith("400 rounds")
