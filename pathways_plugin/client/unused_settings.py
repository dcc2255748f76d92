"""Warns, once each, of the settings that plain JAX would honour and that have no effect here."""

import functools
from typing import Any

from pathways_plugin.client import servers
from pathways_plugin.common import config
from pathways_plugin.common.logs import logger
from pathways_plugin.compat import proxy, settings

_OWN_CACHE = "the server has a compile cache of its own"
# For each setting: a predicate for the values that have no effect, and the reason to give.
_NEVER_HONOURED: dict[str, tuple[Any, str]] = {
    "jax_enable_pgle": (bool, "it would profile this process, and the devices are in another"),
    "jax_compilation_cache_expect_pgle": (bool, _OWN_CACHE),
    "jax_compilation_cache_check_contents": (bool, _OWN_CACHE),
    "jax_raise_persistent_cache_errors": (bool, f"{_OWN_CACHE}, and logs its errors"),
    "jax_persistent_cache_enable_xla_caches": (
        lambda kinds: kinds not in (None, "", "none", "xla_gpu_per_fusion_autotune_cache_dir"),
        "name XLA's caches in the server's XLA_FLAGS instead",
    ),
}


@functools.cache
def warn(name: str, reason: str) -> None:
    logger.warning("%s has no effect: %s.", name, reason)


def check_at_start(client: Any, is_embedded: bool) -> None:
    """Checks the settings that JAX reads only as it opens its devices."""
    if client.platform == "cpu" and not settings.value("jax_cpu_enable_async_dispatch"):
        warn(
            "jax_cpu_enable_async_dispatch=False",
            "a call to a server returns before its result is ready. Use jax.block_until_ready",
        )
    for name in ("jax_platform_name", "jax_xla_backend"):
        if settings.value(name) == "cpu" and proxy.cpu_is_local(client):
            warn(
                "JAX_PLATFORMS=proxy",
                f"{name} is 'cpu', which makes this process's own CPU the default device. Unset it",
            )
    if not is_embedded:
        _check_devices_of_a_running_server(client)


def _check_devices_of_a_running_server(client: Any) -> None:
    changed = settings.changed_for_devices()
    wanted, count = changed.pop("jax_num_cpu_devices", None), client.device_count()
    if client.platform != "cpu":
        # A run has the server's own variables.
        visible = [] if config.is_in_a_run() else config.visible_devices_variables()
        server, unused = servers.of(client), [*changed, *visible]
        if server and server.endpoint.is_own:
            unused = [name for name in unused if name != settings.CLIENT_OPTIONS]
        else:
            unused += config.memory_settings()
        for name in unused:
            warn(name, "the server opened its own devices. Set it where `pathways serve` runs")
        return
    reason = f"this session has {count}, from the server's --cpu-devices or {config.DEVICES}"
    if wanted not in (None, count) and not proxy.cpu_is_local(client):
        warn(f"jax_num_cpu_devices={wanted}", reason)
    if (forced := config.forced_cpu_devices()) not in (0, count) and not proxy.cpu_is_local(client):
        warn(f"--xla_force_host_platform_device_count={forced}", reason)


def check_at_compile(cache: dict[str, Any]) -> None:
    """`cache` has the cache settings that go to the server."""
    for name, (is_unused, reason) in _NEVER_HONOURED.items():
        if (now := settings.value(name)) is not None and is_unused(now):
            warn(f"{name}={now}", reason)
    if cache.get("location", "").startswith(("gs://", "s3://")) and cache["max_bytes"] > 0:
        reason = "nothing is deleted from a bucket. Give the bucket a lifecycle rule"
        warn(f"jax_compilation_cache_max_size={cache['max_bytes']}", reason)
