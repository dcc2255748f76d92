"""The server's end of the stream over which programs call functions in their client."""

import collections
import concurrent.futures
import itertools
import threading
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from pathways_plugin.callbacks import wire_format
from pathways_plugin.callbacks.stubs import Posted, Values
from pathways_plugin.common import config, threads
from pathways_plugin.common.errors import Code, StatusError, not_as_slice_loss
from pathways_plugin.protocol import messages
from pathways_plugin.rpc import framing
from pathways_plugin.rpc.connection import BULK_WINDOW, Call
from pathways_plugin.rpc.handlers import Streaming

# A callback may send requests of its own, and find the session's backlog full of programs that are
# waiting for that very callback. So one that takes this long lets another window of requests in.
_STALL_SECONDS = 1.0

_NO_CHANNEL = (
    "The program calls Python functions in the client, but the client is gone or does not have "
    "pathways-plugin installed."
)
_OVERDUE = (
    "A host callback held the devices while others waited for them, for longer than the server's "
    f"{{}} of {{:g}} s. Make it return sooner, or get devices of your own with {config.DEVICES}."
)


class CallbackChannel:
    def __init__(
        self,
        on_stall: Callable[[], None],
        max_bytes: int,
        limit: Callable[[], tuple[str, float] | None],
        holds_up_threads: Callable[[], bool],
    ) -> None:
        """While others are waiting for the devices, `limit` gives a flag and its seconds."""
        self._limit, self._holds_up_threads = limit, holds_up_threads
        self._overdue = ""  # The error for every call, until the client answers one again.
        self._on_stall, self._max_bytes = on_stall, min(max_bytes, framing.MAX_MESSAGE_BYTES)
        self._lock = threading.Lock()
        self._send: Callable[[bytes], None] | None = None
        self._waiting: dict[int, concurrent.futures.Future[Any]] = {}
        self._call_ids = itertools.count(1)
        self._released: collections.deque[int] = collections.deque()

    def serve(self, call: Call) -> Streaming:
        """Handles the client's `Callbacks` call."""
        with self._lock:
            if self._send:
                raise StatusError(Code.ALREADY_EXISTS, "This session has a callback stream.")
            self._send = call.send
        call.send(b"")
        call.connection.widen(call, BULK_WINDOW)
        handler = Streaming(call, framing.MessageReader(self._receive, self._max_bytes))
        handler.cleanup.callback(self.close)
        handler.cleanup.callback((closed := threading.Event()).set)
        threads.start("callbacks", self._watch, closed, on_failure=call.connection.shut_down)
        return handler

    def functions(self, program_key: int) -> "ProgramFunctions":
        functions = ProgramFunctions(self, program_key)
        if program_key:
            # A finalizer can run under any lock, so it only notes the key, for `report_released`.
            weakref.finalize(functions, self._released.append, program_key)
        return functions

    def report_released(self) -> None:
        """Tells the client which programs' callbacks it can let go of."""
        while self._released and (send := self._send):
            call = messages.CallbackCall(program_key=self._released.popleft(), released=True)
            send(call.SerializeToString())

    def call(self, arguments: Values, **target: Any) -> Values:
        returned = self.start(arguments, **target).result()
        if returned.HasField("error"):
            raise StatusError(Code.UNKNOWN, returned.error)
        return wire_format.load_values(returned.results)

    def start(self, arguments: Values, **target: Any) -> concurrent.futures.Future[Any]:
        call_id = next(self._call_ids)
        values = wire_format.dump_values(arguments)
        data = messages.CallbackCall(
            call_id=call_id, arguments=values, **target
        ).SerializeToString()
        answer: concurrent.futures.Future[Any] = concurrent.futures.Future()
        with self._lock:
            if not (send := self._send):
                raise StatusError(Code.FAILED_PRECONDITION, _NO_CHANNEL)
            if self._overdue:
                answer.set_result(messages.CallbackReturn(error=self._overdue))
                return answer
            self._waiting[call_id] = answer
        send(data)
        return answer

    def _watch(self, closed: threading.Event) -> None:
        oldest, waited = None, collections.defaultdict[str, float](float)  # Seconds, by flag.
        while not closed.wait(_STALL_SECONDS):
            before, oldest = oldest, next(iter(self._waiting.copy()), None)
            is_stalled = oldest is not None and oldest == before
            if is_stalled:
                self._on_stall()
                if self._holds_up_threads() and (send := self._send):
                    send(messages.CallbackCall(in_the_way=self._waiting.copy()).SerializeToString())
            if is_stalled and (limit := self._limit()):
                flag, seconds = limit
                waited[flag] += _STALL_SECONDS
                if waited[flag] >= seconds:
                    self._fail_all(_OVERDUE.format(flag, seconds))
            else:
                waited.clear()

    def _fail_all(self, reason: str) -> None:
        with self._lock:
            self._overdue, waiting, self._waiting = reason, self._waiting, {}
        for answer in waiting.values():
            answer.set_result(messages.CallbackReturn(error=reason))

    def _receive(self, data: bytes) -> None:
        returned = messages.CallbackReturn.FromString(data)
        with self._lock:
            self._overdue, answer = "", self._waiting.pop(returned.call_id, None)
        if answer:
            answer.set_result(returned)

    def close(self) -> None:
        with self._lock:
            self._send = None
        self._fail_all(_NO_CHANNEL)


class ProgramFunctions:
    """The runtime's `ClientFunctions`. It lives as long as the executable that calls it."""

    def __init__(self, channel: CallbackChannel, program_key: int) -> None:
        self._channel = channel
        self._key = program_key

    def call(self, index: int, arguments: Values, execution: int) -> Values:
        return self._channel.call(
            arguments, program_key=self._key, index=index, execution=execution
        )

    def post(self, index: int, arguments: Values, execution: int) -> Posted:
        # It holds `self`, or the client could be told to release the function before it has run.
        def on_answer(answer: concurrent.futures.Future[Any], keep: object = self) -> None:
            error = answer.result().error
            posted.end(StatusError(Code.UNKNOWN, not_as_slice_loss(error)) if error else None)

        posted = Posted()
        target = {"program_key": self._key, "index": index, "execution": execution}
        self._channel.start(arguments, posted=True, **target).add_done_callback(on_answer)
        return posted

    def call_compiler_hook(self, name: str, arguments: bytes) -> bytes:
        (result,) = self._channel.call([np.frombuffer(arguments, np.uint8)], compiler_hook=name)
        return b"" if result is None else result.tobytes()
