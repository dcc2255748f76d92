"""Has JAX choose a kernel by the server's CUDA libraries, and not by this process's."""

import types
from typing import Any

from jax._src import lib
from jax._src.lax import linalg

from pathways_plugin.protocol import extensions


def use_the_servers(client: Any) -> None:
    version = getattr(client, extensions.CUSOLVER_ATTRIBUTE, 0)
    theirs = types.SimpleNamespace(cusolver_get_version=lambda: version)
    linalg.cuda_versions = theirs if version else lib.cuda_versions
