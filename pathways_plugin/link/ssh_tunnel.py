"""Reaches release 0.1 on an `ssh://` host, which takes no link and so cannot resume.

ssh forwards the private server's socket. That server lives while heartbeats come on its input.
"""

import contextlib
import os
import shlex
import time

from pathways_plugin.common import config, threads
from pathways_plugin.common.errors import SetupError
from pathways_plugin.common.logs import logger
from pathways_plugin.common.parent_watch import ParentWatch
from pathways_plugin.link.ssh import SshRoute
from pathways_plugin.protocol import extensions

_ALIVE_CHECKS = 6
_HEARTBEAT_SECONDS = 1.0
_READ_BYTES = 2**16


def start(parent: ParentWatch, route: SshRoute) -> None:
    """Returns once the server is ready."""
    timeout = config.link_timeout() or config.TIMEOUT_WITHOUT_RESUMING
    options = {
        "ClearAllForwardings": "no",
        "ServerAliveInterval": -(-int(timeout) // _ALIVE_CHECKS),
        "ServerAliveCountMax": _ALIVE_CHECKS,
    }
    command = f"{route.command} {shlex.join(route.serve_arguments('--attached', timeout))}"
    ssh = route.run(command, options, ["-L", f"{parent.socket_path}:{route.far_socket}"])

    def send_heartbeats() -> None:
        with contextlib.suppress(OSError):
            while ssh.process.poll() is None:
                ssh.socket.sendall(b"\n")
                time.sleep(_HEARTBEAT_SECONDS)
        if ssh.is_serving:
            parent.stop()

    def show_output() -> None:
        with contextlib.suppress(OSError):
            while data := ssh.socket.recv(_READ_BYTES):
                os.write(parent.stderr, data)

    threads.start("ssh-heartbeat", send_heartbeats, on_failure=lambda: parent.stop(1))
    try:
        ssh.socket.settimeout(config.connection_timeout())
        with ssh.socket.makefile("rb", buffering=0) as lines:
            if not any(line.rstrip().endswith(extensions.ATTACHED_LINE.encode()) for line in lines):
                raise EOFError
    except (OSError, EOFError) as error:
        raise route.failure(ssh, error) from None
    if not os.path.exists(parent.socket_path):
        raise SetupError(f"{ssh.output}ssh did not open its end of the tunnel.")
    ssh.is_serving = True
    ssh.socket.settimeout(None)
    threads.start("ssh-stdout", show_output, on_failure=lambda: parent.stop(1))
    logger.warning(
        "`%s` on %s is an older release, so this session will not survive a broken connection.",
        *(route.command, route.target.host),
    )
