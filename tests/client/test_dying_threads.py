"""A background thread that dies of a bug of ours says so, and leaves nobody waiting."""

import pytest

BREAKAGES = {
    "pathways-callback": """
        from pathways_plugin.callbacks.client import CallbackReceiver
        CallbackReceiver._answer = lambda *arguments: 1 / 0
        def wait():
            jax.jit(lambda x: jax.pure_callback(np.negative, x, x))(1).block_until_ready()
    """,
    "pathways-monitor": """
        import threading
        from pathways_plugin.client.monitor import _Monitor
        started = threading.Event()
        _Monitor._ask = lambda self: started.wait() / 0
        def wait():
            started.set()
            while True: jnp.ones(1).block_until_ready()
    """,
}


@pytest.mark.parametrize("thread", BREAKAGES)
def test_the_session_fails_and_the_program_lives(launch, server, thread):
    code = """
        jax.devices()
        try: wait()
        except (jax.errors.JaxRuntimeError, ValueError) as error: print("UNAVAILABLE" in str(error))
    """
    program = launch.program(BREAKAGES[thread] + code, target=server.target).succeeds()
    assert program.stdout == "True\n"
    assert f"the thread '{thread}' died" in program.stderr
    assert "ZeroDivisionError" in program.stderr
