"""Being installed, and being selected. Each program imports JAX for itself, as a user's does."""

import pytest

REPORT = """
    import psutil
    environment = dict(os.environ)
    client = jax.devices()[0].client
    print("proxy" in client.runtime_type, psutil.Process().children(), os.environ == environment)
    heavy = ("grpc", "ngh2", "google.protobuf", "orbax", "pathways_plugin.client.patches")
    print([name for name in heavy if name in sys.modules])
    print(jax._src.xla_bridge._backend_factories["proxy"].priority)
"""


@pytest.mark.parametrize("platforms", [None, "", "cpu"])
def test_unselected_we_start_nothing_and_say_nothing(launch, platforms):
    program = launch.program(REPORT, fork=False, JAX_PLATFORMS=platforms).succeeds()
    assert program.stdout == "False [] True\n[]\n-1\n"
    assert "pathways" not in program.stderr


@pytest.mark.parametrize("platforms", [None, "cpu"])
def test_an_ignored_target_gets_one_warning(launch, platforms):
    program = launch.program(
        REPORT, fork=False, JAX_PLATFORMS=platforms, target="unix:/No/Such"
    ).succeeds()
    assert program.stdout.startswith("False [] True")
    assert program.stderr.count("'unix:/No/Such', but this program runs on local devices") == 1


def test_importing_starts_nothing_even_when_selected(launch):
    launch.program(
        """
        import psutil, pathways_plugin, jax_plugins.pathways
        jax_plugins.pathways.initialize()
        assert not psutil.Process().children() and not psutil.Process().net_connections("all")
        assert jax_plugins.__file__ is None
    """,
        fork=False,
    ).succeeds()


@pytest.mark.any_server
def test_selection_through_jax_config(launch, server):
    program = launch.program(
        f"""
        jax.config.update("jax_platforms", "proxy")
        jax.config.update("jax_backend_target", {server.target!r})
        environment = dict(os.environ)
        print(jax.devices()[0].client.runtime_type, jax.device_count(), os.environ == environment)
        import logging
        logging.basicConfig(format="mine: %(message)s")
        logging.warning("still works")
        """,
        fork=False,
        JAX_PLATFORMS=None,
    ).succeeds()
    assert program.stdout == "proxy/pathways 4 True\n"
    assert program.stderr.splitlines() == [
        f"pathways: using 4 cpu devices of the server at {server.address}",
        "mine: still works",
    ]
