"""Memory figures, costs and HLO."""

from collections.abc import Callable
from typing import Any

from jax._src.lib import _jax, xla_client

from pathways_plugin.compat.patches import is_proxy, wrap
from pathways_plugin.compat.patches.platforms import local_cpu


def install_memory_stats(question_for: Callable[[Any], str | None]) -> None:
    """Upstream limit: `memory_stats` raises, as the protocol has no request for it.

    `question_for` gives the text of the plugin program that asks, if the device's server has one.
    """

    @wrap(_jax.Device, "memory_stats")
    def memory_stats(original: Any, self: Any) -> Any:
        if not is_proxy(self.client):
            return original(self)
        if (question := question_for(self)) is None:
            return None  # What JAX gives for any device without figures.
        program = _jax.ifrt_programs.make_plugin_program(question)
        options = _jax.ifrt_programs.make_plugin_compile_options()
        return self.client.compile_ifrt_program(program, options).cost_analysis()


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
