"""Registers, configures and opens jaxlib's proxy client."""

import threading
from collections.abc import Callable
from typing import Any, NoReturn

import jax
from jax._src import xla_bridge
from jax._src.lib import _jax, ifrt_proxy

from pathways_plugin.common.errors import SetupError

NAME = "proxy"
IN_A_FORK = (
    "A forked process cannot read arrays from its parent's Pathways session, or use JAX in any "
    "other way. Convert them with np.asarray before forking, or start workers with 'spawn'."
)
is_server = False  # A server ignores a JAX_PLATFORMS=proxy that it inherited.

_this_thread = threading.local()


class _WithoutAdvice(RuntimeError):
    """JAX catches a factory's error, and raises one of its own that ends by advising
    JAX_PLATFORMS='', which would move the program to this machine's devices. Formatting is all that
    JAX does with the error in between, so that is where this raises the one for the user."""

    def __format__(self, specification: str) -> NoReturn:
        raise RuntimeError(f"Unable to initialize backend '{NAME}': {self!s}") from self.__cause__


def register(factory: Callable[[], Any]) -> None:
    def make_client() -> Any:
        # With JAX_PLATFORMS unset JAX tries every factory, and ours has to decline in silence.
        if NAME not in selected_platforms():
            raise RuntimeError("It is used only when selected: set JAX_PLATFORMS=proxy.")
        try:
            return factory()
        except BaseException as error:
            xla_bridge._backends.clear()  # Or a second try would settle for those opened before.
            if not isinstance(error, Exception):
                raise
            # A SetupError's text says it all. Any other error's traceback is worth showing.
            raise _WithoutAdvice(error) from None if isinstance(error, SetupError) else error

    xla_bridge.register_backend_factory(NAME, make_client, priority=-1, fail_quietly=True)


def selected_platforms() -> list[str]:
    return (jax.config.jax_platforms or "").split(",")


def default_client() -> Any:
    return xla_bridge.get_backend()


def configured_target() -> str:
    return jax.config.read("jax_backend_target") or ""


def configured_cpu_devices() -> int:
    """Negative when unset."""
    return int(jax.config.jax_num_cpu_devices)


def cpu_is_local(client: Any) -> bool:
    """Whether "cpu" names this process's own CPU, and not that client's."""
    return client.platform != "cpu" or "cpu" in selected_platforms()


def get_client(url: str, retry_seconds: int, data: dict[str, bytes]) -> Any:
    options = ifrt_proxy.ClientConnectionOptions()
    options.connection_timeout_in_seconds = retry_seconds
    options.initialization_data = data
    return ifrt_proxy.get_client(url, options)


def with_compile_option(options: Any, name: str, value: str | int) -> Any:
    """A copy, because JAX reuses its options."""
    copy = _jax.CompileOptions.ParseFromString(options.SerializeAsString())
    copy.env_option_overrides = [*copy.env_option_overrides, (name, value)]
    return copy


def become_callback_thread(execution_stream_id: int) -> None:
    """The programs that this thread starts will carry that id, by which the server knows them."""
    _this_thread.runs_callbacks = True
    _jax.set_execution_stream_id(execution_stream_id)


def is_callback_thread() -> bool:
    return getattr(_this_thread, "runs_callbacks", False)
