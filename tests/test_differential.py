"""Short runs of differential.py."""

import differential
import pytest


@pytest.mark.parametrize(
    "setting",
    ["embedded", *(pytest.param(s, marks=pytest.mark.slow) for s in differential.SETTINGS[1:])],
)
def test_random_operations_give_plain_jaxs_results(launch, setting):
    counts = differential.compare(launch, setting, seed=1, rounds=3, operations=40)
    assert all(name in counts for name in ("move", "compute", "effect", "split_and_join"))
