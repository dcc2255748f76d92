"""The factory of the "proxy" backend. It runs under JAX's backend lock, so it cannot use JAX."""

import contextlib
from typing import Any

import jax

from pathways_plugin.client import embedded, unused_settings
from pathways_plugin.common import address, config, versions
from pathways_plugin.common.errors import SetupError
from pathways_plugin.common.logs import logger
from pathways_plugin.compat import proxy, settings


def make_client() -> Any:
    config.features()  # A bad value is reported before anything has started.
    config.share()
    config.devices()
    config.link_timeout()
    versions.warn_if_untested(jax.__version__)
    if (count := settings.process_count()) > 1:
        raise SetupError(
            f"jax.distributed.initialize has joined {count} processes. Through the proxy each "
            "would see only its own session, and compute with its own data alone. Run one process "
            "against a cluster instead, as `pathways slurm` does."
        )
    target = config.target(proxy.configured_target())
    client = _use_target(address.parse_target(target, config.TARGET)) if target else _use_embedded()
    unused_settings.check_at_start(client, is_embedded=not target)
    return client


def _use_target(target: address.Target) -> Any:
    connect, activation = _import_the_rest()
    client, server = connect.to_target(target)
    activation.switch_on(client, server, is_embedded=False)
    _announce(client, f"the server at {server}")
    return client


def _use_embedded() -> Any:
    for server in embedded.find(settings.changed_for_devices()):
        connect, activation = _import_the_rest()
        with contextlib.suppress(SetupError):  # The program that owns it may just have ended.
            client = connect.in_plaintext(server)
            activation.switch_on(client, server, is_embedded=True)
            return client
    inherited = {**settings.for_devices(), "jax_logging_level": settings.value("jax_logging_level")}
    server = embedded.start(inherited, _import_the_rest)
    connect, activation = _import_the_rest()
    try:
        client = connect.in_plaintext(server)
        activation.switch_on(client, server, is_embedded=True)
    except BaseException:  # Such as Ctrl-C, after which JAX starts afresh.
        server.close()
        raise
    _announce(client, f"an embedded server (set {config.TARGET} to use another)")
    return client


def _import_the_rest() -> tuple[Any, Any]:
    """These are imported late, so that they can load while the embedded server is starting."""
    from pathways_plugin.client import activation, connect

    return connect, activation


def _announce(client: Any, source: str) -> None:
    count = client.device_count()
    logger.info("using %d %s device%s of %s", count, client.platform, "s" * (count > 1), source)
