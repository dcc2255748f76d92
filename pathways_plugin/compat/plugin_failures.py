"""Finds out why JAX has fallen back to the CPU. It only logs an accelerator plugin's failure."""

import contextlib
import logging
from collections.abc import Iterator

from jax._src import hardware_utils, xla_bridge

from pathways_plugin.common import config
from pathways_plugin.compat import proxy


@contextlib.contextmanager
def recorded() -> Iterator[list[str]]:
    """Around JAX's start. Afterwards, the list has a reason for each accelerator that failed."""
    reasons: list[str] = []

    def note(record: logging.LogRecord) -> bool:
        if str(record.msg).startswith("Jax plugin configuration error"):
            error = record.exc_info[1] if record.exc_info else None
            reasons.append(f"{record.msg % (record.args or '?')}{f': {error}' if error else ''}")
        return True

    level = xla_bridge.logger.level
    xla_bridge.logger.setLevel(min(xla_bridge.logger.getEffectiveLevel(), logging.WARNING))
    xla_bridge.logger.addFilter(note)
    try:
        yield reasons
    finally:
        xla_bridge.logger.removeFilter(note)
        xla_bridge.logger.setLevel(level)
    for name in xla_bridge._backend_factories.keys() - xla_bridge._backends.keys():
        # JAX always lists "tpu". It skips "cuda" in silence if the driver has made no device file.
        if name not in ("cpu", proxy.NAME) and (name != "tpu" or _has_tpu()):
            reason = xla_bridge._backend_errors.get(name, "JAX found no such device")
            reasons.append(f"{name}: {reason}")
    if config.hides_every_gpu():
        reasons[:] = [reason for reason in reasons if "cuda" not in reason.lower()]


def _has_tpu() -> bool:
    return bool(hardware_utils.num_available_tpu_chips_and_device_id()[0])
