"""Runs a program's Python callbacks in this process when the server asks.

The functions never leave it: the server knows each by a program's key and an index.
"""

import contextlib
import itertools
import threading
import traceback
from collections.abc import Sequence
from typing import Any

import numpy as np

from pathways_plugin.callbacks import wire_format
from pathways_plugin.common.address import Endpoint
from pathways_plugin.common.errors import StatusError
from pathways_plugin.compat.patches import callbacks as patch
from pathways_plugin.protocol import extensions, messages
from pathways_plugin.rpc import client as rpc

_MAX_IDLE_THREADS = 4


class CallbackChannel:
    def __init__(self, server: Endpoint, session_id: int) -> None:
        try:
            metadata = {extensions.SESSION_HEADER: str(session_id)}
            self._stream = rpc.SharedStream(server, extensions.CALLBACKS_METHOD, metadata)
            self._stream.receive()
        except StatusError as error:
            raise RuntimeError(
                f"Cannot serve callbacks to the server at {server}: {error}"
            ) from None
        self._programs: dict[int, Sequence[patch.Function]] = {}
        self._keys = itertools.count(1)
        self._lock = threading.Lock()
        self._turn_to_read = threading.Lock()
        self._idle_threads = 0
        with self._lock:
            self._add_thread()

    def offer(self, functions: Sequence[patch.Function]) -> tuple[str, int]:
        key = next(self._keys)
        self._programs[key] = functions
        return extensions.CALLBACKS_OPTION, key

    def _add_thread(self) -> None:
        # Not a pool from concurrent.futures: those stop before JAX waits for effects at exit.
        with contextlib.suppress(RuntimeError):  # Python 3.12 starts no threads during exit.
            threading.Thread(target=self._serve, name="pathways-callback", daemon=True).start()
            self._idle_threads += 1

    def _serve(self) -> None:
        """Each thread runs the call that it read. Devices call at once, so another reads on."""
        patch.dedicate_thread(extensions.CALLBACK_STREAM_ID)
        while (call := self._next_call()) is not None:
            with self._lock:
                self._idle_threads -= 1
                if not self._idle_threads:
                    self._add_thread()
            self._stream.send(self._answer(call))
            del call
            with self._lock:
                if self._idle_threads >= _MAX_IDLE_THREADS:
                    return
                self._idle_threads += 1

    def _next_call(self) -> Any:
        with self._turn_to_read:
            try:
                while (call := messages.CallbackCall.FromString(self._stream.receive())).released:
                    self._programs.pop(call.program_key, None)
                return call
            except StatusError:  # The session is over, which jaxlib's client reports.
                self._stream.close()
                self._programs.clear()
                return None

    def _answer(self, call: Any) -> bytes:
        try:
            arguments = wire_format.load_values(call.arguments)
            if call.compiler_hook:
                answer = patch.run_compiler_hook(call.compiler_hook, call.arguments[0].data)
                results = [np.frombuffer(answer, np.uint8)]
            else:
                results = self._programs[call.program_key][call.index](*arguments)
            values = wire_format.dump_values([r if r is None else np.asarray(r) for r in results])
            returned = messages.CallbackReturn(call_id=call.call_id, results=values)
            return bytes(returned.SerializeToString())
        except BaseException:  # Even SystemExit has to be answered, or the devices would wait.
            text = traceback.format_exc().encode(errors="replace").decode()
            return bytes(
                messages.CallbackReturn(call_id=call.call_id, error=text).SerializeToString()
            )
