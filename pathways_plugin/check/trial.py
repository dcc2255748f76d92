"""What one check has to work with: a server, programs to run on it, and a time limit."""

import contextlib
import dataclasses
import json
import os
import pathlib
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from pathways_plugin.check import processes
from pathways_plugin.check.processes import Process
from pathways_plugin.common import address, child_process, config
from pathways_plugin.common.address import Endpoint
from pathways_plugin.deploy import restarts
from pathways_plugin.link import routes
from pathways_plugin.protocol import extensions, messages
from pathways_plugin.rpc import grpcio_client

T = TypeVar("T")

_CALL_SECONDS = 5.0
_FOR_ONE_PROGRAM = (config.TARGET, config.DEVICES, config.PERSISTENCE, "JAX_PLATFORMS")


@dataclasses.dataclass(frozen=True)
class CheckedServer:
    target: str
    endpoint: Endpoint
    process: Process | None = None  # Only if we started it.

    def status(self) -> Any:
        reply = grpcio_client.call(self.endpoint, extensions.STATUS_METHOD, b"", _CALL_SECONDS)
        return json.loads(messages.StatusReport.FromString(reply).json)

    def kill_session(self, number: int) -> None:
        request = messages.KillRequest(session_number=number).SerializeToString()
        grpcio_client.call(self.endpoint, extensions.KILL_METHOD, request, _CALL_SECONDS)


class Trial(contextlib.ExitStack):
    """Leaving it ends its programs."""

    def __init__(self, logs: pathlib.Path, seconds: float) -> None:
        """`logs` is how the paths of its log files begin."""
        super().__init__()
        self.deadline = time.monotonic() + seconds
        self.processes: list[Process] = []
        self._logs = logs

    def wait_for(self, condition: Callable[[], T | None], what: str) -> T:
        return processes.wait_for(condition, what, self.deadline)

    def program(self, server: CheckedServer, *arguments: str, **variables: str) -> Process:
        return self.plain_program(
            *arguments, JAX_PLATFORMS="proxy", **{config.TARGET: server.target}, **variables
        )

    def plain_program(self, *arguments: str, **variables: str) -> Process:
        command = [*child_process.python_command("check.programs"), *arguments]
        process = self._start(f"the program {arguments[0]!r}", command, variables)
        self.callback(process.stop)
        return process

    def start_server(self, flags: Sequence[str], owner: contextlib.ExitStack) -> CheckedServer:
        """It lasts until `owner` closes, so that later checks can use it."""
        command = restarts.command("serve", "--drain-seconds", "0", *flags)
        process = self._start("the server", command, {})
        owner.callback(process.stop)
        target = process.line_after(f"{config.TARGET}=", "the server to start", self.deadline)
        parsed = address.parse_target(target, "The server's target")
        assert not isinstance(parsed, address.SshTarget)
        endpoint = routes.to_running_server(parsed, _CALL_SECONDS)
        owner.callback(endpoint.close)
        return CheckedServer(target, endpoint, process)

    def _start(self, name: str, command: Sequence[str], variables: dict[str, str]) -> Process:
        environment = {
            "NCCL_DEBUG": "WARN",
            **{key: value for key, value in os.environ.items() if key not in _FOR_ONE_PROGRAM},
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # Two servers use the GPUs at once.
            **variables,
        }
        log = pathlib.Path(f"{self._logs}-{len(self.processes) + 1}.log")
        self.processes.append(Process(name, command, environment, log))
        return self.processes[-1]
