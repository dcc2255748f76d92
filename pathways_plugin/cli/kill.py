"""`pathways kill`"""

import argparse

from pathways_plugin.cli import targets
from pathways_plugin.protocol import extensions, messages
from pathways_plugin.rpc import grpcio_client


def run(arguments: argparse.Namespace) -> None:
    request = messages.KillRequest(session_number=arguments.session).SerializeToString()
    with targets.named_in(arguments) as server:
        grpcio_client.call(server, extensions.KILL_METHOD, request, targets.TIMEOUT_SECONDS)
    print(f"Ended session {arguments.session}.")
