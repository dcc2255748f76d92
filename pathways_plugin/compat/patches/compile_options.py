"""Carries what JAX's settings mean for the compiler to the server.

Upstream limit: JAX writes such settings into XLA's debug options. Those also hold this process's
own defaults and paths, so a server cannot use them as they are.
"""

from collections.abc import Callable
from typing import Any

from jax._src import compiler

from pathways_plugin.compat import proxy, settings
from pathways_plugin.compat.patches import is_proxy, wrap

# The server takes these from any client's debug options. See protocol/programs.py.
_READ_BY_THE_SERVER = (
    *("xla_detailed_logging", "xla_disable_hlo_passes"),
    *("xla_backend_optimization_level", "xla_llvm_disable_expensive_passes"),
)


def install(before_compiling: Callable[[Any], None]) -> None:
    """They travel by name, as `compiler_options` do. `before_compiling` gets the client."""

    @wrap(compiler, "backend_compile_and_load")
    def compile_and_load(
        original: Any,
        backend: Any,
        module: Any,
        executable_devices: Any,
        options: Any,
        host_callbacks: Any,
    ) -> Any:
        if is_proxy(backend):
            before_compiling(backend)
            given = {*_READ_BY_THE_SERVER, *dict(options.env_option_overrides)}
            for name, value in settings.debug_options_set_by_jax(options).items():
                if name not in given:
                    options = proxy.with_compile_option(options, name, value)
        return original(backend, module, executable_devices, options, host_callbacks)
