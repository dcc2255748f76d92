"""The very program that plain JAX would compile, when the server has this same jaxlib.

Upstream limit: the proxy client rewrites a program for a StableHLO that is twelve weeks old, and
so, after jax 0.10, JAX lowers newer operations such as `exp2` to formulas that round differently.
"""

import base64
from collections.abc import Callable
from typing import Any

import jax
from jax._src import compiler
from jax._src.interpreters import mlir
from jax._src.lib.mlir import ir

from pathways_plugin.compat import proxy
from pathways_plugin.compat.patches import wrap

_PLACEHOLDER = "module @placeholder { func.func @main() { return } }"


def install(option: str, has_our_jaxlib: Callable[[Any], bool]) -> None:
    """The program travels in the compile option of that name, which the client leaves alone."""
    if jax.__version_info__ < (0, 11):
        return

    @wrap(compiler, "backend_compile_and_load")
    def compile_and_load(
        original: Any,
        backend: Any,
        module: Any,
        executable_devices: Any,
        options: Any,
        host_callbacks: Any,
    ) -> Any:
        if has_our_jaxlib(backend):
            text = base64.b64encode(mlir.module_to_bytecode(module)).decode()
            options = proxy.with_compile_option(options, option, text)
            module = ir.Module.parse(_PLACEHOLDER, module.context)
        return original(backend, module, executable_devices, options, host_callbacks)

    @wrap(mlir.LoweringRuleContext, "is_forward_compat")
    def is_forward_compat(original: Any, self: Any) -> Any:
        context = self.module_context
        exact = has_our_jaxlib(context.backend) and not context.lowering_parameters.for_export
        return not exact and original(self)
