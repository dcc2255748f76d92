"""`pathways profile`"""

import argparse
import os
import time

from pathways_plugin.cli import targets
from pathways_plugin.common import storage
from pathways_plugin.common.errors import SetupError, StatusError
from pathways_plugin.profiling import traces
from pathways_plugin.profiling.worker_traces import WorkerTraces
from pathways_plugin.protocol import extensions
from pathways_plugin.rpc import grpcio_client


def run(arguments: argparse.Namespace) -> None:
    location = arguments.out
    with targets.named_in(arguments) as server:
        try:
            if storage.is_url(location):
                location = storage.resolve(location)
            else:  # Make the folder first, so that a bad one fails before the trace is taken.
                location = os.path.abspath(os.path.expanduser(location))
                os.makedirs(location, exist_ok=True)
            workers = WorkerTraces(grpcio_client.Stream(server, extensions.PROFILE_METHOD), {})
            time.sleep(arguments.seconds)
            if not (captured := workers.stop()):
                raise SetupError(
                    f"The server at {server} ran no program of yours during those "
                    f"{arguments.seconds:g} s, so there is no trace. Start one first."
                )
            traces.write_run(folder := traces.run_folder(location, ""), captured)
        except StatusError as error:
            raise SetupError(f"Cannot profile the server at {server}: {error.message}") from None
        except (OSError, ValueError) as error:
            raise SetupError(storage.failure(f"write to {location!r}", error).message) from None
    print(folder)
