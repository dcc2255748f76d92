"""Finds a compiler pass that the program registered before the plugin was loaded."""

import contextlib
import ctypes
import sys

import jax
from jax._src.lib import _jax, xla_client

from pathways_plugin.common import threads

EMPTY_MODULE = "module @placeholder { func.func @main() { return } }"
_TRIALS = 5  # The program may happen to start a thread of its own during one.
REFUSAL = (
    "An HLO transformation cannot run in this process, as the Pathways server compiles the "
    "programs. Register it in a module that the server imports: `pathways serve --preload "
    "MODULE`, or PATHWAYS_PRELOAD=MODULE for an embedded server."
)


def is_any_registered_for_cpu() -> bool:
    """From jax 0.11, registering one loads the plugin first. Before, jaxlib lists none. But a pass
    runs on one of XLA's threads, for which Python makes a new thread state, and those are numbered.
    """
    if jax.__version_info__ >= (0, 11) or "jax._src.xla_transform" not in sys.modules:
        return False
    client = xla_client.make_cpu_client(num_devices=1)

    def compiling_enters_python() -> bool:
        before, devices = _new_thread_state(), _jax.DeviceList(tuple(client.devices()))
        with contextlib.suppress(RuntimeError):  # The pass may not like our program.
            client.compile_and_load(EMPTY_MODULE, devices, _jax.CompileOptions())
        return _new_thread_state() > before + 1

    return all(compiling_enters_python() for _ in range(_TRIALS))


def _new_thread_state() -> int:
    api, ids = ctypes.PyDLL(None), list[int]()
    api.PyThreadState_Get.restype = ctypes.c_void_p

    def note() -> None:
        ids.append(api.PyThreadState_GetID(ctypes.c_void_p(api.PyThreadState_Get())))

    threads.start("probe", note, on_failure=threads.carry_on).join()
    return ids[0]
