"""A client's Python function, as a task that runs beside the devices."""

import dataclasses
import sys
import traceback
from collections.abc import Callable, Sequence
from typing import Any

from pathways_plugin.errors import Code, StatusError, as_status
from pathways_plugin.runtime.tasks import Workplace
from pathways_plugin.specs import ArraySpec

# Gets the number of a colocated object that is about to be constructed, and may raise.
BeforeMaking = Callable[[int], object]


@dataclasses.dataclass(frozen=True)
class FunctionSource:
    name: str
    pickled: bytes
    devices: tuple[int, ...]
    outputs: Sequence[ArraySpec]
    x64: bool
    import_path: Sequence[str]


class Functions:
    """Those of one session."""

    def __init__(self, devices: Sequence[Any], before_making: BeforeMaking) -> None:
        from pathways_plugin.compat import colocated

        colocated.install(tuple(devices))
        self._function, self._stores = colocated.Function, colocated.Stores(before_making)

    def load(self, source: FunctionSource) -> "Function":
        sys.path += [entry for entry in source.import_path if entry not in sys.path]
        try:
            return Function(source, self._function(source.pickled, self._stores, source.x64))
        except BaseException as error:
            raise StatusError(
                Code.FAILED_PRECONDITION,
                f"The server cannot load the colocated function {source.name}: {error!r}. What it "
                "imports has to be installed for the server too, in the same version.",
            ) from None


class Function:
    def __init__(self, source: FunctionSource, call: Any) -> None:
        self._name, self._outputs, self._call = source.name, source.outputs, call

    def __call__(self, place: Workplace, values: list[Any]) -> list[Any]:
        try:
            results = self._call([place.shards.split(value) for value in values])
        except BaseException as error:  # Even SystemExit has to be answered.
            if isinstance(error, StatusError) and error.code == Code.DATA_LOSS:
                raise as_status(error) from None
            told = error.message if isinstance(error, StatusError) else traceback.format_exc()
            message = f"The colocated function {self._name} failed on the server. {told}"
            raise StatusError(Code.UNKNOWN, message) from None
        return [place.shards.join(*pair) for pair in zip(self._outputs, results, strict=True)]
