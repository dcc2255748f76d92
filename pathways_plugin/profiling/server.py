"""The call that traces the workers for as long as it is open. See protocol/extensions.py."""

import json
import time
from collections.abc import Callable

from pathways_plugin.common import threads
from pathways_plugin.common.errors import Code, StatusError, as_status, invalid
from pathways_plugin.compat import profiler
from pathways_plugin.profiling.plugin import is_tracing
from pathways_plugin.profiling.privacy import PrivateTrace
from pathways_plugin.profiling.tracer import TraceOptions
from pathways_plugin.protocol import extensions, handshake
from pathways_plugin.protocol.plugin_text import Fields
from pathways_plugin.rpc import framing
from pathways_plugin.rpc.connection import Call
from pathways_plugin.rpc.handlers import Streaming
from pathways_plugin.server.session import Server, Session

_MAX_OPTIONS_BYTES = 2**16
_PIECE_BYTES = 2**22  # A trace can pass protobuf's 2 GB limit, so it is sent in pieces.


class ProfileCall(Streaming):
    def __init__(self, server: Server, call: Call) -> None:
        super().__init__(call, framing.MessageReader(self._take, _MAX_OPTIONS_BYTES))
        self._server = server
        self._trace = PrivateTrace(server, call.caller, call.connection.peer)
        self._in_order = threads.Pool("profile", 1, call.connection.shut_down)
        self._session: Session | None = None
        self._messages = 0

    def on_end(self) -> None:
        self._later(self._call.finish)

    def on_close(self) -> None:
        self._later(self._trace.stop)
        self._in_order.close()

    def _take(self, message: bytes) -> None:
        self._messages += 1
        if self._messages == 1:
            options = self._read_options(message)
            self._later(lambda: self._start(options))
        elif self._messages == 2:
            self._later(self._stop)
        else:
            raise invalid("This method takes two messages.")

    def _read_options(self, message: bytes) -> TraceOptions:
        try:
            fields = Fields("options", json.loads(message))
        except (ValueError, RecursionError) as error:
            raise invalid(f"The trace's options are not JSON: {error}") from None
        handshake.check_protocol(client=fields.get("protocol", int, 0))
        self._session = session = self._server.sessions.get(fields.get("session", int, 0))
        if session and is_tracing(session):
            raise StatusError(Code.ALREADY_EXISTS, "This session is tracing the workers already.")
        usual = profiler.fields_for_workers(profiler.Options())
        told = {name: fields.get(name, type(value), value) for name, value in usual.items()}
        return TraceOptions(told, fields.get("may_chunk", bool, False))

    def _start(self, options: TraceOptions) -> None:
        self._trace.start(options, self._session)
        self._call.send(b"%d %d" % (time.time_ns(), extensions.PROTOCOL))

    def _stop(self) -> None:
        traces = self._trace.stop()
        about, pieces = dict[str, object](), list[memoryview]()
        for trace in traces:
            data, size = memoryview(trace.xspace), len(trace.xspace)
            own = [data[at : at + _PIECE_BYTES] for at in range(0, size, _PIECE_BYTES)]
            about[trace.name] = {
                "started_ns": trace.started_ns,
                "pieces": len(own),
                "is_chunked": trace.is_chunked,
            }
            pieces += own
        self._call.send(json.dumps(about).encode())
        self._call.send_framed((framing.prefix(len(piece)), piece) for piece in pieces)
        self._call.finish()

    def _later(self, step: Callable[[], object]) -> None:
        def work() -> None:
            try:
                step()
            except Exception as error:
                self._call.finish(as_status(error))

        self._in_order.submit(work)
