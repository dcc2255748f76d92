"""The stubs that XLA calls in place of a program's host callbacks, which stay in the client."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from pathways_plugin.common.errors import Code, StatusError, as_status, invalid, not_as_slice_loss
from pathways_plugin.common.specs import DType, HostArray, Shape
from pathways_plugin.compat.client_calls import ResultTypes

Values = Sequence[HostArray | None]  # None stands for a token.


class ClientFunctions(Protocol):
    """The Python functions of one program, in the process that lowered it."""

    def call(self, index: int, arguments: Values) -> Values: ...

    def call_compiler_hook(self, name: str, arguments: bytes) -> bytes: ...


class CallbackStubs:
    def __init__(self, client: ClientFunctions, results: Mapping[int, ResultTypes]) -> None:
        self._client = client
        self._results = results
        self._deferring = False
        self._failure: tuple[StatusError, float] | None = None

    def callables(self) -> list[Callable[..., Any]]:
        count = max(self._results, default=-1) + 1
        return [functools.partial(self._call, index) for index in range(count)]

    @contextlib.contextmanager
    def failing_at_the_end(self) -> Iterator[None]:
        """Lets an execution run to its end after a callback has failed, and raises only then.

        A device that stopped at the failure would leave the others in a collective for good.
        """
        self._deferring, self._failure = True, None
        try:
            yield
        finally:
            self._deferring = False
        if self._failure:
            raise self._failure[0]

    def _call(self, index: int, *arguments: HostArray | None) -> tuple[HostArray | None, ...]:
        if not (self._deferring and self._failure):
            try:
                return self._checked(index, self._client.call(index, arguments))
            except Exception as error:
                message = not_as_slice_loss(as_status(error).message)
                if not self._deferring:
                    raise RuntimeError(message) from None
                self._failure = StatusError(Code.UNKNOWN, message), time.monotonic()
        # After a failure we return dummy values, as the program's results are thrown away. They
        # change each second, so that a `while_loop` whose condition reads them will end.
        seconds = int(time.monotonic() - self._failure[1])
        return tuple(kind and _dummy(*kind, seconds) for kind in self._results[index])

    def _checked(self, index: int, results: Values) -> tuple[HostArray | None, ...]:
        """jaxlib copies results without checking their sizes, so a wrong one could crash it."""
        got = [None if value is None else (value.dtype, value.shape) for value in results]
        if got != self._results[index]:
            raise invalid(f"A callback returned {got} instead of {self._results[index]}.")
        return tuple(results)


def _dummy(dtype: DType, shape: Shape, seconds: int) -> HostArray:
    values: list[float] = [0, 1]
    if dtype.kind in "iu":
        values += [np.iinfo(dtype).max, np.iinfo(dtype).min]
    elif dtype.kind != "b":
        values += [np.inf, -np.inf]
    return np.full(shape, values[seconds % len(values)]).astype(dtype)
