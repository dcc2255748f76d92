"""The streams on which our client layer receives arrays. See client/reads.py for why."""

from typing import Protocol

from pathways_plugin.errors import Code, StatusError
from pathways_plugin.runtime.arrays import Array
from pathways_plugin.runtime.stream import Stream
from pathways_plugin.specs import HostArray
from pathways_plugin.wire import extensions, host_data


class Sink(Protocol):
    def __call__(self, header: bytes, data: host_data.Bytes = b"") -> None:
        """Sends both, and waits while the peer is behind."""


def greet(sink: Sink, number: int) -> None:
    sink(extensions.READ_HEADER.pack(Code.OK, number))


def send_array(stream: Stream, array: Array, sink: Sink) -> None:
    def send(value: HostArray) -> None:
        data = host_data.to_buffer(value)
        sink(extensions.READ_HEADER.pack(Code.OK, len(data)), data)

    stream.fetch(array, send, lambda error: send_error(error, sink) if error else None)


def send_error(error: StatusError, sink: Sink) -> None:
    text = error.message.encode(errors="replace")
    sink(extensions.READ_HEADER.pack(error.code, len(text)) + text)
