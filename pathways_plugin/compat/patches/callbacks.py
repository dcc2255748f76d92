"""Host callbacks and compiler hooks.

Upstream limit: the proxy client refuses to compile a program with Python callbacks, and the hooks
of `custom_partitioning` and `inspect_array_sharding` are addresses in this process.
"""

import collections
import contextlib
import threading
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol

import jax
from jax._src import compiler, config, custom_partitioning, xla_bridge
from jax._src.interpreters import pxla
from jax._src.lib import _jax, xla_client

from pathways_plugin.compat import hook_codec, proxy
from pathways_plugin.compat.patches import is_proxy, wrap
from pathways_plugin.compat.patches.platforms import local_cpu

Function = Callable[..., Any]

_MAX_UNFINISHED_CALLS = 32  # As many as XLA lets plain JAX have in flight.

_inspectors: weakref.WeakValueDictionary[bytes, Function] = weakref.WeakValueDictionary()
_thread = threading.local()


class Channel(Protocol):
    def offer(self, functions: Sequence[Function]) -> tuple[str, int]:
        """Keeps the functions for the server to call. Gives the compile option that names them."""


def install(open_channel: Callable[[Any], Channel | None]) -> None:
    @wrap(compiler, "backend_compile_and_load")
    def compile_and_load(
        original: Any,
        backend: Any,
        module: Any,
        executable_devices: Any,
        options: Any,
        host_callbacks: Any,
    ) -> Any:
        uses_python = host_callbacks or _inspectors or custom_partitioning._sharding_callbacks
        channel = open_channel(backend) if uses_python else None
        # On TPU they are opaque capsules, which are left for the client to refuse.
        if channel and host_callbacks and all(map(callable, host_callbacks)):
            name, key = channel.offer([_with_current_context(f) for f in host_callbacks])
            options = proxy.with_compile_option(options, name, key)
            host_callbacks = []
        return original(backend, module, executable_devices, options, host_callbacks)

    @wrap(xla_client, "encode_inspect_sharding_callback")
    def encode(original: Any, inspector: Function) -> Any:
        address = original(inspector)
        _inspectors[address] = inspector
        return address

    @wrap(xla_bridge, "local_devices")
    def local_devices(original: Any, *args: Any, **kwargs: Any) -> Any:
        # JAX puts a callback's arguments on this device, and they have only just left the server.
        if kwargs.get("backend") == "cpu" and is_dedicated_thread():
            return [local_cpu()]
        return original(*args, **kwargs)

    unfinished: collections.deque[Any] = collections.deque()

    @wrap(pxla.ExecuteReplicated, "_handle_token_bufs")
    def after_dispatch(original: Any, self: Any, token_bufs: Any, token: Any) -> None:
        if self.has_host_callbacks and is_proxy(self.backend):
            if self.backend.platform == "cpu":
                # Plain JAX on CPU finishes such a call before it returns, so what it prints comes
                # in order and what it raises comes here.
                token.block_until_ready()
            else:
                unfinished.append(token)
                if len(unfinished) > _MAX_UNFINISHED_CALLS:
                    with contextlib.suppress(jax.errors.JaxRuntimeError):  # Its results report it.
                        unfinished.popleft().block_until_ready()
        original(self, token_bufs, token)


def _with_current_context(function: Function) -> Function:
    """The callback runs on another thread, which a `with jax.enable_x64()` does not reach.

    These are the settings for which JAX compiles a program again, so they hold at all its calls.
    """
    holders = config.config._value_holders
    names = {*config.config_ext.trace_context_names()} & holders.keys() - {"jax_default_device"}
    changed = [holders[name] for name in names]
    contexts = [
        partial(h, h.value) for h in changed if h.get_local() is not config.config_ext.unset
    ]
    # A mesh with no axes only names a kind of device, for Pallas's interpreter to imitate. In
    # jax 0.10, its callbacks read that.
    if (mesh := jax.sharding.get_abstract_mesh()).abstract_device and not mesh.axis_names:
        contexts.append(partial(jax.sharding.use_abstract_mesh, mesh))

    def call(*arguments: Any) -> Any:
        with contextlib.ExitStack() as stack:
            for context in contexts:
                stack.enter_context(context())
            return function(*arguments)

    return call


def dedicate_thread(execution_stream_id: int) -> None:
    _thread.runs_callbacks = True
    _jax.set_execution_stream_id(execution_stream_id)


def is_dedicated_thread() -> bool:
    return getattr(_thread, "runs_callbacks", False)


def run_compiler_hook(name: str, data: bytes) -> bytes:
    *arguments, key = hook_codec.load(data)
    if name == hook_codec.INSPECT:
        _inspectors[key](*arguments)
        return hook_codec.dump(None)
    hook = {
        hook_codec.PROPAGATE: custom_partitioning._custom_partitioning_propagate_user_sharding,
        hook_codec.PARTITION: custom_partitioning._custom_partitioning_partition,
        hook_codec.INFER: custom_partitioning._custom_partitioning_infer_sharding_from_operands,
    }[name]
    return hook_codec.dump(hook(*arguments, key))
