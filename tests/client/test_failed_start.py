"""A failure to connect is a RuntimeError that never advises running on this machine instead."""

import pytest

pytestmark = pytest.mark.any_server

TWICE = """
    try: jax.devices()
    except RuntimeError as error: print(error)
    jax.config.update("jax_backend_target", {!r})
    print(len(jax.devices("proxy")))
"""


@pytest.mark.parametrize("platforms", ["proxy", "cpu,proxy"])
def test_the_error_ends_with_our_advice_and_a_second_try_connects(launch, server, platforms):
    code = f"\n    jax.config.update('jax_platforms', {platforms!r})" + TWICE.format(server.target)
    program = launch.program(code, target="unix:/none", PATHWAYS_PROXY_CONNECTION_TIMEOUT_SECS=0.1)
    error, count = program.succeeds().stdout.splitlines()
    assert error.startswith("Unable to initialize backend 'proxy': Nothing is listening at unix:")
    assert error.endswith("Start `pathways serve` there, or correct JAX_BACKEND_TARGET.")
    assert count == "4"


@pytest.mark.parametrize(
    ("code", "tracebacks"),
    [
        ("os.environ['PATHWAYS_DEVICES'] = 'many'", 1),
        ("from pathways_plugin.client import backend; backend.make_client = lambda: 1 / 0", 2),
    ],
    ids=["a bad setting", "a fault of ours"],
)
def test_no_traceback_has_jaxs_advice(launch, code, tracebacks):
    text = launch.program(f"{code}\njnp.ones(1)", target="unix:/none").fails().stderr
    assert "RuntimeError: Unable to initialize backend 'proxy': " in text
    assert "JAX_PLATFORMS" not in text
    assert text.count("Traceback") == tracebacks


def test_jax_still_gives_that_advice_for_other_backends(launch):
    """Once it does not, `_WithoutAdvice` in compat/proxy.py can go."""
    program = launch.program("jax.config.update('jax_platforms', 'none'); jax.devices()")
    assert "(set JAX_PLATFORMS='' to" in program.fails().stderr
