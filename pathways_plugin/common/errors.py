"""Errors that cross the wire, with the canonical status codes of gRPC and XLA."""

import enum
import re


class Code(enum.IntEnum):
    """Elastic training code reads DATA_LOSS, DEADLINE_EXCEEDED, NOT_FOUND and INTERNAL as a lost
    slice and retries, so our own refusals never use those four."""

    OK = 0
    CANCELLED = 1
    UNKNOWN = 2
    INVALID_ARGUMENT = 3
    DEADLINE_EXCEEDED = 4
    NOT_FOUND = 5
    ALREADY_EXISTS = 6
    PERMISSION_DENIED = 7
    RESOURCE_EXHAUSTED = 8
    FAILED_PRECONDITION = 9
    ABORTED = 10
    OUT_OF_RANGE = 11
    UNIMPLEMENTED = 12
    INTERNAL = 13
    UNAVAILABLE = 14
    DATA_LOSS = 15
    UNAUTHENTICATED = 16


class StatusError(Exception):
    """A failure to report to a client."""

    def __init__(self, code: Code, message: str) -> None:
        super().__init__(f"{code.name}: {message}")
        self.code = code
        self.message = message

    def __reduce__(self) -> tuple[object, ...]:
        return StatusError, (self.code, self.message)


class SetupError(RuntimeError):
    """A setting or an address that the user has to correct. The text says how."""


def invalid(message: str) -> StatusError:
    return StatusError(Code.INVALID_ARGUMENT, message)


def not_as_slice_loss(text: str) -> str:
    """Makes the text of a user's exception safe to quote in an error.

    pathwaysutils looks for four codes anywhere in an error's text, and libraries such as
    TensorStore put them in their own messages. In lower case they no longer match.
    """
    text = text.encode(errors="backslashreplace").decode()  # Protobuf refuses lone surrogates.
    return re.sub("DATA_LOSS|DEADLINE_EXCEEDED|NOT_FOUND|INTERNAL", lambda m: m[0].lower(), text)


def as_status(error: BaseException) -> StatusError:
    """A fresh copy with no traceback, so that storing it keeps no frame's arrays alive."""
    if isinstance(error, StatusError):
        return StatusError(error.code, error.message)
    if isinstance(error, MemoryError):
        return StatusError(Code.RESOURCE_EXHAUSTED, f"The server is out of host memory. {error}")
    # XLA's errors start with the name of their code.
    name, _, rest = str(error).partition(": ")
    if "Callback error calling callback" in rest:  # XLA calls a user's exception INTERNAL.
        return StatusError(Code.UNKNOWN, not_as_slice_loss(rest))
    if name in Code.__members__ and name != "OK":
        return StatusError(Code[name], rest)
    return StatusError(Code.UNKNOWN, f"{type(error).__name__}: {error}")
