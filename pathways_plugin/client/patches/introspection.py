"""Answers queries about devices, arrays and programs that jaxlib's client cannot."""

import threading
from typing import Any

from jax._src.array import ArrayImpl
from jax._src.lib import _jax, xla_client

from pathways_plugin.client import servers
from pathways_plugin.client.patches import is_proxy, wrap
from pathways_plugin.client.patches.platforms import local_cpu
from pathways_plugin.compat.plugin_executable import (
    PluginExecutable,
    cache_programs,
    client_of,
    device_ids,
)
from pathways_plugin.protocol import extensions


def _query(key: str, client: Any, devices: tuple[int, ...]) -> PluginExecutable | None:
    """None unless the server is ours."""
    if not servers.of(client):
        return None
    return PluginExecutable(client, {key: {"devices": {"device_ids": devices}}})


def install_memory_stats() -> None:
    @wrap(_jax.Device, "memory_stats")
    def memory_stats(original: Any, self: Any) -> Any:
        if not is_proxy(self.client):
            return original(self)
        query = _query(extensions.MEMORY_STATS_REQUEST, self.client, (self.id,))
        return query and query.cost_analysis()  # JAX gives None for any device without figures.


class _FormatReader(threading.local):
    is_reading_format = False


def install_is_deleted() -> None:
    """Passes the array to a program that does nothing and does not say what it donates. After that,
    jaxlib asks the server whether the array is alive.

    JAX's own two callers are on the hot path, so they keep the local answer. An array that they
    take for alive by mistake fails on the server anyway.
    """
    stock_is_deleted, stock_check = ArrayImpl.is_deleted, ArrayImpl._check_if_deleted
    stock_format = ArrayImpl.format.fget
    cached_query, this_thread = cache_programs(_query), _FormatReader()

    def is_deleted(self: Any) -> bool:
        if not stock_is_deleted(self) and not this_thread.is_reading_format:
            client, devices = client_of(self.sharding), device_ids(self.sharding)
            if query := cached_query(extensions.LIVENESS_REQUEST, client, devices):
                query.start(self)
        return bool(stock_is_deleted(self))

    def check_if_deleted(self: Any) -> None:
        if stock_is_deleted(self):
            stock_check(self)

    def format_of(self: Any) -> Any:
        try:
            this_thread.is_reading_format = True
            return stock_format(self)
        finally:
            this_thread.is_reading_format = False

    ArrayImpl._check_if_deleted, ArrayImpl.format = check_if_deleted, property(format_of)
    ArrayImpl.is_deleted = is_deleted


def install_lowered_cost_analysis() -> None:
    """The analysis counts HLO operations, so the local CPU's gives the same figures."""

    @wrap(_jax, "hlo_module_cost_analysis")
    def cost_analysis(original: Any, client: Any, module: Any) -> Any:
        return original(local_cpu().client if is_proxy(client) else client, module)


def install_hlo_modules() -> None:
    @wrap(_jax.LoadedExecutable, "hlo_modules")
    def hlo_modules(original: Any, self: Any) -> Any:
        if is_proxy(self.client):
            return [xla_client.hlo.hlo_module_from_text(self.get_hlo_text())]
        return original(self)
