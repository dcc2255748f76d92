"""Reads a plugin program, which is JSON as protobuf writes it. Errors name the field."""

import base64
import json
import re
from collections.abc import Callable
from typing import Any, TypeVar

from pathways_plugin.common.errors import StatusError, invalid
from pathways_plugin.common.specs import TOKEN, ArraySpec, DType, Shape
from pathways_plugin.protocol import arrays

T = TypeVar("T")

TYPE_NAME = "xla::ifrt::PluginProgram"
_PREFIX = b"__serialized_plugin_program "
_QUOTED_CHARACTERS = 80
_DEFAULT_TIMEOUT_SECONDS = 3600.0
_MAX_SECONDS = 10**9
_LOOSE_TOKEN = re.compile(r""""(?:[^"\\]|\\.)*+"|'([^']*+)'|\b([A-Za-z_]\w*+)(?=\s*:)""")
_KINDS = {str: "text", int: "an integer", float: "a number", bool: "true or false", list: "a list",
          dict: "an object"}  # fmt: skip


def plain(key: str) -> str:
    """Normalises a key, so that its camelCase and snake_case spellings match."""
    return key.replace("_", "").lower()


def parse(data: bytes) -> "Fields":
    """The fields under the program's one key, which is their `path`."""
    text = data.removeprefix(_PREFIX).decode(errors="replace")
    try:
        try:
            program = json.loads(text)
        except ValueError:  # pathwaysutils 0.0.7 writes bare keys and single quotes.
            program = json.loads(_LOOSE_TOKEN.sub(_quoted, text))
    except (ValueError, RecursionError) as error:
        raise invalid(f"The plugin program {_short(text)} is not JSON: {error}") from None
    if not isinstance(program, dict) or len(program) != 1:
        raise invalid(f"The plugin program {_short(text)} must be an object with one key.")
    ((key, value),) = program.items()
    return Fields(key[:_QUOTED_CHARACTERS], value)


def _quoted(token: re.Match[str]) -> str:
    return token[0] if token.lastindex is None else json.dumps(token[token.lastindex])


def _short(value: object) -> str:
    return repr(value)[:_QUOTED_CHARACTERS]


class Fields:
    """Fields that nobody asks for are ignored, as Orbax and pathwaysutils may send more."""

    def __init__(self, path: str, value: Any) -> None:
        self.path = path
        self._values = {plain(k): v for k, v in _checked(path, value, dict).items()}

    def __contains__(self, name: str) -> bool:
        return self._values.get(plain(name)) is not None

    def get(self, name: str, kind: type[T], default: T | None = None) -> T:
        """Without a default, the field has to be there."""
        if name in self:
            return _checked(f"{self.path}.{name}", self._values[plain(name)], kind)
        if default is None:
            raise invalid(f"{self.path}.{name} is missing.")
        return default

    def child(self, name: str, optional: bool = False) -> "Fields":
        return Fields(f"{self.path}.{name}", self.get(name, dict, {} if optional else None))

    def children(self, name: str) -> list["Fields"]:
        return [Fields(f"{self.path}.{name}[{i}]", v) for i, v in enumerate(self.get(name, list))]

    def integers(self, name: str) -> list[int]:
        return [_checked(f"{self.path}.{name}", item, int) for item in self.get(name, list)]

    def decoded(self, name: str) -> bytes:
        text = self.get(name, str)
        return self.check(name, lambda: base64.b64decode(text, validate=True))

    def seconds(self, name: str) -> float:
        """Zero if the field is missing."""
        seconds = self.get(name, float, 0.0)
        if not 0 <= seconds <= _MAX_SECONDS:
            raise invalid(f"{self.path}.{name} must be from 0 to {_MAX_SECONDS}, not {seconds}.")
        return seconds

    def timeout(self) -> float:
        timeout = self.child("timeout", optional=True)
        seconds, nanos = timeout.get("seconds", int, 0), timeout.get("nanos", int, 0)
        if seconds < 0 or not 0 <= nanos < 10**9:
            raise invalid(f"{timeout.path} cannot be {seconds} seconds and {nanos} nanos.")
        return min(seconds, _MAX_SECONDS) + nanos / 1e9 or _DEFAULT_TIMEOUT_SECONDS

    def shape(self, name: str) -> Shape:
        return self.check(name, lambda: arrays.checked_shape(self.integers(name)))

    def devices(self, specs: arrays.SpecReader) -> tuple[int, ...]:
        ids = self.child("devices").integers("device_ids")
        return self.check("devices.device_ids", lambda: specs.checked_devices(ids))

    def placed(
        self, specs: arrays.SpecReader, shape: Shape, dtype: DType = TOKEN, tiling: str = "tiling"
    ) -> ArraySpec:
        """An array of that shape on `devices`, in `memory_kind`, split as `tiling` names."""
        devices, named = self.devices(specs), self.get("memory_kind", str, "")
        kind = self.check("memory_kind", lambda: specs.checked_memory_kind(named, devices[0]))
        return self.check(
            tiling, lambda: arrays.evenly_tiled(dtype, shape, devices, kind, self.decoded(tiling))
        )

    def array(self, specs: arrays.SpecReader) -> ArraySpec:
        """Reads an array's spec, as `describe_array` in compat/plugin_executable.py writes it."""
        shape = self.shape("shape")
        dtype = self.check("dtype", lambda: arrays.dtype_with_name(self.get("dtype", str)))
        return self.placed(specs, shape, dtype)

    def check(self, name: str, read: Callable[[], T]) -> T:
        """Calls `read`, and puts the field's name in any error that it raises."""
        try:
            return read()
        except StatusError as error:
            if error.message.startswith(self.path):
                raise
            raise StatusError(error.code, f"{self.path}.{name}: {error.message}") from None
        except Exception as error:
            raise invalid(f"{self.path}.{name} is malformed: {error}") from None


def _checked(path: str, value: Any, kind: type[T]) -> T:
    if kind is int and isinstance(value, str) and re.fullmatch(r"-?[0-9]{1,20}", value):
        value = int(value)  # Protobuf writes 64-bit integers as strings.
    if kind is float and type(value) is int and abs(value) < 2**63:
        value = float(value)
    if type(value) is not kind:
        raise invalid(f"{path} must be {_KINDS[kind]}, not {_short(value)}.")
    return value
