"""`pathways kill`"""

import argparse

from pathways_plugin.cli import targets
from pathways_plugin.protocol import extensions, messages
from pathways_plugin.rpc import grpcio_client
from pathways_plugin.runs import records

_TIMEOUT_SECONDS = 2 * records.GRACE_SECONDS


def run(arguments: argparse.Namespace) -> None:
    request = messages.KillRequest(session_number=arguments.session).SerializeToString()
    with targets.named_in(arguments) as server:
        reply = grpcio_client.call(server, extensions.KILL_METHOD, request, _TIMEOUT_SECONDS)
    kind = "run" if messages.KillReply.FromString(reply).was_run else "session"
    print(f"Ended {kind} {arguments.session}.")
