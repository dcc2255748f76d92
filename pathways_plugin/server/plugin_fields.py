"""The fields that several plugin programs have in common."""

from pathways_plugin.common.errors import invalid
from pathways_plugin.common.specs import TOKEN, ArraySpec, DType, Shape
from pathways_plugin.protocol import arrays
from pathways_plugin.protocol.plugin_text import Fields
from pathways_plugin.server.session import Session

_DEFAULT_TIMEOUT_SECONDS = 3600.0
_MAX_SECONDS = 10**9


def read_devices(session: Session, fields: Fields) -> tuple[int, ...]:
    ids = fields.child("devices").integers("device_ids")
    return fields.check("devices.device_ids", lambda: session.host.specs.checked_devices(ids))


def read_shape(fields: Fields, name: str) -> Shape:
    return fields.check(name, lambda: arrays.checked_shape(fields.integers(name)))


def read_dtype(fields: Fields, name: str) -> DType:
    return fields.check(name, lambda: arrays.dtype_with_name(fields.get(name, str)))


def read_placed(
    session: Session, fields: Fields, shape: Shape, dtype: DType = TOKEN, tiling: str = "tiling"
) -> ArraySpec:
    """An array of that shape on `devices`, in `memory_kind`, split as the field `tiling` says."""
    specs, devices = session.host.specs, read_devices(session, fields)
    kind = fields.get("memory_kind", str, "")
    kind = fields.check("memory_kind", lambda: specs.checked_memory_kind(kind, devices[0]))
    return fields.check(
        tiling, lambda: arrays.evenly_tiled(dtype, shape, devices, kind, fields.decoded(tiling))
    )


def read_array(session: Session, fields: Fields) -> ArraySpec:
    """As our client layer describes one."""
    return read_placed(session, fields, read_shape(fields, "shape"), read_dtype(fields, "dtype"))


def read_seconds(fields: Fields, name: str) -> float:
    """Zero if the field is missing."""
    seconds = fields.get(name, float, 0.0)
    if not 0 <= seconds <= _MAX_SECONDS:
        raise invalid(f"{fields.path}.{name} must be from 0 to {_MAX_SECONDS}, not {seconds}.")
    return seconds


def read_timeout(fields: Fields) -> float:
    timeout = fields.child("timeout", optional=True)
    seconds, nanos = timeout.get("seconds", int, 0), timeout.get("nanos", int, 0)
    if seconds < 0 or not 0 <= nanos < 10**9:
        raise invalid(f"{timeout.path} cannot be {seconds} seconds and {nanos} nanos.")
    return min(seconds, _MAX_SECONDS) + nanos / 1e9 or _DEFAULT_TIMEOUT_SECONDS
