"""Finds out who is making a call, and cuts the call off if their token is revoked."""

from collections.abc import Callable, Iterable

from absl import logging

from pathways_plugin.cluster.wire_format import JOIN_METHOD, WORK_METHOD
from pathways_plugin.common import credentials, users
from pathways_plugin.common.credentials import Caller
from pathways_plugin.common.errors import Code, StatusError
from pathways_plugin.protocol import extensions, messages
from pathways_plugin.rpc.connection import Call, Handler
from pathways_plugin.server import owners, requests
from pathways_plugin.server.session import Server, Session
from pathways_plugin.transfers import blocks, wire_format

WORKER_METHODS = JOIN_METHOD, WORK_METHOD
# What a session's client calls for that session, naming it in a header.
_OF_A_SESSION = (
    *(extensions.WATCH_METHOD, extensions.CALLBACKS_METHOD, extensions.PROFILE_METHOD),
    *(wire_format.METHOD, blocks.METHOD),
)

_NOTICE_SECONDS = 0.5  # A session's calls end sooner by themselves, as their clients expect.


def identify(server: Server, call: Call) -> Caller:
    token = credentials.token_in(call.header(credentials.TOKEN_HEADER, required=False))
    try:
        if call.method == messages.SESSION:
            return server.users.identify(requests.token_of(call))
        if call.method in WORKER_METHODS:
            # A Work call also needs a ticket, which only a worker that has joined is given.
            return server.users.identify_worker(token, has_joined=call.method == WORK_METHOD)
        return server.users.identify(token, _owner_of_session(server, call))
    except StatusError as error:
        users.log_refusal(call.connection.peer, error)
        raise


def _owner_of_session(server: Server, call: Call) -> Caller | None:
    if call.method not in _OF_A_SESSION:
        return None
    try:
        return server.session(call.header(extensions.SESSION_HEADER)).caller
    except StatusError:
        return None


def check_admin(call: Call, action: str) -> None:
    if not call.caller.is_admin:
        logging.info("Refused to let %s %s.", call.who, action)
        raise StatusError(
            Code.PERMISSION_DENIED, f"{call.caller} may not {action}. That needs an admin's token."
        )


def check_owner(call: Call, sessions: Iterable[Session], verb: str) -> None:
    try:
        owners.check_owner(call.caller, sessions, verb)
    except StatusError as error:
        logging.info("Refused a call from %s: %s", call.connection.peer, error.message)
        raise


class UntilRevoked(Handler):
    """Passes a call on to its handler for as long as the caller's token is good."""

    def __init__(self, known: users.Users, call: Call, handler: Handler) -> None:
        self._call, self._handler, self._is_revoked = call, handler, False
        self._stop_watching = known.watch(call.caller, self._cut_off)

    def on_data(self, data: bytes) -> None:
        if not self._is_revoked:
            self._handler.on_data(data)

    def on_end(self) -> None:
        if not self._is_revoked:
            self._handler.on_end()

    def on_close(self) -> None:
        self._stop_watching()
        self._handler.on_close()

    def when_ready_for_more(self, callback: Callable[[], None]) -> None:
        self._handler.when_ready_for_more(callback)

    def _cut_off(self) -> None:
        self._is_revoked = True
        error = StatusError(Code.UNAUTHENTICATED, users.revoked(self._call.caller))
        self._call.abort(error, _NOTICE_SECONDS)
