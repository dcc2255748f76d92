"""Kernels that JAX sets up while it lowers a program.

Lowering happens in the client, so the server has to do the same before it compiles: an
uninitialised LAPACK call is a segfault. Each is loaded only once a program names it.
"""

import importlib
import threading
from collections.abc import Callable


def _lapack() -> None:
    importlib.import_module("jaxlib.lapack")._lapack.initialize()


def _hybrid_solvers() -> None:
    _lapack()
    importlib.import_module("jaxlib.gpu_solver").initialize_hybrid_kernels()


def _importing(module: str) -> Callable[[], object]:
    return lambda: importlib.import_module(module)


# Each key is a part of a custom call's name, which appears as plain text in a program's bytes.
_LOADERS: dict[bytes, Callable[[], object]] = {
    b"lapack_": _lapack,
    b"hybrid_": _hybrid_solvers,
    b"sparse_": _importing("jax.experimental.sparse"),
    b"dnn_rnn": _importing("jaxlib.gpu_rnn"),
    b"triton_kernel_call": _importing("jaxlib.gpu_triton"),
    b"mosaic_gpu": _importing("jax.experimental.mosaic.gpu"),
}
_loaded: set[bytes] = set()
_lock = threading.Lock()


def load_those_named_in(program: bytes) -> None:
    for name, load in _LOADERS.items():
        if name not in _loaded and name in program:
            with _lock:
                load()
                _loaded.add(name)
