"""The stubs that XLA calls in place of a program's host callbacks, which stay in the client.

A callback with no results is "posted": the program goes on without waiting for it. The client runs
those one by one, before any later callback, and skips the rest of an execution in which one failed.
"""

import concurrent.futures
import contextlib
import functools
import secrets
import time
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from pathways_plugin.common.errors import Code, StatusError, as_status, invalid, not_as_slice_loss
from pathways_plugin.common.specs import DType, HostArray, Shape
from pathways_plugin.compat.client_calls import ResultTypes

Values = Sequence[HostArray | None]  # None stands for a token.

# After this much has been posted with no answer, a call waits for its own.
_MAX_POSTED_CALLS, _MAX_POSTED_BYTES = 1024, 2**24


class Posted(concurrent.futures.Future[None]):
    """The end of a posted call. It can be waited for like an array."""

    def end(self, error: StatusError | None) -> None:
        if error:
            self.set_exception(error)
        else:
            self.set_result(None)

    def is_ready(self) -> bool:
        return self.done()

    def block_until_ready(self) -> None:
        self.result()


class ClientFunctions(Protocol):
    """The Python functions of one program, in the process that lowered it."""

    def call(self, index: int, arguments: Values, execution: int) -> Values:
        """With an `execution` of 0, it does not wait its turn behind posted calls."""

    def post(self, index: int, arguments: Values, execution: int) -> Posted: ...

    def call_compiler_hook(self, name: str, arguments: bytes) -> bytes: ...


class CallbackStubs:
    def __init__(
        self,
        client: ClientFunctions,
        results: Mapping[int, ResultTypes],
        may_post: Container[int],
        nested: bool,
    ) -> None:
        """The calls of a `nested` program wait for no posted call, which may be waiting for it."""
        self._client = client
        self._results = results
        self.posts = {i for i, kinds in results.items() if i in may_post and not any(kinds)}
        self.last_posted: Posted | None = None
        self._execution, self._failed_execution = int(not nested), 0
        self._posted_calls = self._posted_bytes = 0
        self._deferring = False
        self._failure: tuple[StatusError, float] | None = None

    def callables(self) -> list[Callable[..., Any]]:
        count = max(self._results, default=-1) + 1
        return [functools.partial(self._call, index) for index in range(count)]

    def begin_execution(self) -> None:
        """Gives the next execution a number of its own. The one before it must have ended."""
        if not self.last_posted or self.last_posted.done():
            self._posted_calls = self._posted_bytes = 0
        self._execution, self.last_posted = secrets.randbits(62) + 2, None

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

    def failure_older_than(self, seconds: float) -> StatusError | None:
        """The failure of the execution that is under way in `failing_at_the_end`."""
        failure = self._failure if self._deferring else None
        return failure[0] if failure and time.monotonic() - failure[1] > seconds else None

    def _call(self, index: int, *arguments: HostArray | None) -> tuple[HostArray | None, ...]:
        if not (self._deferring and self._failure):
            try:
                return self._checked(index, self._post_or_call(index, arguments))
            except Exception as error:
                message = not_as_slice_loss(as_status(error).message)
                if not self._deferring:
                    raise RuntimeError(message) from None
                self._failure = StatusError(Code.UNKNOWN, message), time.monotonic()
        # After a failure we return dummy values, as the program's results are thrown away. They
        # change each second, so that a `while_loop` whose condition reads them will end.
        seconds = int(time.monotonic() - self._failure[1])
        return tuple(kind and _dummy(*kind, seconds) for kind in self._results[index])

    def _post_or_call(self, index: int, arguments: Values) -> Values:
        execution = self._execution
        if index in self.posts and execution != self._failed_execution:
            self._posted_calls += 1
            self._posted_bytes += sum(value.nbytes for value in arguments if value is not None)
            if self._posted_calls <= _MAX_POSTED_CALLS and self._posted_bytes <= _MAX_POSTED_BYTES:
                self.last_posted = self._client.post(index, arguments, execution)
                self.last_posted.add_done_callback(functools.partial(self._on_answer, execution))
                return [None] * len(self._results[index])
            self._posted_calls = self._posted_bytes = 0
        return self._client.call(index, arguments, execution)

    def _on_answer(self, execution: int, posted: concurrent.futures.Future[None]) -> None:
        if posted.exception():  # The next call waits for its answer, which stops the program.
            self._failed_execution = execution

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
