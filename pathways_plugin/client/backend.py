"""The factory of the "proxy" backend. It runs under JAX's backend lock, so it cannot use JAX."""

from typing import Any

from pathways_plugin import address, config
from pathways_plugin.client import embedded
from pathways_plugin.client.endpoint import Endpoint
from pathways_plugin.compat import proxy
from pathways_plugin.log import logger


def make_client() -> Any:
    config.features()  # A bad value is reported before anything has started.
    config.share()
    config.link_timeout()
    if target := config.target(proxy.configured_target()):
        return _use_target(address.parse_target(target, config.TARGET))
    return _use_embedded()


def _use_target(target: address.Target) -> Any:
    connect, extras = _import_the_rest()
    client, server = connect.to_target(target)
    extras.switch_on(client, server, is_embedded=False)
    _announce(client, f"the server at {server}")
    if flags := config.xla_flags():
        logger.warning(
            "the server does not see this program's XLA_FLAGS (%s). Set them where "
            "`pathways serve` runs, or pass them to jax.jit as compiler_options.",
            ", ".join(flags),
        )
    return client


def _use_embedded() -> Any:
    cpu_devices = proxy.configured_cpu_devices()
    shared = embedded.find(cpu_devices)
    server = Endpoint(
        shared or embedded.start(cpu_devices, proxy.configured_cache_folder(), _import_the_rest)
    )
    connect, extras = _import_the_rest()
    client = connect.in_plaintext(server)
    extras.switch_on(client, server, is_embedded=True)
    if not shared:
        _announce(client, f"an embedded server (set {config.TARGET} to use another)")
    return client


def _import_the_rest() -> tuple[Any, Any]:
    """Late, so that it overlaps the embedded server's own imports."""
    from pathways_plugin.client import connect, extras

    return connect, extras


def _announce(client: Any, source: str) -> None:
    count = client.device_count()
    logger.info("using %d %s device%s of %s", count, client.platform, "s" * (count > 1), source)
