"""A module that is edited after its import, and before JAX starts, is never run in silence."""

import pytest

CODE = """
    from pathlib import Path
    from jax.experimental.colocated_python import colocated_python
    sys.dont_write_bytecode = {no_bytecode}
    time.sleep(0.05)  # Files are stamped by a coarse clock.
    Path("mine.py").write_text({before!r})
    import mine
    time.sleep(0.05)
    if {after!r}:
        Path("mine.py").write_text({after!r})
        if {cached_again}: import py_compile; py_compile.compile("mine.py")
    print(colocated_python(mine.f)(jax.device_put(1, jax.devices()[0])))
"""
CONSTANT, COMPUTED = "N = 2\ndef f(x): return x * N", "N = int('2')\ndef f(x): return x * N"
IMPORTING = "from operator import mul as op\ndef f(x): return op(x, 2)"


@pytest.mark.any_jax
@pytest.mark.parametrize(
    ("before", "after", "no_bytecode", "cached_again"),
    [
        (COMPUTED, "", False, False),
        (CONSTANT, "", True, False),
        (COMPUTED, COMPUTED.replace("2", "3"), False, False),
        (CONSTANT, CONSTANT.replace("2", "3"), True, False),
        (IMPORTING, IMPORTING.replace("mul", "add"), True, False),
        (COMPUTED, COMPUTED.replace("*", "+"), False, True),
    ],
)
def test_it_runs_as_imported_or_is_refused(launch, before, after, no_bytecode, cached_again):
    program = launch.program(CODE.format(**locals()))
    if after:
        assert "differs from the one that this program imported" in program.fails().stderr
    else:
        assert program.succeeds().stdout == "2\n"
