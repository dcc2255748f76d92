"""Joins runs to a server: where they are recorded, how they reach it, and who may ask for what."""

import hashlib
import os
import pathlib
import signal

from pathways_plugin.common import config
from pathways_plugin.common.address import Address, TcpAddress
from pathways_plugin.common.errors import Code, StatusError, invalid
from pathways_plugin.protocol import extensions, handshake
from pathways_plugin.rpc.connection import Call
from pathways_plugin.rpc.exchange import Exchange
from pathways_plugin.runs import imports
from pathways_plugin.server.session import Server


def folder_for(address: Address, is_own: bool) -> pathlib.Path:
    """The next server at that address has the same, and so do all of a user's own on one host."""
    if isinstance(address, TcpAddress):
        name = str(address.port)
    else:
        name = "ssh" if is_own else hashlib.sha256(os.fsencode(address.path)).hexdigest()[:12]
    return config.state_folder() / "runs" / f"{os.uname().nodename}-{name}"


def serve(server: Server, call: Call, exchange: Exchange) -> None:
    """Reading and interrupting a run work across protocol numbers, as `status` and `kill` do."""
    (request, _), caller, runs = exchange.receive(), call.caller, server.runs
    if not runs:
        raise invalid("An embedded server takes no runs.")
    if (action := request["action"]) in ("log", "interrupt"):
        if not (run := runs.find(request["number"], caller, action.replace("log", "read"))):
            raise invalid(f"There is no run {request['number']}. `pathways status` lists them.")
        if action == "log":
            runs.send_log(exchange, run, request["follow"])
        else:
            run.signal(signal.SIGINT)
            exchange.send()
        return
    handshake.check_protocol(client=request["protocol"])
    if not server.allows_python:
        raise StatusError(
            Code.PERMISSION_DENIED,
            "This server does not run its clients' programs. Its admin can start it with "
            "`pathways serve --allow-python`. Or run the program here, with JAX_PLATFORMS=proxy.",
        )
    if action == "imports":
        imports.serve(exchange, caller)
        return
    if server.is_draining:
        raise StatusError(Code.FAILED_PRECONDITION, f"{extensions.DRAINING} Try again shortly.")
    if (count := len(runs.supervisors)) >= server.limits.max_sessions:
        advice = "Wait, end one with `pathways kill`"
        raise server.limits.refusal("max_sessions", f"{count} runs are under way", advice)
    runs.start(exchange, caller, request)
