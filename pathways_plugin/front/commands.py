"""The calls of `pathways status`, `kill` and `clear`. They may wait.

On an `ssh://` host the first two cover the user's other servers too. So a session can still be
found and ended after an upgrade, or from another laptop.
"""

import contextlib
import json
from collections.abc import Iterator
from typing import Any

from absl import logging

from pathways_plugin.common.address import Endpoint, UnixAddress
from pathways_plugin.common.errors import StatusError, invalid
from pathways_plugin.front import access, own_server, status
from pathways_plugin.protocol import extensions, messages
from pathways_plugin.rpc import client as rpc
from pathways_plugin.rpc.connection import Call
from pathways_plugin.runs import transfer
from pathways_plugin.server.session import Server

_ANSWER_SECONDS = 3.0


def report(server: Server, call: Call, request: Any) -> None:
    is_passed_on = request.is_passed_on
    caches, answers = server.upload_caches, _ask_others(server, extensions.STATUS_METHOD, request)
    others = [json.loads(messages.StatusReport.FromString(data).json) for data in answers]
    whole = {
        **status.report(server),
        # Only the caller's own, as a size says something of what was uploaded.
        "upload_cache": {"bytes": caches.size(call.caller), "bytes_limit": caches.limit},
        "runs": server.runs.report(call.caller) if server.runs and not is_passed_on else [],
        "other_servers": [other for other in others if other["sessions"] or other["queue"]],
    }
    call.reply(messages.StatusReport(json=json.dumps(whole)).SerializeToString())


def kill(server: Server, call: Call, request: Any) -> None:
    sessions = {session.number: session for session in server.sessions.copy().values()}
    if session := sessions.get(number := request.session_number):
        access.check_owner(call, [session], "kill")
        logging.info("Session %d is being killed by %s.", number, call.who)
        by = f", by {call.caller}" if call.caller.name else ""
        session.end(f"This session was ended with `pathways kill`{by}.")
    elif server.runs and (run := server.runs.find(number, call.caller, "kill")):
        logging.info("Run %d is being killed by %s.", number, call.who)
        server.runs.kill(run)
        call.reply(messages.KillReply(was_run=True).SerializeToString())
        return
    elif next(_ask_others(server, extensions.KILL_METHOD, request), None) is None:
        raise invalid(
            f"There is no session {number}, and no such run. `pathways status` lists them."
        )
    call.reply(b"")


def clear(server: Server, call: Call, request: Any) -> None:
    server.upload_caches.clear(call.caller)
    transfer.clear(call.caller)
    call.reply(b"")


def _ask_others(server: Server, method: str, request: Any) -> Iterator[bytes]:
    """The answers of those that give one."""
    if server.own_socket and not request.is_passed_on:
        request.is_passed_on = True
        for path in own_server.others(server.own_socket):
            with contextlib.suppress(StatusError):
                other = Endpoint(UnixAddress(str(path)))
                yield rpc.call(other, method, request.SerializeToString(), _ANSWER_SECONDS)
