"""The factory of the "proxy" backend. It runs under JAX's backend lock, so it cannot use JAX."""

from typing import Any

from pathways_plugin import address, config
from pathways_plugin.client import connect, embedded
from pathways_plugin.compat import proxy
from pathways_plugin.log import logger


def make_client() -> Any:
    if target := config.target(proxy.configured_target()):
        server = address.parse(target, config.TARGET)
        client = connect.to_target(server)
        source = f"the server at {server}"
    else:
        cpu_devices = proxy.configured_cpu_devices()
        shared = embedded.find(cpu_devices)
        server = shared or embedded.Starting(cpu_devices).wait()
        client = connect.in_plaintext(server)
        source = "" if shared else f"an embedded server (set {config.TARGET} to use another)"
    if source:
        count = client.device_count()
        logger.info("using %d %s device%s of %s", count, client.platform, "s" * (count > 1), source)
    return client
