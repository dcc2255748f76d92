"""What both ends of a link do: carry many channels on one stream, over a series of connections.

It has a thread of its own, with an event loop. Other threads come in through `call`.
"""

import asyncio
import contextlib
import time
from collections.abc import Callable
from typing import Any

from pathways_plugin.common import threads
from pathways_plugin.common.logs import logger
from pathways_plugin.link import wire_format
from pathways_plugin.link.channel import READ_BYTES, Channel
from pathways_plugin.link.resend_buffer import ResendBuffer
from pathways_plugin.link.transport import Transport
from pathways_plugin.link.wire_format import Kind, ProtocolError

_TICK_SECONDS = 1.0  # The time between heartbeats.
# A connection that is silent for this long is given up. A shorter time would make people who log
# in with a password do so at every hiccup of their network.
_SILENCE_SECONDS = 10.0
_ACKNOWLEDGE_BYTES = 2**20
MAX_UNACKNOWLEDGED_BYTES = 2**25  # Past this, no channel is read.
_OUR_ERROR = "The link failed with an error of its own. See the log."


class Multiplexer:
    """Each end is a subclass, with the four `on_` methods."""

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self.loop = asyncio.new_event_loop()
        self.channels: dict[int, Channel] = {}
        self.waiting_for_room: list[Channel] = []
        self.transport: Transport | None = None
        self.has_ended = False
        self.received = 0
        # These use the wall clock, since the monotonic one stops while a laptop sleeps.
        self.last_heard = self._last_tick = time.time()
        self._acknowledged = 0
        self._outbox, self._frames = ResendBuffer(), wire_format.LinkFrameReader()
        self._unwritten = memoryview(b"")  # Encrypted, for this connection alone.
        self._buffer = memoryview(bytearray(2 * READ_BYTES))
        self.loop.set_exception_handler(self._on_exception)
        self.loop.call_later(_TICK_SECONDS, self._tick)
        threads.start("link", self._run, on_failure=lambda: self.on_end(_OUR_ERROR))

    def on_open(self, channel: int) -> None:
        raise ProtocolError("it opened a channel")

    def on_down(self, problem: str, was_closed: bool) -> None:
        """The connection has broken: it was closed or reset, or else it fell silent."""

    def on_tick(self) -> None:
        """Called each second."""

    def on_end(self, reason: str) -> None:
        """The link is over. The reason is empty if the program has ended."""

    def call(self, work: Callable[..., object], *arguments: Any) -> None:
        """Any thread may have `work` run on the link's, until the link has ended."""
        with contextlib.suppress(RuntimeError):
            self.loop.call_soon_threadsafe(lambda: self.has_ended or work(*arguments))

    @property
    def has_room(self) -> bool:
        """A channel is read only when the connection can take more, so that a small message does
        not queue up behind a large transfer."""
        return not self._unwritten and len(self._outbox) < MAX_UNACKNOWLEDGED_BYTES

    def send(self, kind: Kind, channel: int = 0, number: int = 0, data: bytes = b"") -> None:
        self._outbox.add(wire_format.frame(kind, channel, number) + data)
        if not self._unwritten:
            self._write()

    def attach(self, transport: Transport, peer_received: int, greeting: bytes = b"") -> None:
        """Goes on over that connection, which first gets `greeting`."""
        self._drop_transport()
        self.transport, self.last_heard = transport, time.time()
        self._last_tick = self.last_heard
        self._outbox.rewind(peer_received)
        transport.socket.setblocking(False)
        self.loop.add_reader(transport.socket, self._read)
        self._unwritten = memoryview(greeting and transport.encrypt(greeting))
        self._write()
        self._take_in(memoryview(transport.unread))

    def end(self, reason: str) -> None:
        if not self.has_ended:
            self.has_ended = True
            try:
                self.on_end(reason)
            finally:
                self._drop_transport()
                for channel in list(self.channels.values()):
                    channel.close()
                self.loop.stop()

    def _run(self) -> None:
        with contextlib.closing(self.loop):
            self.loop.run_forever()

    def _on_exception(self, loop: object, context: dict[str, Any]) -> None:
        if isinstance(error := context.get("exception"), ProtocolError):
            self.end(f"The link failed, as its other end broke the protocol: {error}.")
        else:
            logger.error("a link died of an error of ours. Please report this.", exc_info=error)
            self.end(_OUR_ERROR)

    def _tick(self) -> None:
        self.loop.call_later(_TICK_SECONDS, self._tick)
        now, silence = time.time(), min(_SILENCE_SECONDS, self.timeout)
        # After a sleep, old bytes in the socket would make a dead connection look alive.
        pause, self._last_tick = now - self._last_tick, now
        if pause > silence:
            self._break(f"this machine or process was paused for {pause:.0f} s")
        elif now - self.last_heard > silence:
            self._break(f"nothing came for {silence:g} s")
        elif self.transport and not self._unwritten:
            self._acknowledge()
        if not self.has_ended:
            self.on_tick()

    def _read(self) -> None:
        assert self.transport
        try:
            size = self.transport.stream.recv_into(self._buffer)
        except BlockingIOError:  # Only part of a TLS record.
            self.last_heard = time.time()
        except OSError as error:
            self._break_with(error)
        else:
            if size:
                self.last_heard = time.time()
                self._take_in(self._buffer[:size])
            else:
                self._break("the connection closed", was_closed=True)

    def _take_in(self, data: memoryview) -> None:
        self.received += len(data)
        for kind, number, value, contents in self._frames.feed(data):
            if kind is Kind.ACKNOWLEDGE:
                self._outbox.acknowledge(value)
                self._wake_channels()
            elif kind is Kind.OPEN:
                self.on_open(number)
            elif kind is Kind.END:
                self.send(Kind.END)
                self.end("")
                return
            elif channel := self.channels.get(number):  # If not, it has just closed here.
                if kind is Kind.DATA:
                    channel.deliver(contents)
                elif kind is Kind.CREDIT:
                    channel.add_credit(value)
                else:
                    channel.close_when_delivered()
        if len(self._outbox) > 2 * MAX_UNACKNOWLEDGED_BYTES:
            raise ProtocolError("it acknowledges nothing")
        if self.received - self._acknowledged >= _ACKNOWLEDGE_BYTES:
            self._acknowledge()

    def _acknowledge(self) -> None:
        self._acknowledged = self.received
        self.send(Kind.ACKNOWLEDGE, 0, self.received)

    def _write(self) -> None:
        while transport := self.transport:
            if not self._unwritten:
                if not (data := self._outbox.take(READ_BYTES)):
                    self._wake_channels()
                    return
                self._unwritten = memoryview(transport.encrypt(data))
            try:
                self._unwritten = self._unwritten[transport.socket.send(self._unwritten) :]
            except BlockingIOError:
                pass
            except OSError as error:
                self._break_with(error)
            if self._unwritten:
                self.loop.add_writer(transport.socket, self._write_more, transport)
                return

    def _write_more(self, transport: Transport) -> None:
        self.loop.remove_writer(transport.socket)
        self._write()

    def _wake_channels(self) -> None:
        while self.waiting_for_room and self.has_room:
            self.waiting_for_room.pop().start_reading()

    def _break_with(self, error: OSError) -> None:
        self._break(error.strerror or str(error), isinstance(error, ConnectionError))

    def _break(self, problem: str, was_closed: bool = False) -> None:
        if self.transport:
            self._drop_transport()
            # Later, since the count of received bytes and the frames in hand have to agree.
            self.call(self.on_down, problem, was_closed)

    def _drop_transport(self) -> None:
        if transport := self.transport:
            self.transport, self._unwritten = None, memoryview(b"")
            self.loop.remove_reader(transport.socket)
            self.loop.remove_writer(transport.socket)
            transport.close()
            self._wake_channels()
