"""Refuses `jax.extend.xla`'s compiler passes for a server's devices.

Upstream limit: they are registered with this process's compiler, so the server's would silently
compile without them.
"""

from typing import Any

from jax._src import xla_bridge
from jax._src.lib import _jax, _xla

from pathways_plugin.compat.patches import is_proxy, wrap

_REFUSAL = (
    "An HLO transformation cannot run in this process, as the Pathways server compiles the "
    "programs. Register it in a module that the server imports: `pathways serve --preload MODULE`, "
    "or PATHWAYS_PRELOAD=MODULE for an embedded server."
)


def install() -> None:
    @wrap(_xla, "register_xla_transform")
    def for_cpu(original: Any, *args: Any, **kwargs: Any) -> Any:
        _refuse_for(xla_bridge._backends.get("cpu"))
        return original(*args, **kwargs)

    @wrap(_xla, "register_xla_transform_c_api")
    def for_accelerators(original: Any, backend: Any, *args: Any, **kwargs: Any) -> Any:
        _refuse_for(backend)
        return original(backend, *args, **kwargs)


def _refuse_for(backend: Any) -> None:
    if isinstance(backend, _jax.Client) and is_proxy(backend):
        raise ValueError(_REFUSAL)  # JAX would drop a RuntimeError.
