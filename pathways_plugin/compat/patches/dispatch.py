"""Counts each step that is sent to a server, so that the program can be made to wait.

Upstream limit: plain JAX waits once a device has 32 programs in flight. The proxy client sends
them for as long as its connection takes any.
"""

import contextlib
import math
from collections.abc import Callable
from typing import Any

import jax
from jax._src import api, tree_util, util
from jax._src.array import ArrayImpl
from jax._src.interpreters import pxla
from jax._src.lib import _jax

from pathways_plugin.compat.patches import callbacks, wrap
from pathways_plugin.compat.plugin_executable import PluginExecutable

_MAX_KEPT_OUTPUTS, _MAX_KEPT_SIZE = 8, 2**14  # Of one step, and in elements.

_flatten = tree_util.dispatch_registry.flatten


class _Kept(list[Any]):
    """The small outputs of short steps since the last mark. Freeing an array takes a request, which
    costs nearly as much as such a step. Those that are freed together share one."""

    __hash__ = object.__hash__  # type: ignore[assignment]
    cache_clear = list.clear


_kept = _Kept()


def install(request: str, throttle_of: Callable[[Any], Any]) -> None:
    @util.cache(trace_context_in_key=False)
    def program(client: Any, lane: int) -> PluginExecutable:
        return PluginExecutable(client, {request: {"lane": lane}})

    def mark(client: Any, lane: int) -> Callable[[], None]:
        token = program(client, lane).start_with_token()

        def wait() -> None:
            with contextlib.suppress(jax.errors.JaxRuntimeError):  # The next read reports that.
                token.block_until_ready()

        return wait

    def mark_and_wait(client: Any, throttle: Any) -> None:
        _kept.clear()
        if not callbacks.is_dedicated_thread():  # The steps ahead may be waiting for this one.
            throttle.mark_and_wait(lambda lane: mark(client, lane))

    @wrap(pxla.ExecuteReplicated, "__call__")
    def slow_path(original: Any, self: Any, *arguments: Any) -> Any:
        outputs = original(self, *arguments)
        if (throttle := throttle_of(self.backend)) and throttle.count_step(id(self)):
            mark_and_wait(self.backend, throttle)
        return outputs

    def after_fast_path(function: Any, args: Any, kwargs: Any, outputs: Any) -> None:
        leaves = (outputs,) if type(outputs) is ArrayImpl else _flatten(outputs)[0]
        if not leaves:
            return
        client = leaves[0].sharding._device_assignment[0].client
        if throttle := throttle_of(client):
            # One function may be given arrays of any size.
            if throttle.count_step((id(function), leaves[0].shape)):
                mark_and_wait(client, throttle)
            elif throttle.is_in_a_quick_run and len(leaves) <= _MAX_KEPT_OUTPUTS:
                _kept.extend([x for x in leaves if math.prod(x.shape) <= _MAX_KEPT_SIZE])

    @wrap(_jax.Client, "live_arrays")
    def live_arrays(original: Any, self: Any) -> Any:
        _kept.clear()
        return original(self)

    util.register_cache(_kept, "pathways_plugin")
    _keep_as_post_hook(after_fast_path)


def _keep_as_post_hook(hook: Callable[..., None]) -> None:
    """jit's C++ path calls one hook after each call. JAX takes it while it checks for NaNs, which
    waits for every step anyway, and empties it afterwards."""
    state = api._post_hook_state

    class NeverEmpty:
        def set_global(self, theirs: Any) -> None:
            state.set_global(theirs or hook)

        def set_local(self, theirs: Any) -> None:
            state.set_local(theirs or hook)

    api._post_hook_state = NeverEmpty()
    state.set_global(state.get_global() or hook)
    if state.get_local() is None:
        state.set_local(hook)
