"""Gives back what Orbax turns off on a Pathways backend: saves on preemption, and safetensors.

Upstream limit: Orbax 0.12 turns them off for any server that calls itself Pathways. Both are plain
JAX code, which works on ours.
"""

import sys
from typing import Any

from pathways_plugin.compat import imports
from pathways_plugin.compat.patches import orbax_caches

_MODULE = "orbax.checkpoint._src.multihost.multihost"
_REFUSERS = ("reached_preemption", "SafetensorsLayout.__init__")


def install() -> None:
    imports.when_imported(_MODULE, _patch)
    orbax_caches.install()


def _patch() -> None:
    multihost: Any = sys.modules[_MODULE]
    original = multihost.is_proxy_pathways_backend

    # Programs import the refusing functions under many names, maybe before JAX has started. So
    # the question that they all ask is replaced, and it looks at who is asking.
    def is_proxy_pathways_backend() -> bool:
        caller: Any = sys._getframe(1)
        if caller.f_code.co_name == "is_pathways_backend":
            caller = caller.f_back
        return caller.f_code.co_qualname not in _REFUSERS and bool(original())

    multihost.is_proxy_pathways_backend = is_proxy_pathways_backend
