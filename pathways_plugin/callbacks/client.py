"""Runs a program's Python callbacks in this process when the server asks.

The functions never leave it: the server knows each by a program's key and an index.
"""

import collections
import contextlib
import itertools
import threading
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pathways_plugin.callbacks import wire_format
from pathways_plugin.callbacks.deadlocks import RunningCall
from pathways_plugin.common import threads
from pathways_plugin.common.address import Endpoint
from pathways_plugin.common.errors import StatusError
from pathways_plugin.compat import compiler_hooks, proxy
from pathways_plugin.protocol import extensions, messages
from pathways_plugin.rpc import client as rpc

_MAX_IDLE_THREADS = 4
_REMEMBERED_FAILURES = 256
_GREEN_THREADS = (
    "Host callbacks need real threads, but gevent or eventlet has replaced Python's with "
    "greenlets, which cannot run while JAX waits for the devices. Leave threads alone, as with "
    "gevent.monkey.patch_all(thread=False), or run this code in a process that is not patched."
)


class CallbackReceiver:
    """A leader/followers pool on one stream: a thread reads a call and then runs it, while another
    takes over the reading. The pool grows, since several devices may be calling at once."""

    def __init__(self, server: Endpoint, session_id: int, end_session: threads.OnFailure) -> None:
        """If a thread dies, `end_session` is called, or the devices would wait for its answer."""
        if threads.are_green():
            raise RuntimeError(_GREEN_THREADS)
        self._end_session = end_session
        try:
            metadata = {extensions.SESSION_HEADER: str(session_id)}
            self._stream = rpc.SharedStream(server, extensions.CALLBACKS_METHOD, metadata)
            self._stream.receive()
        except StatusError as error:
            raise RuntimeError(
                f"Cannot serve callbacks to the server at {server}: {error}"
            ) from None
        self._programs: dict[int, Sequence[Callable[..., Any]]] = {}
        self._keys = itertools.count(1)
        self._lock = threading.Lock()
        self._reading = threading.Lock()
        self._idle_threads = 0
        # Posted calls, of which the first is running. A call that is not posted puts an event in
        # the line, and runs on its own thread once that is set.
        self._line = collections.deque[Any]()
        self._failures: dict[int, str] = {}  # Posted calls' errors, by execution.
        self._running: dict[int, RunningCall] = {}  # By the call's id.
        with self._lock:
            self._add_thread()

    def offer(self, functions: Sequence[Callable[..., Any]]) -> int:
        """Keeps a program's functions until the server releases them. Gives their key."""
        key = next(self._keys)
        self._programs[key] = functions
        return key

    def _add_thread(self) -> None:
        # Not a `threads.Pool`: at exit, those stop before JAX waits for unfinished callbacks.
        with contextlib.suppress(RuntimeError):  # Python 3.12 starts no threads during exit.
            threads.start("pathways-callback", self._serve, on_failure=self._end_session)
            self._idle_threads += 1

    def _serve(self) -> None:
        proxy.become_callback_thread(extensions.CALLBACK_STREAM_ID)
        while task := self._next_task():
            with self._lock:
                self._idle_threads -= 1
                if not self._idle_threads:
                    self._add_thread()
            task()
            del task  # Frees its arguments while this thread is idle.
            with self._lock:
                if self._idle_threads >= _MAX_IDLE_THREADS:
                    return
                self._idle_threads += 1

    def _next_task(self) -> Callable[[], None] | None:
        with self._reading:
            try:
                while not (
                    task := self._take(messages.CallbackCall.FromString(self._stream.receive()))
                ):
                    pass
                return task
            except StatusError:  # The session is over, which jaxlib's client reports.
                self._stream.close()
                self._programs.clear()
                return None

    def _take(self, call: Any) -> Callable[[], None] | None:
        """What this thread has to do for a call, if anything."""
        if call.in_the_way:
            for id in call.in_the_way:
                if (running := self._running.get(id)) and (error := running.count_a_second()):
                    self._stream.send(_failure(id, error))  # Its own answer is then ignored.
            return None
        if call.released:
            self._programs.pop(call.program_key, None)
            return None
        with self._lock:
            if call.posted:
                self._line.append(call)
                return self._run_posted if len(self._line) == 1 else None
            if turn := threading.Event() if call.execution and self._line else None:
                self._line.append(turn)

        def run() -> None:
            if turn:
                turn.wait()
            self._stream.send(self._answer(call))

        return run

    def _run_posted(self) -> None:
        while True:
            if isinstance(first := self._line[0], threading.Event):
                first.set()
            else:
                self._stream.send(self._answer(first))
            with self._lock:
                self._line.popleft()
                if not self._line:
                    return

    def _answer(self, call: Any) -> bytes:
        if error := self._failures.get(call.execution):
            return _failure(call.call_id, error)
        if not call.posted:
            self._running[call.call_id] = RunningCall()
        try:
            arguments = wire_format.load_values(call.arguments)
            if call.compiler_hook:
                answer = compiler_hooks.run(call.compiler_hook, call.arguments[0].data)
                results = [np.frombuffer(answer, np.uint8)]
            else:
                results = self._programs[call.program_key][call.index](*arguments)
            values = wire_format.dump_values([r if r is None else np.asarray(r) for r in results])
            returned = messages.CallbackReturn(call_id=call.call_id, results=values)
            return bytes(returned.SerializeToString())
        except BaseException:  # Even SystemExit has to be answered, or the devices would wait.
            text = traceback.format_exc().encode(errors="replace").decode()
            if call.posted:
                kept = list(self._failures.items())[-_REMEMBERED_FAILURES:]
                self._failures = dict([*kept, (call.execution, text)])
            return _failure(call.call_id, text)
        finally:
            self._running.pop(call.call_id, None)


def _failure(call_id: int, text: str) -> bytes:
    return bytes(messages.CallbackReturn(call_id=call_id, error=text).SerializeToString())
