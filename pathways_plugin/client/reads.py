"""Reads an array in one round trip, straight into its numpy array.

jaxlib's client takes three calls and several threads for a read, and copies the data twice. Here it
only runs a plugin program on the array, which keeps the read in order with the session's other
requests, and the server answers on a stream of ours.
"""

import json
import os
from collections.abc import Callable
from typing import Any

import numpy as np

from pathways_plugin.address import Address
from pathways_plugin.client import rpc
from pathways_plugin.errors import Code, StatusError
from pathways_plugin.specs import HostArray
from pathways_plugin.wire import extensions

# Runs the plugin program with this text on the array.
Trigger = Callable[[str], None]


class Reads:
    def __init__(self, server: Address, session_id: int) -> None:
        self._server = server
        self._session_id = session_id
        self._process = os.getpid()
        self._idle: list[_Reader] = []

    def read(self, array: Any, devices: list[int], trigger: Trigger) -> HostArray:
        if os.getpid() != self._process:
            raise RuntimeError(
                "A forked process cannot read arrays from its parent's Pathways session. Convert "
                "them with np.asarray before forking, or start the workers with 'spawn'."
            )
        try:
            reader = self._idle.pop()
        except IndexError:
            reader = _Reader(self._server, self._session_id)
        result = np.empty(array.shape, array.dtype)
        try:
            trigger(reader.program(devices))
            error = reader.receive_into(result.reshape(-1).view(np.uint8).data)
        except BaseException:  # After Ctrl-C, the answer would be taken for the next one's.
            reader.close()
            raise
        self._idle.append(reader)
        if error:
            raise error
        return result


class _Reader:
    """One stream, which serves one read at a time."""

    def __init__(self, server: Address, session_id: int) -> None:
        self._stream = rpc.session_stream(server, extensions.READS_METHOD, session_id, chunked=True)
        self.close = self._stream.close
        self._unread = memoryview(b"")
        self._programs: dict[tuple[int, ...], str] = {}
        _, self._number = self._header()

    def program(self, devices: list[int]) -> str:
        key = tuple(devices)
        if key not in self._programs:
            request = {"stream": self._number, "devices": devices}
            self._programs[key] = json.dumps({extensions.READ_REQUEST: request})
        return self._programs[key]

    def receive_into(self, target: memoryview) -> StatusError | None:
        code, size = self._header()
        if code != Code.OK:
            return StatusError(Code(code), self._take(size).decode())
        if size != len(target):
            raise StatusError(Code.UNKNOWN, f"The array has {size} bytes, not {len(target)}.")
        self._fill(target)
        return None

    def _header(self) -> tuple[int, int]:
        return extensions.READ_HEADER.unpack(self._take(extensions.READ_HEADER.size))

    def _take(self, size: int) -> bytearray:
        self._fill(memoryview(data := bytearray(size)))
        return data

    def _fill(self, target: memoryview) -> None:
        while target:
            piece = self._unread or memoryview(self._stream.receive())
            size = min(len(piece), len(target))
            target[:size] = piece[:size]
            target, self._unread = target[size:], piece[size:]
