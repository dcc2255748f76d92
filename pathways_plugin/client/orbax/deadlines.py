"""Keeps the time for which the link is down, or this machine sleeps, out of Orbax's deadlines."""

import time
import types
from typing import Any

from orbax.checkpoint._src.futures import future, signaling_client
from orbax.checkpoint.experimental.v1._src.handlers import pytree_handler
from orbax.checkpoint.experimental.v1._src.synchronization import compatibility

from pathways_plugin.client import monitor
from pathways_plugin.client.patches import wrap


def install() -> None:
    clock = types.SimpleNamespace(**{**vars(time), "time": monitor.time_connected})
    for module in (future, pytree_handler, compatibility):
        module.time = clock

    @wrap(signaling_client.ThreadSafeKeyValueSignalingClient, "blocking_key_value_get")
    def wait_for_signal(original: Any, self: Any, key: str, timeout_secs: float) -> Any:
        deadline = monitor.time_connected() + timeout_secs
        while True:
            try:
                return original(self, key, timeout_secs)
            except TimeoutError:
                if (timeout_secs := deadline - monitor.time_connected()) <= 0:
                    raise
