"""JAX's table of backends, and jaxlib's proxy client."""

from collections.abc import Callable
from typing import Any

import jax
from jax._src import xla_bridge
from jax._src.lib import _jax, ifrt_proxy

NAME = "proxy"


def register(factory: Callable[[], Any]) -> None:
    # With JAX_PLATFORMS unset JAX tries every factory, and ours must be able to decline in silence.
    xla_bridge.register_backend_factory(NAME, factory, priority=-1, fail_quietly=True)


def selected_platforms() -> list[str]:
    return (jax.config.jax_platforms or "").split(",")  # type: ignore[no-any-return]


def configured_target() -> str:
    return jax.config.read("jax_backend_target") or ""


def configured_cpu_devices() -> int:
    """Negative when unset."""
    return int(jax.config.jax_num_cpu_devices)


def get_client(url: str, retry_seconds: int) -> Any:
    options = ifrt_proxy.ClientConnectionOptions()
    options.connection_timeout_in_seconds = retry_seconds
    return ifrt_proxy.get_client(url, options)


def compile_plugin_program(client: Any, text: str) -> Any:
    programs = _jax.ifrt_programs
    program, options = programs.make_plugin_program(text), programs.make_plugin_compile_options()
    return client.compile_ifrt_program(program, options)
