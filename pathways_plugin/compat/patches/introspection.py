"""Questions about devices, arrays and programs."""

import sys
from collections.abc import Callable
from typing import Any

from jax._src import util
from jax._src.array import ArrayImpl
from jax._src.lib import _jax, xla_client

from pathways_plugin.compat.patches import is_proxy, wrap
from pathways_plugin.compat.patches.platforms import local_cpu
from pathways_plugin.compat.plugin_executable import PluginExecutable, client_of, device_ids

# Each gives the plugin program about those devices, or None if the server does not serve it.
Question = Callable[[Any, tuple[int, ...]], dict[str, Any] | None]


def install_memory_stats(question_for: Question) -> None:
    """Upstream limit: `memory_stats` raises, as the protocol has no request for it."""

    @wrap(_jax.Device, "memory_stats")
    def memory_stats(original: Any, self: Any) -> Any:
        if not is_proxy(self.client):
            return original(self)
        question = question_for(self.client, (self.id,))
        # None is what JAX gives for any device without figures.
        return question and PluginExecutable(self.client, question).figures()


def install_is_deleted(question_for: Question) -> None:
    """Upstream limit: the client does not learn that an array died with one that it aliased."""
    original = ArrayImpl.is_deleted

    @util.cache(trace_context_in_key=False)
    def program(client: Any, devices: tuple[int, ...]) -> PluginExecutable | None:
        question = question_for(client, devices)
        return PluginExecutable(client, question) if question else None

    def is_deleted(self: Any) -> bool:
        # JAX's own checks are on the hot path, and a dead array fails on the server anyway.
        if not original(self) and sys._getframe(1).f_globals.get("__name__") != "jax._src.array":
            ask = program(client_of(self.sharding), device_ids(self.sharding))
            if ask:
                ask.start(self)
        return bool(original(self))

    ArrayImpl.is_deleted = is_deleted


def install_lowered_cost_analysis() -> None:
    """Upstream limit: it needs a local compiler. The count is of the HLO, so the CPU's will do."""

    @wrap(_jax, "hlo_module_cost_analysis")
    def cost_analysis(original: Any, client: Any, module: Any) -> Any:
        return original(local_cpu().client if is_proxy(client) else client, module)


def install_hlo_modules() -> None:
    """Upstream limit: the protocol carries a compiled program's HLO only as text."""

    @wrap(_jax.LoadedExecutable, "hlo_modules")
    def hlo_modules(original: Any, self: Any) -> Any:
        if is_proxy(self.client):
            return [xla_client.hlo.hlo_module_from_text(self.get_hlo_text())]
        return original(self)
