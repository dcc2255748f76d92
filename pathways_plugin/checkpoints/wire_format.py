"""What the client and the workers tell each other about a checkpoint's arrays and its errors."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import Any

from pathways_plugin.common import storage
from pathways_plugin.common.errors import Code, StatusError

_FAULT_PREFIX = "\npathways_plugin fault: "
_DENIAL_PREFIX = "\npathways_plugin denial: "
# The driver for an array whose bytes lie in order in one file, as in safetensors. Its location is
# that file, and its metadata has their `offset` and `dtype`.
RAW = "raw"


@dataclasses.dataclass(frozen=True)
class StoredArray:
    """Where a checkpoint keeps one array, and how."""

    location: str
    name: str
    driver: str = "zarr"  # Or "zarr3", or RAW.
    ocdbt: bool = False
    metadata_key: str = ""
    cast: str = ""  # The dtype to store it as, or to read it as.
    # The settings for writing, as TensorStore takes them.
    metadata: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    ocdbt_options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    # The settings for reading.
    strict: bool = True  # If not, an array of another shape is padded or truncated to fit.
    may_lack_chunks: bool = False  # Old checkpoints leave out chunks that are all zeros.

    def __str__(self) -> str:
        return f"{self.name!r} in {self.location!r}"


@dataclasses.dataclass(eq=False)
class StorageFault(Exception):
    """TensorStore's own error on a worker, for the client to raise again."""

    error: Exception
    array: str
    tile: Sequence[Sequence[int]] | None  # The start and stop along each axis, if a read failed.

    def to_status(self, action: str) -> StatusError:
        """Only text reaches the client, so the fault travels as JSON at the end of the message."""
        status = storage.failure(action, self.error)
        kind = next(kind.__name__ for kind in storage.ERRORS if isinstance(self.error, kind))
        details = json.dumps([kind, storage.error_text(self.error), self.array, self.tile])
        return StatusError(status.code, status.message + _FAULT_PREFIX + details)

    @classmethod
    def from_message(cls, message: str) -> "StorageFault | None":
        """The reverse of `to_status`. None for any other error, such as a lost slice."""
        summary, prefix, details = message.rpartition(_FAULT_PREFIX)
        if not prefix:
            return None
        (kind, text, array, tile), _ = json.JSONDecoder().raw_decode(details)
        error = {kind.__name__: kind for kind in storage.ERRORS}[kind](storage.error_text(text))
        error.add_note(f"A Pathways worker raised this. {summary}")
        return cls(error, array, tile)


@dataclasses.dataclass(eq=False)
class Denial(Exception):
    """A worker's account may not use a folder. The client may be able to let it in."""

    text: str  # The message for the user, if the client cannot let it in.
    uid: int
    writable: str  # The nearest folder above it that the worker can write, if any.

    def to_status(self) -> StatusError:
        details = json.dumps(dataclasses.astuple(self))
        return StatusError(Code.PERMISSION_DENIED, self.text + _DENIAL_PREFIX + details)

    @classmethod
    def from_message(cls, message: str) -> "Denial | None":
        _, prefix, details = message.rpartition(_DENIAL_PREFIX)
        return cls(*json.JSONDecoder().raw_decode(details)[0]) if prefix else None
