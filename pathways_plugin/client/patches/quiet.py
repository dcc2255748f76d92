"""Hides what jaxlib's client logs in a healthy run, by raising XLA's log level for a moment.

Besides its noise at exit, it warns of each plaintext channel that it opens, even on a Unix socket.
"""

import atexit
import contextlib
import ctypes
import os
from collections.abc import Iterator
from typing import Any

import jax
from jax._src import logging_config, xla_bridge
from jax._src.lib import utils

from pathways_plugin.compat import proxy

_INFO, _ERROR, _FATAL = 0, 2, 3
_is_silenced = False


@contextlib.contextmanager
def without_warnings(or_errors: bool = False) -> Iterator[None]:
    """Hides XLA's warnings for the moment in which a client connects or disconnects."""
    level, shown = _log_level(), _FATAL if or_errors else _ERROR
    utils.absl_set_min_log_level(level if level == _INFO else max(level, shown))
    try:
        yield
    finally:
        utils.absl_set_min_log_level(_log_level())


def from_now_on() -> None:
    """Hides XLA's errors too, unless the user has asked for all of its log.

    That is for a backend with no more work to do, or whose server may vanish. jaxlib logs such a
    loss at once, and may hold the GIL as it does, so the level cannot be raised just in time.
    """
    global _is_silenced
    _is_silenced = True
    utils.absl_set_min_log_level(_log_level())


def _log_level() -> int:
    from_variable = os.environ.get("TF_CPP_MIN_LOG_LEVEL", "")
    default = int(from_variable) if from_variable.isdecimal() else _INFO
    level = int(logging_config._tf_cpp_map.get(jax.config.jax_logging_level, default))
    return _FATAL if _is_silenced and level != _INFO else level


def install_silent_exit() -> None:
    @atexit.register
    def keep_client_forever() -> None:
        from_now_on()
        # Leaked, so that its noisy destructor never runs. The process's end closes its sockets.
        client: Any = xla_bridge._backends.get(proxy.NAME)
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(client))
