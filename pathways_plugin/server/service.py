"""The gRPC methods, each as a handler on the transport."""

import functools
import json
from collections.abc import Callable
from typing import Any

from absl import logging

from pathways_plugin.errors import Code, StatusError, invalid
from pathways_plugin.server import memory, report, requests, transfers
from pathways_plugin.server.profile_call import ProfileCall
from pathways_plugin.server.session import Host, Session
from pathways_plugin.server.session_call import SessionCall
from pathways_plugin.server.transport.call import Call, Handler
from pathways_plugin.wire import extensions, framing, handshake, lanes, messages

_MAX_UNARY_BYTES = 2**16


def route(host: Host, call: Call) -> Handler:
    if call.method not in METHODS:
        raise StatusError(Code.UNIMPLEMENTED, f"This server has no method {call.method!r}.")
    return METHODS[call.method](host, call)


class _SessionStream(Handler):
    def __init__(self, host: Host, call: Call) -> None:
        version = messages.SessionMetadata.FromString(call.header(messages.SESSION_HEADER)).version
        handshake.agree_on_version(version, version)
        self._call = call
        self._session = session = Session(host, call.send)
        handle = functools.partial(requests.handle, session)
        self._reader = framing.MessageReader(handle, framing.MAX_MESSAGE_BYTES)
        self.when_ready_for_more = session.stream.jobs.when_there_is_room  # type: ignore[method-assign]
        logging.info("Session %d began.", session.number)

    def on_data(self, data: bytes) -> None:
        self._reader.feed(data)
        self._call.connection.after_batch(self._session.run)

    def on_end(self) -> None:
        self._reader.check_complete()
        self._call.finish()

    def on_close(self) -> None:
        self._session.close()
        self._call.connection.after_batch(self._session.run)
        logging.info("Session %d ended.", self._session.number)
        memory.release_soon()


class _Callbacks(SessionCall):
    def __init__(self, host: Host, call: Call) -> None:
        super().__init__(host, call)
        channel = self._session.callbacks
        self._reader = framing.MessageReader(channel.receive, framing.MAX_MESSAGE_BYTES)
        channel.attach(call.send)
        call.connection.widen(call, transfers.UPLOAD_WINDOW_BYTES)
        self._join()

    def on_close(self) -> None:
        super().on_close()
        self._session.callbacks.close()


class _Unary(Handler):
    def __init__(
        self, kind: Any, answer: Callable[[Host, Call, Any], None], host: Host, call: Call
    ) -> None:
        self._kind, self._answer = kind, functools.partial(answer, host, call)
        self._request: bytes | None = None
        self._reader = framing.MessageReader(self._take, _MAX_UNARY_BYTES)

    def _take(self, message: bytes) -> None:
        if self._request is not None:
            raise invalid("This method takes a single message.")
        self._request = message

    def on_data(self, data: bytes) -> None:
        self._reader.feed(data)

    def on_end(self) -> None:
        self._reader.check_complete()
        if self._request is None:
            raise invalid("This method takes a message, and none came.")
        self._answer(self._kind.FromString(self._request))


def _get_version(host: Host, call: Call, request: Any) -> None:
    version = handshake.agree_on_version(request.min_version, request.max_version)
    call.reply(messages.GetVersionResponse(version=version).SerializeToString())


def _status(host: Host, call: Call, request: Any) -> None:
    call.reply(messages.StatusReport(json=json.dumps(report.status(host))).SerializeToString())


METHODS: dict[str, Callable[[Host, Call], Handler]] = {
    messages.SESSION: _SessionStream,
    messages.STORE: transfers.Store,
    extensions.CALLBACKS_METHOD: _Callbacks,
    extensions.PROFILE_METHOD: ProfileCall,
    lanes.METHOD: transfers.LaneCall,
    messages.GET_VERSION: functools.partial(_Unary, messages.GetVersionRequest, _get_version),
    messages.LOOKUP: functools.partial(_Unary, messages.HostBufferName, transfers.lookup),
    messages.DELETE: functools.partial(_Unary, messages.HostBufferName, transfers.delete),
    messages.READ_FROM_DISK: functools.partial(
        _Unary, messages.ReadFromDiskRequest, transfers.read_from_disk
    ),
    extensions.STATUS_METHOD: functools.partial(_Unary, messages.Empty, _status),
}
