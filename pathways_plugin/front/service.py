"""The one table from each gRPC method to its handler, and who may call it."""

import json
from collections.abc import Callable
from typing import Any

from absl import logging

from pathways_plugin.cluster import frames
from pathways_plugin.cluster.head.worker_calls import JoinCall, WorkCall
from pathways_plugin.common import credentials
from pathways_plugin.common.errors import Code, StatusError, invalid
from pathways_plugin.front import health, status
from pathways_plugin.profiling.server import ProfileCall
from pathways_plugin.protocol import extensions, handshake, messages
from pathways_plugin.rpc.connection import Call, Handler
from pathways_plugin.rpc.unary import unary
from pathways_plugin.server.requests import SessionStream
from pathways_plugin.server.session import Host
from pathways_plugin.server.session_call import CallbacksCall, WatchCall
from pathways_plugin.transfers import calls, wire_format

Methods = dict[str, Callable[[Host, Call], Handler]]


def route(host: Host, call: Call, takes_workers: bool = False) -> Handler:
    if call.method not in _OPEN and call.method not in _CHECK_FOR_THEMSELVES:
        credentials.check_header(host.token, call.header(credentials.TOKEN_HEADER, required=False))
        call.connection.admit()
    if call.method not in METHODS:
        raise StatusError(Code.UNIMPLEMENTED, f"This server has no method {call.method!r}.")
    if call.method in (frames.JOIN_METHOD, frames.WORK_METHOD) and not takes_workers:
        raise StatusError(
            Code.FAILED_PRECONDITION, "This server takes no workers. Start it with `--workers N`."
        )
    return METHODS[call.method](host, call)


def _get_version(host: Host, call: Call, request: Any) -> None:
    version = handshake.agree_on_version(request.min_version, request.max_version)
    call.reply(messages.GetVersionResponse(version=version).SerializeToString())


def _hello(host: Host, call: Call, request: Any) -> None:
    host.check_room()
    call.reply(b"")


def _status(host: Host, call: Call, request: Any) -> None:
    call.reply(messages.StatusReport(json=json.dumps(status.status(host))).SerializeToString())


def _kill(host: Host, call: Call, request: Any) -> None:
    sessions = {session.number: session for session in host.sessions.copy().values()}
    if (number := request.session_number) not in sessions:
        raise invalid(f"There is no session {number}. `pathways status` lists them.")
    logging.info("Session %d is being killed.", number)
    sessions[number].end("This session was ended with `pathways kill`.")
    call.reply(b"")


_OPEN: Methods = {
    messages.GET_VERSION: unary(messages.GetVersionRequest, _get_version),
    health.CHECK: unary(messages.HealthRequest, health.check),
    health.WATCH: health.Watch,
}

# jaxlib's client cannot send a header of ours. A session has the token in its metadata, and the
# others have the session's id.
_CHECK_FOR_THEMSELVES: Methods = {
    messages.SESSION: SessionStream,
    messages.STORE: calls.Store,
    messages.LOOKUP: unary(messages.HostBufferName, calls.lookup),
    messages.DELETE: unary(messages.HostBufferName, calls.delete),
    messages.READ_FROM_DISK: unary(messages.ReadFromDiskRequest, calls.read_from_disk),
}

METHODS: Methods = {
    **_OPEN,
    **_CHECK_FOR_THEMSELVES,
    extensions.CALLBACKS_METHOD: CallbacksCall,
    extensions.WATCH_METHOD: WatchCall,
    extensions.PROFILE_METHOD: ProfileCall,
    wire_format.METHOD: calls.LaneCall,
    frames.JOIN_METHOD: JoinCall,
    frames.WORK_METHOD: WorkCall,
    extensions.HELLO_METHOD: unary(messages.Empty, _hello),
    extensions.STATUS_METHOD: unary(messages.Empty, _status),
    extensions.KILL_METHOD: unary(messages.KillRequest, _kill),
}
