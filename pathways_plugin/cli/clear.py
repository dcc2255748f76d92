"""`pathways clear`"""

import argparse

from pathways_plugin.cli import targets
from pathways_plugin.protocol import extensions
from pathways_plugin.rpc import grpcio_client

_TIMEOUT_SECONDS = 600  # A network file system deletes slowly.


def run(arguments: argparse.Namespace) -> None:
    with targets.named_in(arguments) as server:
        grpcio_client.call(server, extensions.CLEAR_METHOD, b"", _TIMEOUT_SECONDS)
    print(f"Deleted what {server} kept of your uploads.")
