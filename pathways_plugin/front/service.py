"""The one table from each gRPC method to its handler, and who may call it."""

import functools
import json
from collections.abc import Callable, Mapping
from typing import Any

from pathways_plugin.common.credentials import Caller
from pathways_plugin.common.errors import Code, StatusError, as_status
from pathways_plugin.front import access, commands, health, runs, tokens
from pathways_plugin.profiling.server import ProfileCall
from pathways_plugin.protocol import extensions, handshake, messages
from pathways_plugin.rpc import exchange, framing
from pathways_plugin.rpc.connection import Call, Handler, Router
from pathways_plugin.rpc.handlers import Streaming, Threaded, Unary
from pathways_plugin.server.requests import SessionCall
from pathways_plugin.server.session import Server, Session
from pathways_plugin.transfers import blocks, jaxlib_calls, wire_format
from pathways_plugin.transfers.block_server import BlockCall
from pathways_plugin.transfers.server import TransferCall

Method = Callable[[Server, Call], Handler]


def route(
    server: Server,
    call: Call,
    for_workers: Mapping[str, Router] | None = None,
    caller: Caller | None = None,
) -> Handler:
    """`for_workers` has a head's methods, on a listener that its workers use. `caller` is for the
    private listener of one user's runs. Handlers find out who is calling from `call.caller`."""
    if call.method not in _OPEN and call.method not in _CHECK_FOR_THEMSELVES:
        call.caller = server.users.current(caller) if caller else access.identify(server, call)
        call.connection.admit()
    if call.method in _FOR_ADMINS:
        access.check_admin(call, "manage tokens")
    elif call.method in access.WORKER_METHODS:
        access.check_admin(call, "join as a worker")
    handler = _handler(server, call, for_workers)
    return access.UntilRevoked(server.users, call, handler) if call.caller.name else handler


def _handler(server: Server, call: Call, for_workers: Mapping[str, Router] | None) -> Handler:
    if call.method in METHODS:
        return METHODS[call.method](server, call)
    if for_workers and call.method in for_workers:
        return for_workers[call.method](call)
    if call.method in access.WORKER_METHODS:
        raise StatusError(
            Code.FAILED_PRECONDITION, "This server takes no workers. Start it with `--workers N`."
        )
    raise StatusError(Code.UNIMPLEMENTED, f"This server has no method {call.method!r}.")


def _unary(kind: Any, answer: Callable[[Server, Call, Any], None]) -> Method:
    """A method that takes one message, of that class."""
    return lambda server, call: Unary(lambda data: answer(server, call, kind.FromString(data)))


def _slow(kind: Any, answer: Callable[[Server, Call, Any], None]) -> Method:
    """Like `_unary`, for an answer that may wait."""

    def try_to_answer(server: Server, call: Call, request: Any) -> None:
        try:
            answer(server, call, request)
        except Exception as error:
            call.finish(as_status(error))

    def later(server: Server, call: Call, request: Any) -> None:
        call.connection.after_batch(functools.partial(try_to_answer, server, call, request))

    return _unary(kind, later)


def _of_session(
    start: Callable[[Session, Call], Streaming], ending: Code = Code.UNAVAILABLE
) -> Method:
    """A method whose call names a session in a header, and fails with `ending` when that ends."""

    def method(server: Server, call: Call) -> Handler:
        session = server.session(call.header(extensions.SESSION_HEADER))
        access.check_owner(call, [session], "use")
        handler = start(session, call)

        def hang_up() -> None:
            call.abort(StatusError(ending, session.ending))

        session.on_close.add(hang_up)
        handler.cleanup.callback(session.on_close.discard, hang_up)
        return handler

    return method


def _get_version(server: Server, call: Call, request: Any) -> None:
    version = handshake.agree_on_version(request.min_version, request.max_version)
    call.reply(messages.GetVersionResponse(version=version).SerializeToString())


def _hello(server: Server, call: Call, request: Any) -> None:
    handshake.check_protocol(client=request.protocol)
    server.limits.check_share(request.share)
    server.check_room()
    must_queue = server.allotments.must_queue(request.devices, request.has_xla_flags)
    is_own = server.own_socket is not None
    reply = messages.HelloReply(must_queue=must_queue, protocol=extensions.PROTOCOL, is_own=is_own)
    call.reply(reply.SerializeToString())


def _queue(server: Server, call: Call) -> Handler:
    from pathways_plugin.allotments.server import QueueCall  # An embedded server never needs it.

    return QueueCall(server, call)


def _files(server: Server, call: Call) -> Handler:
    from pathways_plugin.files import server as files

    return _exchange(call, functools.partial(files.serve, server.allotments.roots, call.caller))


def _runs(server: Server, call: Call) -> Handler:
    return _exchange(call, functools.partial(runs.serve, server, call))


def _exchange(call: Call, serve: Callable[[exchange.Exchange], None]) -> Handler:
    def answer(messages: Threaded) -> None:
        exchange.answer(exchange.Exchange(messages, messages.pause), serve)

    return Threaded(call, answer, exchange.MAX_MESSAGE_BYTES)


def _watch(session: Session, call: Call) -> Streaming:
    def answer(message: bytes) -> None:
        session.steps_per_second()  # Takes a sample, so that `pathways status` has a recent one.
        progress = {**session.progress(), extensions.WAITING_KEY: session.allotment.waiting_note}
        call.send(json.dumps(progress).encode())

    return Streaming(call, framing.MessageReader(answer, 0))


_OPEN: dict[str, Method] = {
    messages.GET_VERSION: _unary(messages.GetVersionRequest, _get_version),
    health.CHECK: _unary(messages.HealthRequest, health.check),
    health.WATCH: health.Watch,
}

# jaxlib's client cannot send a token with these. They have the session's secret id.
_CHECK_FOR_THEMSELVES: dict[str, Method] = {
    messages.STORE: jaxlib_calls.Store,
    messages.LOOKUP: _unary(messages.HostBufferName, jaxlib_calls.lookup),
    messages.DELETE: _unary(messages.HostBufferName, jaxlib_calls.delete),
    messages.READ_FROM_DISK: _unary(messages.ReadFromDiskRequest, jaxlib_calls.read_from_disk),
}

_FOR_ADMINS: dict[str, Method] = {
    extensions.ADD_TOKEN_METHOD: _unary(messages.User, tokens.add),
    extensions.REVOKE_TOKEN_METHOD: _unary(messages.User, tokens.revoke),
    extensions.USERS_METHOD: _unary(messages.Empty, tokens.list_users),
}

METHODS: dict[str, Method] = {
    **_OPEN,
    **_CHECK_FOR_THEMSELVES,
    **_FOR_ADMINS,
    messages.SESSION: SessionCall,
    extensions.HELLO_METHOD: _unary(messages.HelloRequest, _hello),
    extensions.QUEUE_METHOD: _queue,
    extensions.STATUS_METHOD: _slow(messages.StatusRequest, commands.report),
    extensions.KILL_METHOD: _slow(messages.KillRequest, commands.kill),
    extensions.CLEAR_METHOD: _slow(messages.Empty, commands.clear),
    extensions.FILES_METHOD: _files,
    extensions.RUNS_METHOD: _runs,
    extensions.PROFILE_METHOD: ProfileCall,
    # ABORTED tells the client that the session has ended, and not just its connection.
    extensions.WATCH_METHOD: _of_session(_watch, Code.ABORTED),
    extensions.CALLBACKS_METHOD: _of_session(lambda session, call: session.callbacks.serve(call)),
    wire_format.METHOD: _of_session(TransferCall),
    blocks.METHOD: _of_session(BlockCall),
}
