"""`pathways worker`"""

import argparse
import signal
import socket
import sys
import time

from pathways_plugin.client import probe
from pathways_plugin.cluster.worker.supervisor import WorkerOptions
from pathways_plugin.cluster.worker.supervisor_io import SupervisorIo
from pathways_plugin.common import address, config, logs
from pathways_plugin.common.errors import SetupError
from pathways_plugin.link import routes


def run(flags: argparse.Namespace) -> None:
    logs.set_up_server(flags.log_format == "json", "INFO")
    target, patience = address.parse_target(flags.head, "--head"), config.connection_timeout()
    if isinstance(target, address.SshTarget):
        raise SetupError(f"--head is {target}, but a worker needs the head's own host and port.")
    rank = config.rank() if flags.rank is None else flags.rank
    listener = address.listener_of(target)
    deadline = time.monotonic() + patience
    probe.wait_for_listener(listener, patience)
    head = routes.to_running_server(target, patience)
    try:
        probe.check_server(head, deadline)
        routes.warn_if_exposed(head)
        head_host, own = _route_to(listener)
        options = WorkerOptions(
            head=head.address,
            token=head.token,
            head_host=head_host,
            address=flags.address or own,
            rank=rank,
            platform=flags.platform,
            cpu_devices=flags.cpu_devices,
            preload=[*config.preloaded_modules(), *flags.preload],
            cache_dir=flags.cache_dir and str(flags.cache_dir),
        )
        host = SupervisorIo(head, options, patience)
        signal.signal(signal.SIGTERM, lambda *_: host.warn())
        signal.signal(signal.SIGINT, lambda *_: host.stop())
        host.run()
        sys.exit(128 + signal.SIGTERM)  # Kubernetes would not restart it after a status of 0.
    finally:
        head.close()


def _route_to(head: address.Address) -> tuple[str, str]:
    """The head's address, and this machine's on the way there."""
    if isinstance(head, address.UnixAddress):
        return "127.0.0.1", "127.0.0.1"
    try:
        with socket.create_connection((head.host, head.port), config.connection_timeout()) as sock:
            return sock.getpeername()[0], sock.getsockname()[0]
    except OSError as error:
        raise SetupError(f"Cannot reach the head at {head}: {error}") from None
